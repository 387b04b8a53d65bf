"""Reads the files that Pi and omp write themselves."""

from collections.abc import Iterator
from itertools import pairwise
from typing import IO

from replay.agents import AGENTS, PI
from replay.errors import Unreadable
from replay.formats.jsonl import Parser
from replay.formats.session import Entry
from replay.model.identity import UUID
from replay.sources.headers import header_row, place_of, time_in_name
from replay.sources.puller import KeepFor, Puller

NEWEST_FORMAT = 3
_ENTRIES = Parser(Entry)


def read_session_file(
    file: IO[bytes], path: str, keep: KeepFor, puller: Puller, torn: list[int]
) -> None:
    """Reads a session file's entries into the puller.

    It pulls as it goes, so that a file that breaks off keeps its readable part.
    """
    agent, begun = None, False
    for entries in _ENTRIES.blocks(file, torn):
        agent = agent or next(filter(None, map(_writer, entries)), None)
        for header, run in _runs(entries, path, begun):
            if header:
                puller.begin_copy(header_row(header, path), keep)
                begun = True
            if begun:
                puller.headers[-1]["agent"] = agent
                seconds = [e.timestamp.timestamp() if e.timestamp else None for e in run]
                puller.add(run, seconds, AGENTS.get(agent or "", PI))
        if not begun:
            break


def _runs(
    entries: list[Entry], path: str, begun: bool
) -> Iterator[tuple[Entry | None, list[Entry]]]:
    """Each header with the entries after it, as a file may hold several sessions."""
    starts = [at for at, entry in enumerate(entries) if entry.type == "session" and entry.id]
    before = entries[: starts[0]] if starts else entries
    yield (None, before) if begun else _after_torn_header(before, path)
    for start, end in pairwise([*starts, len(entries)]):
        _require_known(entries[start])
        yield entries[start], entries[start + 1 : end]


def _after_torn_header(entries: list[Entry], path: str) -> tuple[Entry | None, list[Entry]]:
    """Recovers a header, and the entries after it, from what precedes the first sound header.

    Messages that come before any header belong to the session that the file's name gives.
    """
    for at, entry in enumerate(entries):
        if entry.type == "session" or entry.kind == "header":
            _require_known(entry)
            if entry.id:
                return entry, entries[at + 1 :]
        elif entry.type == "message" and entry.message and entry.message.timestamp:
            place = place_of(path)
            if place.below or not UUID.fullmatch(place.session_id):
                raise Unreadable("it has session entries, but no readable session header")
            return Entry(id=place.session_id, timestamp=time_in_name(path)), entries[at:]
    return None, []


def _require_known(header: Entry) -> None:
    if (version := header.version or header.v or 1) > NEWEST_FORMAT:
        raise Unreadable(f"session format {version} is newer than this replay reads")


def _writer(entry: Entry) -> str | None:
    """The agent that alone would have written this entry. Pi is assumed while none has."""
    if message := entry.message:
        if message.attribution or message.duration is not None or message.ttft is not None:
            return "omp"
        return "pi" if message.duration_ms is not None else None
    if entry.type == "model_change":
        return "pi" if entry.model_id else "omp" if entry.model else None
    return "omp" if entry.type in ("title", "session_init", "model_usage") else None
