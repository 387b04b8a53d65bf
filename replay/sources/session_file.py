"""Reads the files that Pi and omp write themselves."""

from collections.abc import Iterable
from datetime import datetime
from typing import IO

from replay.errors import Unreadable
from replay.formats.jsonl import Parser
from replay.formats.session import Entry, Marker, milliseconds
from replay.model.identity import UUID
from replay.sources.places import place_of, time_in_name
from replay.sources.transcript import Keep, Transcript

NEWEST_FORMAT = 3
_ENTRIES, _MARKER = Parser(Entry), Parser(Marker)


def read_session_file(
    file: IO[bytes], path: str, keep: Keep, found: list[Transcript], torn: list[int]
) -> None:
    """Adds to `found` as it goes, so that a file that breaks off keeps its readable part."""
    reader = _Reader(path, keep, found)
    for entries in _ENTRIES.blocks(file, torn):
        reader.read(entries)
        if not found:
            break


class _Reader:
    def __init__(self, path: str, keep: Keep, found: list[Transcript]) -> None:
        self.path, self.keep, self.found = path, keep, found
        #: Told by the first entry that only one of the agents writes.
        self.agent: str | None = None
        self.clock = 0
        self.seen: dict[str | None, datetime | None] = {}
        self.last_failure_id: str | None = None

    def read(self, entries: Iterable[Entry]) -> None:
        seen, found = self.seen, self.found
        for entry in entries:
            if entry.type != "message" or not found:
                self._begin_session(entry)
                if not found:
                    continue
            if entry.id and entry.id in seen and seen[entry.id] == entry.timestamp:
                continue  # a repeated line
            seen[entry.id] = entry.timestamp
            transcript, message = found[-1], entry.message
            if not self.agent and (agent := _writer(entry)):
                self.agent = agent
                transcript.be(agent)
            written = milliseconds(entry.timestamp) or (message and message.timestamp)
            self.clock = written = written or self.clock
            if message and entry.type in ("message", None):
                transcript.add_message(message, written)
                if message.stop_reason == "error":
                    self.last_failure_id = entry.id
            else:
                self._read_other(transcript, entry)

    def _begin_session(self, entry: Entry) -> None:
        """Start a transcript at a header, or at the first message if the header was torn."""
        if entry.type == "title":
            self.agent = "omp"
        elif entry.type == "session" or (entry.kind == "header" and not self.found):
            version = entry.version or entry.v or 1
            if version > NEWEST_FORMAT:
                raise Unreadable(f"session format {version} is newer than this replay reads")
            if entry.id:
                self._add_transcript(entry)
        elif entry.type == "message" and entry.message and entry.message.timestamp:
            place = place_of(self.path)
            if place.below or not UUID.fullmatch(place.session_id):
                raise Unreadable("it has session entries, but no readable session header")
            self._add_transcript(Entry(id=place.session_id, timestamp=time_in_name(self.path)))

    def _add_transcript(self, header: Entry) -> None:
        self.found.append(Transcript(header, self.path, self.keep))
        self.found[-1].be(self.agent)
        self.seen.clear()

    def _read_other(self, transcript: Transcript, entry: Entry) -> None:
        match entry.type:
            case "custom_message":
                transcript.cued = transcript.cued or self.clock
            case "model_change" if entry.model_id:
                transcript.model = entry.provider, entry.model_id
            case "model_change" if entry.model:
                provider, _, model = entry.model.partition("/")
                transcript.model = (provider, model) if model else (None, provider)
            case "context_edit" if (
                transcript.last_reply and entry.target_id == self.last_failure_id
            ):
                transcript.last_reply.retried = transcript.last_reply.stop_reason == "error"
            case "session_info" if self.keep:
                transcript.session.text = self.keep(entry.name) if entry.name else None
            case "session_init":
                transcript.session.subagent, transcript.session.agent_name = True, entry.agent
            case "custom" if entry.custom_type in ("tool_execution_start", "session_exit"):
                self._read_marker(transcript, entry, _MARKER.one(entry.data) or Marker())
            case "compaction" | "branch_summary" | "usage" | "model_usage":
                transcript.add_usage_entry(entry, self.clock)

    def _read_marker(self, transcript: Transcript, entry: Entry, marker: Marker) -> None:
        if entry.custom_type == "tool_execution_start":
            started = milliseconds(marker.started_at) or self.clock
            transcript.start_tool(marker.tool_call_id, started)
        elif (step := transcript.last_step) and not step.exited:
            step.exited = True
            transcript.cued = None
            if marker.pending_tool_calls:
                step.run_ended = self.clock


def _writer(entry: Entry) -> str | None:
    """The agent that alone would have written this entry. Pi is assumed while none has."""
    if message := entry.message:
        if message.attribution or message.duration is not None or message.ttft is not None:
            return "omp"
        return "pi" if message.duration_ms is not None else None
    if entry.type == "model_change":
        return "pi" if entry.model_id else "omp" if entry.model else None
    return "omp" if entry.type in ("session_init", "model_usage") else None
