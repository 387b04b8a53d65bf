"""Asks a backend what it has stored, and waits while it cannot tell."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from replay.deliver.backends.base import Backend, StoredSpan, Wanted
from replay.deliver.http import Client, Result, patiently
from replay.deliver.replies import BadKeys, Busy, Denied, InDoubt, Reply
from replay.errors import ReplayError, TryLater
from replay.runtime.watcher import Watcher

#: Past this, the fault is taken to be the backend's and not one read's.
MAX_FAILURES_IN_A_ROW = 3
_LAST_RESORT = (
    "If it can never be read, --no-read-back turns reading off from then on, which may double spans"
)


class Reader:
    def __init__(
        self, backend: Backend, client: Client, retry_for: float, watcher: Watcher
    ) -> None:
        self._backend, self._client = backend, client
        self._retry_for, self._watcher = retry_for, watcher
        #: None until the project has been seen.
        self.project_id: str | None = None
        #: The first read that was given up.
        self.failure: TryLater | None = None
        self._failures = 0

    def find_project(self) -> str | None:
        """Raises `TryLater` if the backend will not say."""
        self.project_id = self.project_id or self._ask(self._backend.find_project)
        return self.project_id

    def await_project(self) -> str | None:
        """For a project that was just sent its first span."""
        deadline, pause = time.monotonic() + self._backend.storing_seconds, 0.25
        while not self.find_project() and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, pause := 2 * pause))
        return self.project_id

    def read(self, traces: Sequence[Wanted]) -> tuple[list[StoredSpan], set[str]]:
        """The stored spans, and the traces that could not be read."""
        stored, unread, at_once = [], set[str](), self._backend.traces_a_read
        for first in range(0, len(traces), at_once):
            some = traces[first : first + at_once]
            try:
                stored += self._read(some)
            except TryLater:
                unread.update(trace.trace_id for trace in some)
        return stored, unread

    def give_up(self) -> None:
        self._failures = MAX_FAILURES_IN_A_ROW

    def _read(self, traces: Sequence[Wanted]) -> list[StoredSpan]:
        if self.failure and self._failures >= MAX_FAILURES_IN_A_ROW:
            raise self.failure
        if not self.project_id:
            return []
        return self._ask(partial(self._backend.read, project_id=self.project_id, traces=traces))

    def _ask(self, question: Callable[..., Result]) -> Result:
        """A question may take many requests. A throttled one is repeated alone."""
        address = self._backend.address
        try:
            answer = self._patiently(partial(question, self._get))
        except BadKeys as error:
            raise ReplayError(f"{address}: {error}") from None
        except Denied as error:
            raise ReplayError(
                f"{address} cannot be read back: {error}. Nothing is sent unread, as it might be"
                f" there already. {_LAST_RESORT}"
            ) from None
        except TryLater as error:
            self._failures += 1
            self.failure = self.failure or TryLater(
                f"{address} could not be read back: {error}. Nothing is lost: try again later."
                f" {_LAST_RESORT}"
            )
            raise self.failure from None
        self._failures = 0
        return answer

    def _get(self, path: str, query: Mapping[str, str | int]) -> Reply:
        def attempt() -> Reply:
            try:
                reply = self._client.get(path, query)
            except InDoubt as error:
                raise (Denied if error.lasting else Busy)(str(error)) from None
            if reply.is_passing_failure:
                raise Busy(self._backend.complaint(reply), reply.retry_after)
            return reply

        try:
            return self._patiently(attempt)
        except Busy as error:
            raise TryLater(str(error)) from None

    def _patiently(self, attempt: Callable[[], Result]) -> Result:
        """After a read has used up its time, the next get one try each."""
        seconds = 0 if self._failures else self._retry_for
        return patiently(attempt, seconds, self._watcher, threading.Event())
