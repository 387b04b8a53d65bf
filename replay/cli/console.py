"""Results go to standard output; progress and problems go to standard error."""

import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from replay.render.text import plural, printable
from replay.runtime.watcher import Watcher

if TYPE_CHECKING:
    from replay.store.store import Intake

MAX_LISTED = 20
#: A smaller job is over before a bar could be read.
MIN_BAR_TOTAL = 10


def set_up() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")


def is_terminal() -> bool:
    return sys.stdout.isatty()


def page(text: str) -> None:
    """Prints the text, through the user's pager if it is longer than the terminal."""
    import shutil

    if is_terminal() and text.count("\n") + 3 > shutil.get_terminal_size().lines:
        import pydoc

        pydoc.pager(f"{text}\n")
    else:
        print(text)


def width() -> int | None:
    """The terminal's columns. None for a pipe or a file, where nothing should be cut."""
    import shutil

    return shutil.get_terminal_size((80 if sys.stdout.isatty() else 0, 0)).columns or None


def tell(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr)


def complain(first: str, *more: str) -> None:
    tell(f"replay: {first}", *more)


def as_json(value: object) -> str:
    return json.dumps(value, default=str)


class Console(Watcher):
    def note(self, text: str) -> None:
        tell(text)

    @contextmanager
    def stage(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        if total < MIN_BAR_TOTAL or not sys.stderr.isatty():
            yield lambda amount: None
            return
        from rich import console, progress

        with progress.Progress(console=console.Console(stderr=True), transient=True) as bars:
            task = bars.add_task(title, total=total)
            yield lambda amount: bars.advance(task, amount)


def tell_intake(intake: "Intake", quiet: bool = False) -> int:
    """Prints what could not be read, and returns the exit code that this calls for."""
    if not quiet:
        if not intake.has_sessions:
            tell("No sessions found. Looked in:", *(f"  {folder}" for folder in intake.searched))
        if intake.files_skipped:
            tell(
                f"Skipped {plural(intake.files_skipped, 'file')}: no session, recording or bundle."
            )
        torn = [f"{path}:{line}" for path, lines in intake.torn.items() for line in lines]
        tell(*(f"{place}: unreadable text skipped" for place in torn[:MAX_LISTED]))
        if len(torn) > MAX_LISTED:
            tell(f"Unreadable text was skipped on {len(torn) - MAX_LISTED:,} more lines.")
    for problem in intake.problems:
        complain(problem)
    return int(bool(intake.problems))
