"""How a job tells of its progress."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Watcher:
    """Receives a job's progress, and ignores it. The command line has one that prints."""

    def note(self, text: str) -> None:
        """Reports something worth knowing that is no failure."""

    @contextmanager
    def stage(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with each amount of work done."""
        yield lambda amount: None
