"""Waits for threads without going deaf to Ctrl-C."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TypeVar

Result = TypeVar("Result")
#: Polars installs a SIGINT handler under which a wait with no time limit simply resumes.
WAKE_SECONDS = 0.1


def down_to(limit: int, running: set[Future[Result]]) -> set[Future[Result]]:
    """Returns once at most `limit` are running, or raises what one of them raised."""
    while len(running) > limit:
        finished, running = wait(running, WAKE_SECONDS, FIRST_COMPLETED)
        for future in finished:
            future.result()
    return running
