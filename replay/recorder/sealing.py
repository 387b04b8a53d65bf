"""Turns a journal into a Parquet file of raw events. The recorder runs this module at exit."""

import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any

import psutil

from replay.config import Config
from replay.errors import ReplayError, cause
from replay.runtime import disk
from replay.runtime.watcher import Watcher
from replay.sources.discovery import JOURNAL_SUFFIX, sealed_name

#: An agent still reports events for a moment after its shutdown event.
GRACE_SECONDS = 3
LOCK_SECONDS = 120
_CONTENT_KEYS = ("text", "intent", "errorMessage")


def seal_abandoned(config: Config, watcher: Watcher) -> None:
    """Seals the journals whose writers are dead."""
    for journal in filterfalse(_writer, open_journals(config)):
        try:
            if torn := seal(config, journal):
                watcher.note(f"{journal}: unreadable lines left out: {', '.join(map(str, torn))}")
        except (OSError, ValueError, ReplayError) as error:
            watcher.note(f"{journal}: read, but not sealed: {cause(error)}")


def open_journals(config: Config) -> list[Path]:
    return sorted(config.recordings.glob(f"*{JOURNAL_SUFFIX}"))


def _writer(journal: Path) -> psutil.Process | None:
    """A journal is named `<time>-<pid>-<random>`. A younger process merely has the same pid."""
    with suppress(psutil.Error, ValueError):
        time, pid, _ = journal.stem.split("-")
        process = psutil.Process(int(pid))
        if (
            process.create_time() < int(time) / 1000 + 5
            and process.status() != psutil.STATUS_ZOMBIE
        ):
            return process
    return None


def seal(config: Config, journal: Path) -> list[int]:
    """Late events join the file that is already there. Returns the numbers of torn lines."""
    from replay.formats import recording as raw_events

    sealed, torn = Path(sealed_name(str(journal))), list[int]()
    with disk.locked(journal.parent / ".seal.lock", LOCK_SECONDS, "the recordings"):
        while journal.exists():
            with journal.open("rb") as file:
                events = {event.seq: event for event in raw_events.journal_events(file, torn)}
                size = file.tell()
            if sealed.exists():
                with sealed.open("rb") as file:
                    events |= {event.seq: event for event in raw_events.sealed_events(file)}
            if events:
                with disk.replacing(sealed) as file:
                    ordered = [events[seq] for seq in sorted(events)]
                    raw_events.write_sealed(file, ordered, _redactor(config))
                disk.sync_folder(sealed.parent)
            if journal.stat().st_size == size:
                journal.unlink()
    return sorted(set(torn))


def _redactor(config: Config) -> Callable[[Any], Any]:
    from replay.privacy import Gate

    gate = Gate(config.redact, config.keys)

    def redacted(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: redacted(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [redacted(item) for item in value]
        if isinstance(value, str):  # the recorder's cut can leave half a character
            return gate(value) if key in _CONTENT_KEYS else value.encode(errors="replace").decode()
        return value

    return redacted


if __name__ == "__main__":
    ended = Path(sys.argv[1])
    if writer := _writer(ended):
        psutil.wait_procs([writer], GRACE_SECONDS)
    seal(Config(), ended)
