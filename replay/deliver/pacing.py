"""How much may be sent at once: by what the link has carried, and by the backend's pace."""

import threading
import time
from collections.abc import Collection, Iterable

from replay.deliver.backends.base import Backend, Pace
from replay.deliver.http import SMALL_BYTES

CONNECTIONS = 4
REQUEST_BYTES = 1_000_000
#: 500 kbit/s. Until a link has shown more, we take it that a proxy may pass bytes on this slowly.
SLOW_BYTES_A_SECOND = 62_500
#: A link is fast if a request is answered within this.
FAST_SECONDS = 2


class Window:
    """Limits the bytes in flight to what can arrive well within the timeout.

    A proxy may take a whole request at once, and is then silent until it has passed it on.
    """

    def __init__(self, backend: Backend) -> None:
        self._timeout, self._largest = backend.timeout, backend.max_request_bytes
        self._request = REQUEST_BYTES
        self._bytes = min(REQUEST_BYTES, int(SLOW_BYTES_A_SECOND * backend.timeout / 2))
        self._least = self._bytes // 16
        #: One at a time until one is accepted: bad keys then cost a single request.
        self._connections = 1

    @property
    def request_bytes(self) -> int:
        return min(self._request, self._largest, self._bytes)

    def has_room(self, size: int, in_flight: Collection[int]) -> bool:
        return not in_flight or (
            len(in_flight) < self._connections and sum(in_flight) + size <= self._bytes
        )

    def accepted(self, size: int, load: int, seconds: float) -> None:
        """Adjusts the limits to how long an accepted request took.

        `load` is the bytes that were in flight, this request included.
        """
        self._connections = min(2 * self._connections, CONNECTIONS)
        if seconds < FAST_SECONDS:
            self._request = max(self._request, 2 * size)
        if seconds < self._timeout / 4:
            self._bytes = max(self._bytes, 2 * load)
        elif seconds > self._timeout / 2 and load > REQUEST_BYTES:
            self._bytes = max(load // 2, REQUEST_BYTES)

    def failed(self, size: int, load: int) -> None:
        """Lowers the limits after a request failed.

        Unless it was small, no later request of this run is as large again.
        """
        self._connections = 1
        self._bytes = max(min(self._bytes, load) // 4, self._least)
        if size > SMALL_BYTES:
            self._largest = min(self._largest, size // 2)


class Pacer:
    """Delays requests so that they keep to a backend's `Pace`.

    A request's days count from before it is sent until the pace's seconds after its reply.
    """

    def __init__(self, pace: Pace, recent: Iterable[tuple[float, set[int]]]) -> None:
        self._pace, self._lock = pace, threading.Lock()
        self._in_flight: list[set[int]] = []
        self._finished = list(recent)

    def admit(self, days: set[int], stopped: threading.Event) -> None:
        while len(days | self._recent_days()) > self._pace.days and not stopped.wait(0.05):
            pass
        with self._lock:
            self._in_flight.append(days)

    def release(self, days: set[int]) -> None:
        with self._lock:
            self._in_flight.remove(days)
            self._finished.append((time.time(), days))

    def _recent_days(self) -> set[int]:
        with self._lock:
            now, seconds = time.time(), self._pace.seconds
            self._finished = [past for past in self._finished if abs(now - past[0]) < seconds]
            return set().union(*self._in_flight, *(days for _, days in self._finished))
