"""Sends requests, a few at once, and writes into the ledger what became of each."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial

import polars as pl

from replay.deliver.backends.base import Rejection
from replay.deliver.destination import Destination
from replay.deliver.http import WAKE_SECONDS, Result, patiently
from replay.deliver.ledger import COLUMNS, State
from replay.deliver.pacing import CONNECTIONS, SLOW_BYTES_A_SECOND, Pacer, Window
from replay.deliver.replies import JSON, Busy, Denied, InDoubt, Refused, TooLarge
from replay.errors import ReplayError, TryLater
from replay.job import Job
from replay.model import spans as table
from replay.otlp.encoder import Encoder, first_request, size_of
from replay.selection import DAY_MS

#: Past these, the fault is taken to be the backend's and not a request's.
MAX_DOUBTS_IN_A_ROW = 3
MAX_REFUSALS_TO_SPLIT = 64
MAX_REFUSALS_IN_A_ROW = 256


class SpanSender:
    """Sends spans to one destination, with retries, and records each outcome in the ledger.

    `on_outcome` is called with the spans of a request, and the state they are now in.
    """

    def __init__(
        self, job: Job, destination: Destination, on_outcome: Callable[[pl.DataFrame, State], None]
    ) -> None:
        self._job, self._destination, self._on_outcome = job, destination, on_outcome
        self._backend, self._ledger = backend, ledger = destination.backend, destination.ledger
        self._client = destination.client
        self._encoder = Encoder(
            backend.resource, backend.call_attributes(), as_json=backend.content_type == JSON
        )
        self._window, self._pacer = Window(backend), None
        if backend.pace:
            recent = ledger.requests(*State, since=time.time() - backend.pace.seconds)
            days = ((request.at, _days(ledger.spans_of(request.id))) for request in recent)
            self._pacer = Pacer(backend.pace, days)
        self.requests = 0
        #: Counts of spans. Those rejected in a partial success are among the accepted too.
        self.accepted = self.partly_rejected = self.rejected = self.resent_in_doubt = 0
        self.problems: list[str] = []
        #: Why the latest request in doubt is in doubt.
        self.doubt = ""
        self._error: ReplayError | None = None
        self._stopped, self._lock = threading.Event(), threading.RLock()
        #: The size of each request that is under way.
        self._running: dict[Future[None], int] = {}
        self._not_before = self._latest_accepted = self._latest_doubt = 0.0
        self._doubts = self._refusals = 0
        #: Raised where doubts turn out to have been stored.
        self.max_doubts = MAX_DOUBTS_IN_A_ROW
        #: For each span that was in doubt, the most spans that its next request may have.
        self._most_spans: dict[str, int] = {}
        #: Refused requests, each with the time of the first refusal that it was part of.
        self._refused: list[tuple[pl.DataFrame, float, str]] = []

    def send(self, batches: Iterable[pl.DataFrame]) -> None:
        """Sends the batches, and ends early if request after request ends in doubt.

        When interrupted, it waits for the replies under way.
        """
        keep, self._doubts = [*COLUMNS, "family", "was_tried"], 0
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            try:
                encoded = self._encoder.encoded(batches, self._job.workers, keep)
                for request in self._requests(encoded):
                    size = size_of(request)
                    load = sum(self._running.values()) + size
                    self._admit(request)
                    self._running[pool.submit(self._send_admitted, request, load)] = size
                self._wait_for_all()
            except BaseException:
                self._stopped.set()
                self._let_requests_end()
                raise
        self._blame_refused()
        if self._error:
            raise self._error

    def _requests(self, encoded: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Yields requests of the size that the window allows, each when there is room for it."""
        for rest in (part for spans in encoded for part in self._kept_apart(spans)):
            while rest.height:
                size = size_of(first_request(rest, self._window.request_bytes))
                while not self._window.has_room(size, self._running.values()):
                    self._wait()
                if not self._may_go_on(rest):
                    return
                request = first_request(rest, min(size, self._window.request_bytes))
                if self._most_spans:
                    request = request[: self._most_spans.get(request["span_id"][0])]
                yield request
                rest = rest[request.height :]

    def _kept_apart(self, spans: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Splits the spans into consecutive runs that may share a request."""
        keys = [pl.col("was_tried")]
        if self._backend.one_trace_a_request:
            keys.append(table.sent_in)
        if pace := self._backend.pace:
            nth_day = (pl.col("start") // DAY_MS).rle_id().over(table.sent_in)
            keys += [table.sent_in.alias("paced"), nth_day // pace.days]
        first = 0
        for count in spans.select(pl.struct(keys).rle().struct.field("len")).to_series():
            yield spans[first : (first := first + count)]

    def _may_go_on(self, request: pl.DataFrame) -> bool:
        """Whether this request may be sent, probing the backend first if its health is in doubt.

        A last attempt goes alone, and only to a backend that has just taken another request.
        """
        is_last_attempt = self._is_last_attempt(request)
        if is_last_attempt or self._doubts >= self.max_doubts:
            self._wait_for_all()
        is_unproven = is_last_attempt and self._latest_accepted <= self._latest_doubt
        if is_unproven or self._doubts >= self.max_doubts:
            return self._takes_an_empty_request()
        return not self._stopped.is_set()

    def _is_last_attempt(self, request: pl.DataFrame) -> bool:
        return not self._destination.reads_back and bool(request["was_tried"][0])

    def _takes_an_empty_request(self) -> bool:
        """Probes the backend with a request of no spans, and returns whether it got through.

        A doubt is not retried where the backend can be read back: reading shows sooner whether
        anything arrives.
        """

        def attempt() -> None:
            try:
                with suppress(Refused):  # some call it invalid, which shows just as well
                    self._post(self._encoder.empty_body())
            except InDoubt as doubt:
                if doubt.lasting or self._destination.reads_back:
                    raise
                raise Busy(str(doubt)) from None

        with self._stopping_on_failure():
            self._patiently(attempt)
            self._doubts, self._latest_accepted = 0, time.monotonic()
            return True
        return False

    def _wait(self) -> None:
        for finished in wait(self._running, WAKE_SECONDS, FIRST_COMPLETED).done:
            del self._running[finished]
            finished.result()

    def _wait_for_all(self) -> None:
        while self._running:
            self._wait()

    def _let_requests_end(self) -> None:
        if not all(request.done() for request in self._running):
            with suppress(OSError):  # the terminal may be gone
                self._job.watcher.note("Waiting for replies. Ctrl-C leaves their requests in doubt")
        try:
            self._wait_for_all()
        except KeyboardInterrupt:
            self._client.close()
            raise

    def _admit(self, request: pl.DataFrame) -> None:
        if self._pacer:
            self._pacer.admit(_days(request), self._stopped)

    def _release(self, request: pl.DataFrame) -> None:
        if self._pacer:
            self._pacer.release(_days(request))

    def _send_admitted(self, request: pl.DataFrame, load: int) -> None:
        try:
            self._send_or_split(request, load)
        finally:
            self._release(request)

    def _send_or_split(self, request: pl.DataFrame, load: int, refused_at: float = 0) -> None:
        """Sends a request. If it is refused, sends its halves, down to the span at fault."""
        try:
            self._send(request, load)
        except Refused as refusal:
            self._count_refusal(request, load, refusal)
            refused_at, half = refused_at or time.monotonic(), request.height // 2
            if half and self._refusals < MAX_REFUSALS_TO_SPLIT:
                for part in (request[:half], request[half:]):
                    self._send_or_split(part, size_of(part), refused_at)
            else:
                self._refused.append((request, refused_at, str(refusal)))

    def _send(self, request: pl.DataFrame, load: int) -> None:
        with self._stopping_on_failure():
            self._patiently(partial(self._attempt, request, load))

    def _attempt(self, request: pl.DataFrame, load: int) -> None:
        """Posts a request once, and records its outcome.

        The ledger has the request in doubt from before its first byte until its reply.
        """
        if self._stopped.wait(self._not_before - time.monotonic()):
            return
        body, on_its_way = self._encoder.body(request), load / SLOW_BYTES_A_SECOND
        number = self._ledger.begin(request, 1 + request["was_tried"][0], on_its_way)
        began = time.monotonic()
        try:
            rejection = self._post(body)
        except InDoubt as doubt:
            # It may be under way for as long again as it has taken.
            on_its_way = max(on_its_way, time.monotonic() - began)
            self._ledger.conclude(number, State.DOUBT, str(doubt), on_its_way)
            self._count_doubt(request, load, doubt)
            raise
        except ReplayError:
            self._ledger.withdraw(number)
            raise
        self._ledger.conclude(number, State.ACCEPTED)
        self._count_accepted(request, load, began, rejection)

    def _post(self, body: bytes) -> Rejection:
        with self._lock:
            self.requests += 1
        try:
            return self._backend.judge(self._client.post(body), self._destination.reads_back)
        except Busy as busy:
            if 0 < busy.retry_after <= self._destination.options.retry_for:
                self._not_before = time.monotonic() + busy.retry_after  # for every connection
            raise

    def _patiently(self, attempt: Callable[[], Result]) -> Result:
        seconds = self._destination.options.retry_for
        return patiently(attempt, seconds, self._job.watcher, self._stopped)

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        """Catches a request's failure, and stops the sender if no other request can succeed.

        A doubt that may pass stops nothing: the ledger has it.
        """
        try:
            yield
        except InDoubt as doubt:
            if doubt.lasting:
                self._stop(ReplayError, str(doubt))
        except Busy as busy:
            self._stop(TryLater, f"{busy}. Try again later")
        except Denied as denial:
            self._stop(ReplayError, str(denial))

    def _stop(self, error: type[ReplayError], reason: str) -> None:
        with self._lock:
            self._error = self._error or error(f"{self._backend.address}: {reason}")
        self._stopped.set()

    def _count_accepted(
        self, request: pl.DataFrame, load: int, began: float, rejection: Rejection
    ) -> None:
        with self._lock:
            self._window.accepted(size_of(request), load, time.monotonic() - began)
            self._latest_accepted = max(self._latest_accepted, began)
            self._doubts = self._refusals = 0
            self.accepted += request.height
            self.resent_in_doubt += request.height * self._is_last_attempt(request)
            self._on_outcome(request, State.STORED)
            if count := min(rejection.spans, request.height):
                self.partly_rejected += count
                self.problems.append(
                    f"{count} of {request.height} spans sent with trace {first_trace(request)}"
                    f" were rejected: {rejection.reason or 'no reason given'}"
                )
            elif rejection.reason:
                self._job.watcher.note(f"The backend warns: {rejection.reason}")

    def _count_doubt(self, request: pl.DataFrame, load: int, doubt: InDoubt) -> None:
        with self._lock:
            self._window.failed(size_of(request), load)
            self.doubt, self._latest_doubt = str(doubt), time.monotonic()
            self._doubts += 1
            # Parts of it get through if one span is what the backend chokes on.
            is_repeat = request["span_id"][0] in self._most_spans
            most = max(request.height // 4, 1) if is_repeat else request.height
            self._most_spans |= dict.fromkeys(request["span_id"], most)
            self._on_outcome(request, State.DOUBT)

    def _count_refusal(self, request: pl.DataFrame, load: int, refusal: Refused) -> None:
        with self._lock:
            if isinstance(refusal, TooLarge):
                self._window.failed(size_of(request), load)
            self._refusals += 1
            if self._refusals >= MAX_REFUSALS_IN_A_ROW:
                self._stop(ReplayError, f"every request is refused ({refusal})")

    def _blame_refused(self) -> None:
        """Retries each span that was refused alone, and rejects it if it is refused again.

        A span is to blame only if it is refused both before and after others are taken. Other
        refused spans are reported, and stay due.
        """
        refused, self._refused = self._refused, []
        unblamed, reasons = 0, []
        for request, refused_at, reason in refused:
            if request.height == 1 and self._latest_accepted > refused_at:
                self._admit(request)
                try:
                    self._send(request, size_of(request))
                except Refused as refusal:
                    self._reject(request, str(refusal))
                self._release(request)
            else:
                unblamed += request.height
                reasons.append(reason)
        if unblamed:
            self.problems.append(
                f"{unblamed} spans were refused ({reasons[0]}), and no one span was to blame."
                " Check the configuration. They will be tried again"
            )

    def _reject(self, span: pl.DataFrame, reason: str) -> None:
        self._ledger.enter([(State.REJECTED, span)], reason)
        self.rejected += 1
        self._on_outcome(span, State.REJECTED)
        ids = f"span {span['span_id'][0]} of trace {first_trace(span)}"
        self.problems.append(f"{ids} was rejected: {reason}")


def first_trace(spans: pl.DataFrame) -> str:
    return str(spans.head(1).select(table.sent_in).item())


def _days(spans: pl.DataFrame) -> set[int]:
    return set((spans["start"] // DAY_MS).unique())
