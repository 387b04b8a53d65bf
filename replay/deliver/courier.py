"""Sends parcels, a few at once, and writes what became of each into the ledger."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import polars as pl
import tenacity

from replay.deliver.http import BACKOFF, CONNECTIONS, Client, latest_result
from replay.deliver.ledger import Ledger, State
from replay.deliver.pacing import WINDOW_SECONDS, Pacer
from replay.deliver.parcels import Packer
from replay.deliver.replies import Outcome, Verdict, judge
from replay.deliver.waiting import down_to
from replay.errors import ReplayError, TryLater
from replay.runtime.watcher import Watcher
from replay.selection import DAY_MS

#: Past these, the fault is taken to be the backend's and not a request's.
MAX_DOUBTS_IN_A_ROW = 3
MAX_REFUSALS_TO_SPLIT = 64
MAX_REFUSALS_IN_A_ROW = 256
MAX_REASON = 300


class Courier:
    """One pass over the parcels."""

    def __init__(
        self, client: Client, packer: Packer, ledger: Ledger, retry_for: float, watcher: Watcher
    ) -> None:
        self._client, self._packer, self._ledger = client, packer, ledger
        self._retry_for, self._watcher = retry_for, watcher
        self._destination = client.destination
        #: For each family, the spans that the backend has taken or rejected for good.
        self.done: Counter[int] = Counter()
        self.rejected = 0
        self.requests = 0
        self.problems: list[str] = []
        #: Why the latest request in doubt is in doubt.
        self.doubt: str | None = None
        self._error: ReplayError | None = None
        self._stopped, self._lock = threading.Event(), threading.Lock()
        self._not_before = self._latest_accepted = 0.0
        self._doubts = self._refusals = 0
        #: Refused parcels, each with the time of the first refusal that it was part of.
        self._refused: list[tuple[pl.DataFrame, float, str]] = []
        recent = ledger.requests(*State, since=time.time() - WINDOW_SECONDS)
        days = ((request.at, _days(ledger.spans_of(request.id))) for request in recent)
        self._pacer = Pacer(days, self._stopped) if self._destination.is_future_agi else None

    def deliver(self, parcels: Iterable[pl.DataFrame]) -> None:
        """Even when interrupted, this waits for the replies under way, so they are not in doubt."""
        running: set[Future[None]] = set()
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            try:
                for parcel in parcels:
                    # One at a time until one is accepted: bad keys then cost a single request.
                    running = down_to(CONNECTIONS - 1 if self._latest_accepted else 0, running)
                    days = self._admit(parcel)
                    if self._stopped.is_set():
                        break
                    running.add(pool.submit(self._send_paced, parcel, days))
                down_to(0, running)
            except BaseException:
                self._stopped.set()
                raise
        self._judge_refused()
        if self._error:
            raise self._error

    def _admit(self, parcel: pl.DataFrame) -> set[int]:
        days = _days(parcel) if self._pacer else set()
        if self._pacer:
            self._pacer.admit(days)
        return days

    def _send_paced(self, parcel: pl.DataFrame, days: set[int], last_try: bool = False) -> None:
        try:
            self._send(parcel, None, last_try)
        finally:
            if self._pacer:
                self._pacer.release(days)

    def _send(self, parcel: pl.DataFrame, refused_at: float | None, last_try: bool) -> None:
        if self._stopped.is_set():
            return
        body, began = self._packer.body(parcel), time.monotonic()
        request = self._ledger.record(State.DOUBT, parcel)
        verdict = self._post(request, body)
        outcome, reason = verdict.outcome, verdict.reason
        condemned = last_try and outcome in (Outcome.REFUSED, Outcome.TOO_LARGE)
        state = State.REJECTED if condemned else self._state_after(outcome, parcel)
        self._ledger.conclude(request, state, reason or None)
        with self._lock:
            self._take_stock(parcel, verdict, began, condemned)
        if outcome in (Outcome.REFUSED, Outcome.TOO_LARGE) and not condemned:
            refused_at = refused_at or time.monotonic()
            if parcel.height == 1 or self._refusals >= MAX_REFUSALS_TO_SPLIT:
                self._refused.append((parcel, refused_at, reason))
            else:
                self._send(parcel[: parcel.height // 2], refused_at, False)
                self._send(parcel[parcel.height // 2 :], refused_at, False)

    def _state_after(self, outcome: Outcome, parcel: pl.DataFrame) -> State | None:
        if outcome in (Outcome.DOUBT, Outcome.STOP_IN_DOUBT):
            return State.DOUBT
        if outcome not in (Outcome.ACCEPTED, Outcome.PARTIAL):
            return None
        first_time = parcel["start"].filter(~parcel["again"])
        backfilled = (first_time < time.time() * 1000 - DAY_MS).any()
        may_have_gaps = backfilled or (outcome == Outcome.PARTIAL and len(first_time))
        return State.UNCHECKED if may_have_gaps and self._destination.read_url else State.ACCEPTED

    def _take_stock(
        self, parcel: pl.DataFrame, verdict: Verdict, began: float, condemned: bool
    ) -> None:
        outcome, reason = verdict.outcome, verdict.reason
        self._doubts = self._doubts + 1 if outcome == Outcome.DOUBT else 0
        if outcome in (Outcome.ACCEPTED, Outcome.PARTIAL) or condemned:
            self.done.update(parcel["family"].to_list())
        trace, span = parcel["trace_id"][0], parcel["span_id"][0]
        match outcome:
            case _ if condemned:
                self.rejected += 1
                self.problems.append(f"span {span} of trace {trace} was rejected: {reason}")
            case Outcome.ACCEPTED | Outcome.PARTIAL:
                self._latest_accepted, self._refusals = max(self._latest_accepted, began), 0
                if count := min(verdict.rejected, parcel.height):
                    self.rejected += count
                    self.problems.append(
                        f"{count} of {parcel.height} spans sent with trace {trace} were rejected:"
                        f" {reason or 'no reason given'}"
                    )
                elif reason:
                    self._watcher.note(f"The backend warns: {reason}")
            case Outcome.DOUBT:
                self.doubt = reason
                if self._doubts >= MAX_DOUBTS_IN_A_ROW:
                    self._stopped.set()
            case Outcome.REFUSED | Outcome.TOO_LARGE:
                self._refusals += 1
                if self._refusals >= MAX_REFUSALS_IN_A_ROW:
                    self._stop(ReplayError, f"every request is refused ({reason})")
            case Outcome.BUSY:
                if not self._stopped.is_set():
                    self._stop(TryLater, f"{reason}. Try again later")
            case _:
                self._stop(ReplayError, reason)

    def _stop(self, error: type[ReplayError], reason: str) -> None:
        self._error = self._error or error(f"{self._destination.address}: {reason}")
        self._stopped.set()

    def _judge_refused(self) -> None:
        """A span is to blame only if it is refused before and after others are taken."""
        unblamed, reasons = 0, []
        for parcel, refused_at, reason in list(self._refused):
            if parcel.height == 1 and self._latest_accepted > refused_at:
                self._refusals = 0
                self._send_paced(parcel, self._admit(parcel), last_try=True)
            else:
                unblamed += parcel.height
                reasons.append(reason)
        if unblamed:
            self.problems.append(
                f"{unblamed} spans were refused ({reasons[0]}), and no one span was to blame."
                " Check the configuration. They will be tried again"
            )

    def _post(self, request: int, body: bytes) -> Verdict:
        attempts = itertools.count()

        def attempt() -> Verdict:
            if self._stopped.wait(self._not_before - time.monotonic()):
                return Verdict(Outcome.BUSY)
            if next(attempts):  # the wait before reading back counts from the latest attempt
                self._ledger.conclude(request, State.DOUBT)
            verdict = judge(self._client.post(body), self._destination.is_future_agi)
            with self._lock:
                self.requests += 1
                if 0 < verdict.retry_after <= self._retry_for:  # it holds for every connection
                    self._not_before = time.monotonic() + verdict.retry_after
            return verdict._replace(reason=self._client.without_keys(verdict.reason)[:MAX_REASON])

        return tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda verdict: verdict.outcome == Outcome.BUSY),
            wait=lambda state: max(BACKOFF(state), latest_result(state).retry_after),
            stop=tenacity.stop_before_delay(self._retry_for)
            | tenacity.stop_when_event_set(self._stopped),
            sleep=tenacity.sleep_using_event(self._stopped),
            before_sleep=lambda state: self._note_wait(state.attempt_number, latest_result(state)),
            retry_error_callback=latest_result,
        )(attempt)

    def _note_wait(self, attempt: int, verdict: Verdict) -> None:
        if attempt == 3:
            self._watcher.note(f"{verdict.reason}. Trying again for up to {self._retry_for:g} s")


def _days(spans: pl.DataFrame) -> set[int]:
    return set((spans["start"] // DAY_MS).unique())
