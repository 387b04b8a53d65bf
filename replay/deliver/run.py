"""An upload with work to do: rounds of settling, planning and sending."""

import random
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass

import polars as pl

from replay.deliver.account import Account
from replay.deliver.courier import Courier
from replay.deliver.destination import Destination
from replay.deliver.fields import fields_of
from replay.deliver.http import Client
from replay.deliver.ledger import State
from replay.deliver.outgoing import Outgoing, outgoing
from replay.deliver.parcels import Packer
from replay.deliver.plan import Fate, is_fate
from replay.deliver.planner import Planner
from replay.deliver.readback import STORING_SECONDS, Reader
from replay.deliver.settle import settle_credentials, settle_requests
from replay.deliver.upload import Progress, Terms, closed
from replay.errors import ReplayError, TryLater
from replay.job import Job
from replay.trace.finality import Horizon

#: Where nothing can be read back, each further round may store a request once more.
MAX_BLIND_ROUNDS = 4


@dataclass
class _Tally:
    """A family's spans by fate, as first planned, and how many are still to send."""

    counts: Counter[str]
    remaining: int
    may_change: bool


class Run:
    def __init__(
        self, job: Job, destination: Destination, progress: Progress, terms: Terms
    ) -> None:
        self.job, self.destination, self.progress, self.terms = job, destination, progress, terms
        self.ledger, self.watcher = progress.ledger, job.store.watcher
        self.horizon = Horizon.at(time.time(), terms.settle)
        self.client = Client(destination, job.store.config, self.watcher)
        self.packer = Packer(destination.content_type, destination.resource)
        self.reader: Reader | None = None
        if destination.read_url and not terms.dry_run:
            self.reader = Reader(self.client, self.ledger, terms.retry_for, self.watcher)
        self.couriers: list[Courier] = []
        self._tallies: dict[int, _Tally] = {}
        self._sent_in_doubt = 0

    def upload(self, account: Account) -> Account:
        with closing(self.client):
            try:
                if self.terms.dry_run:
                    due = (
                        spans if self.terms.list_fields else spans.clear()
                        for spans in self._due_spans()
                    )
                    account = account._replace(fields=tuple(fields_of(due)))
                else:
                    self._rounds()
            except ReplayError as error:
                account = account._replace(problems=(str(error),), exit_code=error.exit_code)
        return self._summed(account)

    def send(self, batches: Iterator[pl.DataFrame]) -> Courier:
        courier = Courier(self.client, self.packer, self.ledger, self.terms.retry_for, self.watcher)
        self.couriers.append(courier)
        workers = self.job.store.workers
        courier.deliver(self.packer.parcels(batches, workers, self.destination.is_future_agi))
        return courier

    def _rounds(self) -> None:
        ledger, reader = self.ledger, self.reader
        settle_credentials(ledger, self.destination, reader, self.terms.same_account, self.watcher)
        unsettled = [State.DOUBT, State.UNCHECKED] if reader else [State.DOUBT]
        settle_requests(ledger, reader, unsettled, self.watcher)
        stalled_since, stalled_rounds = time.monotonic(), 0
        while doubt := (courier := self._round()).doubt:
            if courier.done:
                stalled_since, stalled_rounds = time.monotonic(), 0
            stalled_rounds += 1
            pause = STORING_SECONDS if self.reader else 2**stalled_rounds * random.uniform(0.2, 0.4)
            out_of_time = time.monotonic() + pause - stalled_since > self.terms.retry_for
            blind = not self.reader or self.reader.failure
            if out_of_time or (blind and stalled_rounds >= MAX_BLIND_ROUNDS):
                count = self.ledger.count(State.DOUBT)
                raise TryLater(
                    f"{self.destination.address}: {doubt}. {count:,} spans are in doubt,"
                    " and the next run takes them up"
                )
            time.sleep(0 if self.reader else pause)
            settle_requests(self.ledger, self.reader, [State.DOUBT], self.watcher)

    def _round(self) -> Courier:
        try:
            return self.send(self._due_spans())
        finally:
            for family, count in self.couriers[-1].done.items() if self.couriers else ():
                self._tallies[family].remaining -= count
            with suppress(ReplayError):  # only a short cut for later runs
                self._mark_complete()

    def _due_spans(self) -> Iterator[pl.DataFrame]:
        skipped = set() if self.terms.resend else set(self.progress.complete())
        skipped |= {family for family, tally in self._tallies.items() if not tally.remaining}
        families = [family.id for family in self.progress.families if family.id not in skipped]
        planner = Planner(self.progress, self.reader, self.terms.include_live)
        for batch in outgoing(self.job, families, self.horizon, "Uploading"):
            resend = self.terms.resend and not self._tallies.keys() >= set(batch.families)
            spans = (planner.for_resend if resend else planner.for_upload)(batch.spans)
            self._count(batch, spans, planner.unread)
            yield spans.filter(is_fate(Fate.SEND))

    def _count(self, batch: Outgoing, spans: pl.DataFrame, unread: list[str]) -> None:
        per_family = spans.group_by("family").agg(
            *(is_fate(fate).sum().alias(fate.value) for fate in Fate),
            pl.sum("changed"),
            unread=(is_fate(Fate.SEND) & pl.col("trace_id").is_in(unread)).sum(),
            sessions=pl.col("trace_id").n_unique(),
        )
        counted = {row.pop("family"): row for row in per_family.iter_rows(named=True)}
        self._sent_in_doubt += spans.select((is_fate(Fate.SEND) & pl.col("blind")).sum()).item()
        for family in batch.families:
            counts = Counter(counted.get(family, {}) | {"excluded": batch.excluded.get(family, 0)})
            waits = (
                counts[Fate.HELD] or family in batch.out_of_range or (unread and counts[Fate.LIVE])
            )
            tally = self._tallies.setdefault(family, _Tally(counts, 0, bool(waits)))
            tally.remaining = counts[Fate.SEND]

    def _mark_complete(self) -> None:
        rejected = any(courier.rejected for courier in self.couriers)  # counted anew next time
        self.ledger.mark_complete(
            (
                *(family.trace_id, family.id, self.progress.signature),
                *(counts["sessions"], counts[Fate.THERE] + counts[Fate.SEND], counts[Fate.LIVE]),
                *(counts[Fate.SET_ASIDE], counts["excluded"]),
            )
            for family in self.progress.families
            if (tally := self._tallies.get(family.id)) and not rejected
            if not (tally.remaining or tally.may_change)
            for counts in [tally.counts]
        )

    def _summed(self, account: Account) -> Account:
        counts: Counter[str] = Counter()
        for tally in self._tallies.values():
            counts.update(tally.counts)
        unsent = 0 if self.terms.dry_run else sum(t.remaining for t in self._tallies.values())
        rejected = sum(courier.rejected for courier in self.couriers)
        problems = [problem for courier in self.couriers for problem in courier.problems]
        if self.reader and self.reader.failure:
            self.watcher.note(f"Some traces could not be read back: {self.reader.failure}")
        account = account._replace(
            sessions=counts["sessions"],
            sent=counts[Fate.SEND] - unsent - rejected,
            already_there=counts[Fate.THERE],
            held_back=counts[Fate.HELD],
            traced_live=counts[Fate.LIVE],
            newly_live=counts[Fate.LIVE],
            rejected=rejected,
            rejected_earlier=counts[Fate.SET_ASIDE],
            changed=counts["changed"],
            in_doubt=self._sent_in_doubt,
            unchecked=counts["unread"],
            unsent=unsent,
            excluded_sessions=counts["excluded"],
            requests=sum(courier.requests for courier in self.couriers),
            problems=(*dict.fromkeys(problems), *account.problems),
        )
        complete = self.progress.complete().items()
        return closed(account, {f: known for f, known in complete if f not in self._tallies})
