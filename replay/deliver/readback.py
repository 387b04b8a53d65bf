"""Asks a backend what it has stored, and retries while it cannot answer."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from replay.deliver.backends.base import Backend, Elsewhere, Query, StoredSpan, Wanted
from replay.deliver.http import Client, Result, patiently
from replay.deliver.replies import BadKeys, Busy, Denied, InDoubt, Reply
from replay.errors import ReplayError, TryLater
from replay.runtime.watcher import Watcher
from replay.selection import DAY_MS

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
        #: The holder of each trace that was found in another project.
        self.elsewhere: dict[str, str] = {}
        self._failures = 0
        days = backend.listed_days
        #: In epoch milliseconds. A span that began before this may be stored and not listed.
        self.lists_since = round(time.time() * 1000) - days * DAY_MS if days else 0

    def find_project(self) -> str | None:
        """The project's id, or None if it is not listed. Raises `TryLater` if the read fails."""
        self.project_id = self.project_id or self._ask(self._backend.find_project)
        return self.project_id

    @property
    def project_identity(self) -> str | None:
        return self.project_id and f"{self.project_id} {self._backend.project_birth}".rstrip()

    def make_project(self) -> bool:
        """Creates the project. Returns False if only sending a first span can create it."""
        if not self._ask(self._backend.make_project):
            return False
        if not self.find_project():
            raise ReplayError(f"{self._backend}: the project was made, but is not listed")
        return True

    def await_project(self) -> str | None:
        """Waits for a project to be listed after its first span. Returns its id, or None."""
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
                found = self._of_project(partial(self._backend.read, traces=some)) or ()
            except TryLater:
                unread.update(trace.trace_id for trace in some)
                continue
            stored += [span for span in found if isinstance(span, StoredSpan)]
            self.elsewhere |= dict(trace for trace in found if isinstance(trace, Elsewhere))
        return stored, unread

    def find_traces(self, stray: Wanted) -> set[str] | None:
        """The traces that may hold these spans, or None if the backend will not say."""
        try:
            return self._of_project(partial(self._backend.find_traces, stray=stray)) or set()
        except TryLater:
            return None

    def give_up(self) -> None:
        self._failures = MAX_FAILURES_IN_A_ROW

    def _of_project(self, question: Callable[..., Result]) -> Result | None:
        if self.failure and self._failures >= MAX_FAILURES_IN_A_ROW:
            raise self.failure
        return self._ask(partial(question, project_id=self.project_id)) if self.project_id else None

    def _ask(self, question: Callable[..., Result]) -> Result:
        """Calls one of the backend's read methods, and turns its failures into the user's errors.

        One call may take many requests. A throttled request is repeated alone.
        """
        address = self._backend.address
        try:
            answer = self._patiently(partial(question, self._request))
        except BadKeys as error:
            raise ReplayError(f"{address}: {error}") from None
        except Denied as error:
            if self._backend.sends_by_project_id and not self.project_id:
                raise ReplayError(f"{self._backend}: {error}") from None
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

    def _request(self, path: str, query: Query, document: object = None) -> Reply:
        def attempt() -> Reply:
            try:
                reply = self._client.ask(path, query, document)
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
        """Retries `attempt` while the backend is busy, or tries once if the last read gave up."""
        seconds = 0 if self._failures else self._retry_for
        return patiently(attempt, seconds, self._watcher, threading.Event())
