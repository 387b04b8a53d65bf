"""Asks Future AGI which spans of a trace it has stored."""

import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
import tenacity

from replay.deliver.destination import MAX_READABLE_SPANS
from replay.deliver.http import BACKOFF, CONNECTIONS, Client, Failure, Response, latest_result
from replay.deliver.ledger import Ledger
from replay.deliver.replies import complaint
from replay.deliver.waiting import down_to
from replay.errors import TryLater
from replay.runtime.watcher import Watcher

#: The backend acknowledges spans before it stores them.
STORING_SECONDS = 15
PATIENCE_SECONDS = 20
MAX_FAILURES_IN_A_ROW = 4
REST_SECONDS = 60


class StoredSpan(NamedTuple):
    start: int | None
    total_tokens: int | None


#: A trace's spans by id. Empty if the trace was not found, and None if the read failed.
Reading = dict[str, StoredSpan] | None


class _Node(msgspec.Struct):
    observation_span: dict[str, Any]
    children: list["_Node"] | None = None


class _Tree(msgspec.Struct):
    observation_spans: list[_Node]


class _Reply(msgspec.Struct):
    result: _Tree


class Reader:
    def __init__(self, client: Client, ledger: Ledger, retry_for: float, watcher: Watcher) -> None:
        self._client, self._ledger, self._watcher = client, ledger, watcher
        self._retry_for = retry_for
        self._patience = min(retry_for, PATIENCE_SECONDS)
        #: Why the latest failed read failed.
        self.failure: str | None = None
        self.keys_refused = False
        self._failures, self._resting_until = 0, 0.0
        self._abandoned = threading.Event()
        self._readable_trace: str | None = None

    def wait_for_storing(self, last_request: float) -> None:
        if (seconds := min(last_request - time.time(), 0) + STORING_SECONDS) > 0:
            self._watcher.note(f"Waiting {seconds:.0f} s for the backend to store what it was sent")
            time.sleep(seconds)

    def read(self, sizes: Mapping[str, int]) -> dict[str, Reading]:
        """`sizes` has the traces to read, each with the most spans that it may have."""
        readings: dict[str, Future[Reading]] = {}
        running: set[Future[Reading]] = set()
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            try:
                for trace, size in sizes.items():
                    readings[trace] = pool.submit(self._read, trace, size)
                    running = down_to(CONNECTIONS - 1, running | {readings[trace]})
                down_to(0, running)
            except BaseException:
                self._abandoned.set()
                raise
        return {trace: reading.result() for trace, reading in readings.items()}

    def trusted(self, readings: dict[str, Reading]) -> dict[str, Reading]:
        """A missing trace and a failing backend get one answer. A stored trace tells them apart."""
        if {} in readings.values() and not self.finds_traces():
            self.failure = self.failure or "HTTP 400, also for traces that should be there"
            return {trace: reading or None for trace, reading in readings.items()}
        return readings

    def finds_traces(self) -> bool:
        known = [self._readable_trace] if self._readable_trace else self._ledger.stored_traces()
        return any(self._read(trace, 0) for trace in known)

    def _read(self, trace: str, size: int) -> Reading:
        if time.monotonic() < self._resting_until:
            return None
        too_large = size > MAX_READABLE_SPANS
        reply = self._get(trace, 0 if too_large or self._failures else self._patience)
        if _is_not_found(reply):
            reply = self._get(trace, 0 if too_large else self._patience)
        reading = {} if _is_not_found(reply) else _parse(reply)
        if reading is not None:
            self._failures = 0
            self._readable_trace = trace if reading else self._readable_trace
        elif not too_large:
            self._note_failure(reply)
        return reading

    def _get(self, trace: str, patience: float) -> Response | Failure:
        """A host that is down could take no spans either, so giving up on it would gain nothing."""
        destination = self._client.destination
        one_host = urlsplit(destination.url).netloc == urlsplit(destination.read_url).netloc

        def is_down(reply: Response | Failure) -> bool:
            return one_host and isinstance(reply, Failure) and not (reply.sent or reply.lasting)

        def gives_up(state: tenacity.RetryCallState) -> bool:
            seconds = self._retry_for if is_down(latest_result(state)) else patience
            return tenacity.stop_before_delay(seconds)(state) or self._abandoned.is_set()

        reply = tenacity.Retrying(
            retry=tenacity.retry_if_result(_may_pass),
            wait=BACKOFF,
            stop=gives_up,
            sleep=tenacity.sleep_using_event(self._abandoned),
            retry_error_callback=latest_result,
        )(self._client.get, f"/{uuid.UUID(trace)}/")
        if isinstance(reply, Failure) and is_down(reply):
            raise TryLater(f"{destination.address}: {reply.reason}. Try again later")
        return reply

    def _note_failure(self, reply: Response | Failure) -> None:
        reason = reply.reason if isinstance(reply, Failure) else complaint(reply)
        self.failure = self._client.without_keys(reason)[:200]
        self.keys_refused = isinstance(reply, Response) and reply.status in (401, 403)
        self._failures += 1
        if self._failures >= MAX_FAILURES_IN_A_ROW:
            self._resting_until = time.monotonic() + REST_SECONDS


def _is_not_found(reply: Response | Failure) -> bool:
    return isinstance(reply, Response) and reply.status == 400


def _may_pass(reply: Response | Failure) -> bool:
    if isinstance(reply, Failure):
        return not reply.lasting
    return reply.status in (429, 500, 502, 503, 504)


def _parse(reply: Response | Failure) -> Reading:
    if isinstance(reply, Failure) or reply.status != 200:
        return None
    try:
        tree = msgspec.json.decode(reply.body, type=_Reply).result
        return {str(span["id"]).lower(): _stored(span) for span in _walk(tree.observation_spans)}
    except (ValueError, KeyError, RecursionError):
        return None


def _walk(nodes: list[_Node]) -> Iterator[dict[str, Any]]:
    for node in nodes:
        yield node.observation_span
        yield from _walk(node.children or [])


def _stored(span: dict[str, Any]) -> StoredSpan:
    """A time with no zone is ClickHouse's, in UTC."""
    tokens = span.get("total_tokens")
    try:
        moment = datetime.fromisoformat(span["start_time"])
        start = round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)
    except (KeyError, TypeError, ValueError):
        start = None
    return StoredSpan(start, tokens if isinstance(tokens, int) else None)
