"""An upload with work to do: rounds of planning and sending, until nothing is in doubt."""

import random
import time
from collections.abc import Iterator
from contextlib import closing, suppress

import polars as pl

from replay.deliver.account import Account
from replay.deliver.courier import Courier
from replay.deliver.credentials import check_credentials
from replay.deliver.doubts import clear_up
from replay.deliver.fields import fields_of
from replay.deliver.ledger import State
from replay.deliver.link import Link
from replay.deliver.outgoing import outgoing
from replay.deliver.plan import Fate, is_fate
from replay.deliver.planner import Planner
from replay.deliver.readback import STORING_SECONDS
from replay.deliver.scope import Scope
from replay.deliver.tally import Tally
from replay.errors import ReplayError, TryLater

#: Where nothing can be read back, each further round may store a request once more.
MAX_BLIND_ROUNDS = 2


class Run:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._link, self._tally = scope, Link(scope), Tally()
        self._ledger, self._watcher = scope.ledger, scope.job.watcher
        #: The ledger's requests up to this one were made by earlier runs.
        self._earlier = self._ledger.last_request()

    def upload(self, account: Account) -> Account:
        link, terms = self._link, self._scope.terms
        stopped: tuple[str, ...] = ()
        with closing(link):
            try:
                if terms.dry_run:
                    due = (s if terms.list_fields else s.clear() for s in self._due_spans())
                    account = account._replace(fields=tuple(fields_of(due)))
                else:
                    self._rounds()
            except ReplayError as error:
                account, stopped = account._replace(exit_code=error.exit_code), (str(error),)
        if link.reader and link.reader.failure:
            self._watcher.note(f"Some traces could not be read back: {link.reader.failure}")
        account = account._replace(
            rejected=link.rejected,
            requests=sum(courier.requests for courier in link.couriers),
            problems=(*link.problems, *stopped),
        )
        unseen = [c for f, c in self._scope.complete().items() if f not in self._tally.counts]
        return self._tally.entered_in(account).concluded(unseen)

    def _rounds(self) -> None:
        ledger, reader = self._ledger, self._link.reader
        check_credentials(self._scope, self._link)
        clear_up(ledger, reader, ledger.open_requests(readable=bool(reader)), self._watcher)
        self._earlier = ledger.last_request()
        stalled_since, stalled_rounds = time.monotonic(), 0
        while doubt := (courier := self._round()).doubt:
            if courier.done:
                stalled_since, stalled_rounds = time.monotonic(), 0
            stalled_rounds += 1
            pause = STORING_SECONDS if reader else random.uniform(0.5, 1.5)
            out_of_time = time.monotonic() + pause - stalled_since > self._scope.terms.retry_for
            blind = not reader or reader.failure
            if out_of_time or (blind and stalled_rounds >= MAX_BLIND_ROUNDS):
                raise TryLater(
                    f"{self._scope.destination.address}: {doubt}. {ledger.count(State.DOUBT):,}"
                    " spans are in doubt, and the next run takes them up"
                )
            time.sleep(0 if reader else pause)
            clear_up(ledger, reader, ledger.requests(State.DOUBT), self._watcher)

    def _round(self) -> Courier:
        link, scope, passes = self._link, self._scope, len(self._link.couriers)
        try:
            return link.send(self._due_spans())
        finally:
            for courier in link.couriers[passes:]:
                self._tally.delivered(courier.done)
            if not link.rejected:  # else the next run counts those as set aside
                with suppress(ReplayError):  # only a short cut for later runs
                    self._ledger.mark_complete(
                        scope.signature, scope.families, self._tally.complete()
                    )

    def _due_spans(self) -> Iterator[pl.DataFrame]:
        """What was in doubt goes last, so that a request that always fails blocks no other."""
        scope, complete = self._scope, self._scope.complete()
        families = [family.id for family in scope.families]
        families = [f for f in families if f not in complete and not self._tally.is_finished(f)]
        planner, doubted = Planner(scope, self._link.reader), []
        for batch in outgoing(scope.job, families, scope.terms.settle, "Uploading"):
            spans = planner.for_upload(batch.spans, self._earlier if scope.terms.resend else None)
            self._tally.planned(batch, spans, planner.unread)
            due = spans.filter(is_fate(Fate.SEND))
            if due["doubted"].any():
                doubted.append(due.filter("doubted"))
            yield due.filter(~pl.col("doubted"))
        yield from doubted
