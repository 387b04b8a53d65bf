"""Keeps a backfill from touching too many days at once.

Future AGI buffers all clients' spans for 5 seconds, and its store drops a whole buffer, already
acknowledged, that touches more than 100 days. We stay within a quarter of that.
"""

import threading
import time
from collections.abc import Iterable

MAX_DAYS = 25
WINDOW_SECONDS = 6.1


class Pacer:
    """A request's days count from before it is sent until a window after its reply."""

    def __init__(self, recent: Iterable[tuple[float, set[int]]], stopped: threading.Event) -> None:
        self._lock, self._stopped = threading.Lock(), stopped
        self._in_flight: list[set[int]] = []
        self._finished = list(recent)

    def admit(self, days: set[int]) -> None:
        while len(days | self._recent_days()) > MAX_DAYS and not self._stopped.wait(0.05):
            pass
        with self._lock:
            self._in_flight.append(days)

    def release(self, days: set[int]) -> None:
        with self._lock:
            self._in_flight.remove(days)
            self._finished.append((time.time(), days))

    def _recent_days(self) -> set[int]:
        with self._lock:
            now = time.time()
            self._finished = [
                past for past in self._finished if abs(now - past[0]) < WINDOW_SECONDS
            ]
            return set().union(*self._in_flight, *(days for _, days in self._finished))
