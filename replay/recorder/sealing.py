"""Turns a journal into a Parquet file of raw events. The recorder runs this module at exit."""

import re
import sys
from collections.abc import Callable, Container, Generator
from contextlib import closing, suppress
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from replay.config import Config
from replay.errors import ReplayError, cause
from replay.privacy.exclusion import Exclusion, Worktrees
from replay.privacy.forgotten import Forgotten
from replay.privacy.shapes import INVALID_TOOL, NAME
from replay.runtime import disk
from replay.runtime.watcher import Watcher
from replay.sources.discovery import JOURNAL_SUFFIX, sealed_name
from replay.teams.repos import Repos

if TYPE_CHECKING:
    from replay.formats.recording import RawEvent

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
    """The process that is writing the journal, or None if it has ended.

    A journal is named `<time>-<pid>-<random>`. A process that began later merely has the same pid.
    """
    with suppress(psutil.Error, ValueError):
        time, pid, _ = journal.stem.split("-")
        process = psutil.Process(int(pid))
        if (
            process.create_time() < int(time) / 1000 + 5
            and process.status() != psutil.STATUS_ZOMBIE
        ):
            return process
    return None


def seal(config: Config, journal: Path, *, keep: bool = True) -> list[int]:
    """Turns a journal into its Parquet file, and returns the numbers of unreadable lines.

    Late events are merged into the file that is already there. Content is dropped unless `keep`.
    """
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
                _write(config, sealed, [events[seq] for seq in sorted(events)], keep=keep)
            if journal.stat().st_size == size:
                journal.unlink()
    return sorted(set(torn))


def _write(config: Config, sealed: Path, events: list["RawEvent"], *, keep: bool) -> None:
    """Writes the events to a sealed recording, redacted.

    A forgotten session's recording is deleted instead, and an excluded one's loses its content.
    """
    from replay.formats.recording import write_sealed
    from replay.privacy.gate import Gate

    forgotten, header = Forgotten.load(config.home), _header(events[0])
    if header and forgotten.covers(header):
        sealed.unlink(missing_ok=True)
        return
    if header:
        Worktrees(config).learn(filter(None, [header["cwd"]]))
        Repos(config).learn(filter(None, [header["cwd"]]))
        folders = "\0".join(filter(None, [header["cwd"], header["other_folders"]]))
        keep = keep and not Exclusion(config).holds_back(folders)
    dropped = set() if keep else {*_CONTENT_KEYS}
    if header and forgotten.is_parent_of(header):
        dropped.add("parentSession")
    with disk.replacing(sealed) as file:
        write_sealed(file, events, partial(_redacted, Gate.of(config), dropped))
    disk.sync_folder(sealed.parent)


def _redacted(gate: Callable[[str], str], dropped: set[str], value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        kept = (name for name in value if name not in dropped)
        if key == "identity":  # its `name` is an agent's, and no tool's
            return {name: _redacted(gate, dropped, value[name]) for name in kept}
        return {name: _redacted(gate, dropped, value[name], name) for name in kept}
    if isinstance(value, list):
        return [_redacted(gate, dropped, item) for item in value]
    if key == "content" and value is True:
        return "text" not in dropped
    if not isinstance(value, str):
        return value
    if key in ("name", "toolName") and value and not re.fullmatch(NAME, value):
        return INVALID_TOOL
    # The recorder's cut can leave half a character.
    return gate(value) if key in _CONTENT_KEYS else value.encode(errors="replace").decode()


def _header(first: "RawEvent") -> dict[str, Any] | None:
    from replay.formats.recording import PAYLOAD
    from replay.sources.headers import header_row

    if not ((data := PAYLOAD.one(first.data)) and data.header):
        return None
    return header_row(data.header, data.session_file) | {"has_content": bool(data.content)}


class Recording(NamedTuple):
    file: Path
    header: dict[str, Any]

    @property
    def trace_id(self) -> str:
        return str(self.header["trace_id"])

    @property
    def has_content(self) -> bool:
        return bool(self.header["has_content"])


def recordings(config: Config) -> list[Recording]:
    """Lists the recordings, sealed or not.

    One that cannot be read is skipped here: every run that reads the store names it.
    """
    found = []
    for file in (*config.recordings.glob("*.parquet"), *open_journals(config)):
        with suppress(OSError, ReplayError), closing(_events_in(file)) as events:
            if (first := next(events, None)) and (header := _header(first)):
                found.append(Recording(file, header))
    return found


def erase(config: Config, content_of: Container[str] | None) -> int:
    """Erases forgotten sessions' recordings, and the content of the sessions in `content_of`.

    None means all content. Returns how many recordings were left as they are still being written.
    """
    forgotten, still_open = Forgotten.load(config.home), 0
    for recording in recordings(config):
        is_meant = content_of is None or recording.trace_id in content_of
        is_kin = forgotten.covers(recording.header) or forgotten.is_parent_of(recording.header)
        if not (is_kin or is_meant):
            continue
        if recording.file.suffix == JOURNAL_SUFFIX and _writer(recording.file):
            still_open += is_kin or recording.has_content
        elif recording.file.suffix == JOURNAL_SUFFIX:
            seal(config, recording.file, keep=not is_meant)
        else:
            with disk.locked(config.recordings / ".seal.lock", LOCK_SECONDS, "the recordings"):
                events = [*_events_in(recording.file)]
                _write(config, recording.file, events, keep=not is_meant)
    return still_open


def _events_in(path: Path) -> Generator["RawEvent", None, None]:
    from replay.formats.recording import journal_events, sealed_events

    with path.open("rb") as file:
        yield from (
            journal_events(file, []) if path.suffix == JOURNAL_SUFFIX else sealed_events(file)
        )


if __name__ == "__main__":
    ended = Path(sys.argv[1])
    if writer := _writer(ended):
        psutil.wait_procs([writer], GRACE_SECONDS)
    seal(Config(), ended)
