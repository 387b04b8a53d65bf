"""Compares the spans that should be at the backend with those that are."""

from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from replay.deliver.backends.base import Backend
from replay.deliver.destination import Destination
from replay.deliver.ledger import DELIVERED, State
from replay.deliver.options import UploadOptions
from replay.deliver.plan import in_state
from replay.deliver.progress import Progress
from replay.deliver.run import UploadRun
from replay.deliver.select import outgoing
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
    """The outcome of `verify`, in counts of spans. `missing` is counted before any repair."""

    destination: str
    intake: Intake
    sessions: int
    stored: int
    missing: int
    unknown: int
    repaired: int
    held_back: int
    traced_live: int
    gaps: list[Gap]
    problems: list[str]
    exit_code: int


def require_readable(backend: Backend) -> None:
    backend.require_complete()
    if not backend.read_url:
        raise UsageError(f"verify needs an address to read from: {backend.read_advice}")


def verify(job: Job, backend: Backend, options: UploadOptions, repair: bool) -> Verification:
    destination = Destination(job.config, backend, options, job.watcher, must_read=True)
    with destination, destination.ledger.exclusive():
        return _Check(job, destination, repair).result()


class _Check:
    def __init__(self, job: Job, destination: Destination, repair: bool) -> None:
        self._job, self._destination, self._repair = job, destination, repair
        self._run = UploadRun(job, destination, Progress(job, destination))
        self._counts: Counter[str] = Counter()
        self._gaps: list[Gap] = []

    def result(self) -> Verification:
        counts, sender, intake = self._counts, self._run.sender, self._job.intake
        problems: list[str] = []
        error: ReplayError | None = None
        try:
            problems += self._prepare()
            self._check()
        except ReplayError as stopped:
            error = stopped
        error = error or self._destination.reader.failure
        repaired = sender.accepted - sender.partly_rejected
        problems += self._run.problems()
        failed = counts["missing"] > repaired or bool(intake.problems or problems)
        problems += [str(error)] if error else []
        return Verification(
            destination=str(self._destination.backend),
            intake=intake,
            sessions=counts["sessions"],
            stored=counts["stored"],
            missing=counts["missing"],
            unknown=counts["unknown"],
            repaired=repaired,
            held_back=counts["held_back"],
            traced_live=counts["traced_live"],
            gaps=self._gaps,
            problems=problems,
            exit_code=error.exit_code if error and (self._repair or not failed) else int(failed),
        )

    def _prepare(self) -> list[str]:
        """Connects, and waits for spans that may be on their way. Returns any problems.

        If those cannot be read back, reading is given up, so that nothing counts as missing.
        """
        destination, reader = self._destination, self._destination.reader
        try:
            if not self._run.connect(may_send=self._repair):
                return [f"{destination.backend}: these keys see no such project"]
            self._run.reconcile(destination.open_requests())
        except TryLater as error:
            if error is not reader.failure:
                raise
        if reader.failure:
            reader.give_up()
        else:
            destination.remember_secrets()
        return []

    def _check(self) -> None:
        """Counts the stored and missing spans, and sends the missing ones if repairing.

        Everything is counted, even if the repair stops early.
        """
        sender, ledger, missing = self._run.sender, self._destination.ledger, self._missing_spans()
        stopped: ReplayError | None = None
        if self._repair:
            try:
                sender.send(missing)
            except ReplayError as error:
                stopped = error
            if sender.accepted:
                ledger.mark_none_complete()
        deque(missing, maxlen=0)
        if stopped:
            raise stopped
        if sender.doubt and ledger.requests(State.DOUBT):
            raise TryLater(f"{self._destination.backend.address}: {sender.doubt}. Try again later")

    def _missing_spans(self) -> Iterator[pl.DataFrame]:
        job, planner, unread = self._job, self._run.planner(), pl.col("unread")
        expected = in_state(State.DUE, *DELIVERED)
        # A root that is there, but covers less than it now could, is the next upload's to send.
        due = ~unread & in_state(State.DUE) & ~pl.col("listed")
        missing = due | pl.col("sent_now").fill_null(False)  # the root that made the project
        for batch in outgoing(job, job.families(), self._destination.options.settle, "Verifying"):
            spans = planner.for_verify(batch.spans, self._repair)
            sessions = spans.group_by("session_id", "trace_id", maintain_order=True).agg(
                stored=(expected & ~unread & ~missing).sum(),
                missing=missing.sum(),
                unknown=(expected & unread).sum(),
                held_back=in_state(State.HELD).sum(),
                traced_live=in_state(State.LIVE).sum(),
            )
            totals = sessions.drop("session_id", "trace_id").sum().row(0, named=True)
            self._counts.update(totals, sessions=sessions.height)
            gaps = sessions.filter(pl.col("missing") + pl.col("unknown") > 0)
            gaps = gaps.rename({"session_id": "session"})
            self._gaps += [Gap._make(row) for row in gaps.select(Gap._fields).iter_rows()]
            yield self._run.sendable(spans.filter(due))
