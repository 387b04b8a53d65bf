"""Compares the spans that should be at the backend with those that are."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import polars as pl

from replay.deliver.credentials import check_credentials
from replay.deliver.destination import MAX_READABLE_SPANS, Destination
from replay.deliver.ledger import Ledger
from replay.deliver.link import Link
from replay.deliver.outgoing import outgoing
from replay.deliver.plan import Fate, is_fate
from replay.deliver.planner import Planner
from replay.deliver.scope import Scope
from replay.deliver.terms import Terms
from replay.errors import ReplayError, TryLater, UsageError
from replay.job import Job
from replay.store.store import Intake


class Gap(NamedTuple):
    session: str
    trace_id: str
    stored: int
    missing: int
    unknown: int


class Verification(NamedTuple):
    """Counts of spans. `missing` is what was found before any repair."""

    destination: str
    intake: Intake
    sessions: int
    stored: int
    missing: int
    unknown: int
    repaired: int
    held_back: int
    traced_live: int
    #: Sessions of over 1,000 spans that could not be read. They may never be.
    too_large: int
    gaps: list[Gap]
    problems: list[str]
    exit_code: int


def require_readable(destination: Destination) -> None:
    destination.require_complete()
    if not destination.read_url:
        raise UsageError("verify needs an address to read from: set FI_BASE_URL")


def verify(job: Job, destination: Destination, terms: Terms, repair: bool) -> Verification:
    with closing(Ledger(destination.ledger_file(job.config))) as ledger, ledger.exclusive():
        scope = Scope(job, destination, ledger, terms)
        with closing(Link(scope)) as link:
            return _Check(scope, link).result(repair)


class _Check:
    def __init__(self, scope: Scope, link: Link) -> None:
        assert link.reader
        self.scope, self.link, self.reader = scope, link, link.reader
        self.counts: Counter[str] = Counter()
        self.gaps: list[Gap] = []

    def result(self, repair: bool) -> Verification:
        scope, link, counts, error = self.scope, self.link, self.counts, None
        check_credentials(scope, link, may_send=False)
        self.reader.wait_for_storing(scope.ledger.last_sent())
        missing = self._missing_spans()
        try:
            if repair:
                link.send(missing)
            for _ in missing:  # all of them, or those that sending never reached
                pass
        except ReplayError as stopped:
            error = stopped
        repaired = sum(courier.done.total() for courier in link.couriers) - link.rejected
        problems = link.problems
        if not error and counts["unreadable"]:
            kind = ReplayError if self.reader.keys_refused else TryLater
            error = kind(f"{counts['unreadable']} traces could not be read: {self.reader.failure}")
        intake = scope.job.intake
        failed = counts["missing"] > repaired or bool(intake.problems)
        return Verification(
            destination=repr(scope.destination),
            intake=intake,
            sessions=counts["sessions"],
            stored=counts["stored"],
            missing=counts["missing"],
            unknown=counts["unknown"],
            repaired=repaired,
            held_back=counts["held_back"],
            traced_live=counts["traced_live"],
            too_large=counts["too_large"],
            gaps=self.gaps,
            problems=[*problems, str(error)] if error else problems,
            exit_code=error.exit_code if error and (repair or not failed) else int(failed),
        )

    def _missing_spans(self) -> Iterator[pl.DataFrame]:
        job, planner = self.scope.job, Planner(self.scope, self.reader)
        for batch in outgoing(job, job.families(), self.scope.terms.settle, "Verifying"):
            spans = planner.for_verify(batch.spans)
            unread = pl.col("trace_id").is_in(planner.unread)
            expected = is_fate(Fate.SEND) | is_fate(Fate.THERE)
            # A root that is there, but covers less than it now could, is the next upload's to send.
            there = [span for reading in planner.readings.values() for span in reading or ()]
            missing = ~unread & is_fate(Fate.SEND) & ~pl.col("span_id").is_in(there)
            sessions = spans.group_by("session_id", "trace_id", maintain_order=True).agg(
                stored=(expected & ~unread & ~missing).sum(),
                missing=missing.sum(),
                unknown=(expected & unread).sum(),
                held_back=is_fate(Fate.HELD).sum(),
                traced_live=is_fate(Fate.LIVE).sum(),
                too_large=unread.any() & (pl.len() > MAX_READABLE_SPANS),
                unreadable=unread.any() & (pl.len() <= MAX_READABLE_SPANS),
            )
            totals = sessions.drop("session_id", "trace_id").sum().row(0, named=True)
            self.counts.update(totals, sessions=sessions.height)
            gaps = sessions.filter(pl.col("missing") + pl.col("unknown") > 0)
            self.gaps += [Gap(*row[: len(Gap._fields)]) for row in gaps.iter_rows()]
            yield spans.filter(missing)
