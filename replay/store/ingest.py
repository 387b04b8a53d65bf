"""A worker's task: some files in, Parquet parts out."""

import codecs
import hashlib
import io
import os
from array import array
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from typing import IO, Any

import pyarrow as pa

from replay.errors import Unreadable, cause
from replay.formats import recording as raw_events
from replay.model.identity import call_tie, trace_id
from replay.sources.discovery import JOURNAL_SUFFIX, SESSION_HEADER, is_url, size_of
from replay.sources.inflating import Inflating
from replay.sources.recording import read_recording
from replay.sources.session_file import read_session_file
from replay.sources.transcript import Keep, Transcript
from replay.store.content import ContentPolicy
from replay.store.parts import EventRows, pack
from replay.store.records import Copy, FileResult, Part, storable


def ingest(
    policy: ContentPolicy, files: list[tuple[str, str]]
) -> tuple[list[FileResult], list[Part]]:
    """`files` are paths with their stamps."""
    results, parts, copies, rows = [], [], [], EventRows()
    for path, stamp in files:
        reader = _FileReader(path, stamp, policy)
        results.append(reader.read())
        parts += reader.bundle_parts
        for transcript in reader.transcripts:
            copies.append(copy := reader.describe(transcript))
            rows.add(copy.id, transcript.events())
    return results, [*parts, pack(rows.table(), copies)] if copies else parts


def open_source(path: str) -> AbstractContextManager[IO[bytes]]:
    if is_url(path):
        from replay.runtime import remote

        return remote.open_object(path)
    return open(path, "rb")


class _FileReader:
    def __init__(self, path: str, stamp: str, policy: ContentPolicy) -> None:
        self.path, self.stamp, self.policy = path, stamp, policy
        self.name = storable(path)
        self.form = "session"
        self.transcripts: list[Transcript] = []
        self.bundle_parts: list[Part] = []
        self.torn: list[int] = []
        self._copies = 0

    @property
    def keep(self) -> Keep:
        return self.policy.gate if self.policy.allows(self.form) else None

    def read(self) -> FileResult:
        problem = None
        try:
            with open_source(self.path) as file:
                self._read_any(file)
        except FileNotFoundError:
            self._read_if_just_sealed()
        except (Unreadable, OSError, pa.ArrowException) as error:
            problem = cause(error)
        found = bool(self.transcripts or self.bundle_parts)
        return FileResult(
            self.name,
            self.stamp,
            self.form if found else None,
            self.policy.signature if found and self.keep else None,
            self.torn if found else [],
            problem,
        )

    def _read_any(self, file: IO[bytes]) -> None:
        """Files are told by their first bytes, and by their names only where those are lost."""
        head, name = file.read(4096), self.path.lower()
        file.seek(0)
        if head.startswith(b"PK\x03\x04") or name.endswith(".zip") or b"spans/00000" in head[:64]:
            self.form = "bundle"
            self.bundle_parts = list(self._read_bundle(file))
        elif head.startswith(b"PAR1") or name.endswith(".parquet"):
            self.form = "recording"
            read_recording(raw_events.sealed_events(file), self.keep, self.transcripts)
        elif name.endswith(JOURNAL_SUFFIX):
            self.form = "recording"
            events = raw_events.journal_events(file, self.torn)
            read_recording(events, self.keep, self.transcripts)
        elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and ".jsonl" in name:
            raise Unreadable("it is UTF-16 text. Save it as UTF-8")
        elif ".jsonl" in name or SESSION_HEADER.search(head):
            self._read_session(file, is_gzip=head.startswith(b"\x1f\x8b"))

    def _read_session(self, file: Any, is_gzip: bool) -> None:
        raw = Inflating(file, size_of(self.stamp)) if is_gzip else file
        lines = raw if isinstance(raw, io.BufferedReader) else io.BufferedReader(raw)
        read_session_file(lines, self.name, self.keep, self.transcripts, self.torn)
        if is_gzip:
            raw.check()

    def _read_if_just_sealed(self) -> None:
        """A file that has gone since it was listed is no fault, but a journal lives on."""
        if self.path.endswith(JOURNAL_SUFFIX):
            sealed = os.path.splitext(self.path)[0] + ".parquet"
            with suppress(FileNotFoundError), open(sealed, "rb") as file:
                self._read_any(file)

    def _next_id(self) -> int:
        self._copies += 1
        seed = repr((self.name, self.stamp, self.keep and self.policy.signature, self._copies))
        return int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8]) >> 1

    def describe(self, transcript: Transcript) -> Copy:
        session, tools = transcript.session, transcript.tools
        times = [event.written for event in (*transcript.steps, *transcript.side_calls)]
        places = session.key, session.place, session.parent_place, session.parent_session_id
        return Copy(
            id=self._next_id(),
            path=self.name,
            form=self.form,
            has_content=bool(self.keep),
            trace_id=session.trace_id,
            ties=" ".join({trace_id(place) for place in places if place}),
            cwd=session.cwd,
            first=session.stamp or min(times, default=0),
            last=max([*times, *(tool.answer_written or 0 for tool in tools[-1:])], default=0),
            rows=len(times) + len(tools),
            calls=transcript.call_ties.tobytes(),
        )

    def _read_bundle(self, file: IO[bytes]) -> Iterator[Part]:
        import polars as pl

        from replay.formats.bundle import Bundle
        from replay.model import spans as table

        billed = table.total_tokens > 0
        for spans in Bundle(file).parts():
            sessions = spans.group_by("trace_id", maintain_order=True).agg(
                parent=pl.col("linked_trace_id").max(),
                first=pl.min("start"),
                last=pl.max("end"),
                rows=pl.len(),
                stamps=table.call_stamp.filter(billed),
                tokens=table.total_tokens.filter(billed),
            )
            copies = [
                Copy(
                    id=self._next_id(),
                    path=self.name,
                    form=self.form,
                    has_content=bool(self.keep),
                    trace_id=trace,
                    ties=f"{trace} {parent or ''}",
                    cwd=None,
                    first=first,
                    last=last,
                    rows=rows,
                    calls=array("q", map(call_tie, stamps, tokens)).tobytes(),
                )
                for trace, parent, first, last, rows, stamps, tokens in sessions.iter_rows()
            ]
            ids = {copy.trace_id: copy.id for copy in copies}
            spans = spans.with_columns(copy=pl.col("trace_id").replace_strict(ids))
            spans = table.gated(spans, self.keep)
            # Packed tighter, as all parts stay in memory until the bundle has proved sound.
            yield pack(spans.to_arrow(compat_level=pl.CompatLevel.oldest()), copies, "zstd")
