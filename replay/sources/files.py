"""Tells what a file is, and hands it to its reader."""

import codecs
import io
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import IO, Any

from replay.errors import Unreadable, cause
from replay.formats import recording
from replay.sources.content import ContentPolicy, Keep
from replay.sources.discovery import (
    JOURNAL_SUFFIX,
    SESSION_HEADER,
    is_url,
    sealed_name,
    size_of,
    storable,
)
from replay.sources.inflating import Inflating
from replay.sources.puller import Puller
from replay.sources.recording import read_recording
from replay.sources.session_file import read_session_file


def open_source(path: str) -> AbstractContextManager[IO[bytes]]:
    if is_url(path):
        from replay.runtime import remote

        return remote.open_object(path)
    return open(path, "rb")


class SourceFile:
    """One file to be read. Its sessions go into the puller, as far as they can be read."""

    def __init__(self, path: str, stamp: str, policy: ContentPolicy, puller: Puller) -> None:
        self._path, self._policy, self._puller = path, policy, puller
        self.name, self.stamp = storable(path), stamp
        #: `session`, `recording` or `bundle`.
        self.form = "session"
        self.torn: list[int] = []
        self.problem: str | None = None

    def keep(self, trace_id: str) -> Keep:
        return self._policy.keep(self.form, trace_id)

    def read(self, read_bundle: Callable[["SourceFile", IO[bytes]], None]) -> None:
        try:
            with open_source(self._path) as file:
                if is_bundle(file, self._path.lower()):
                    self.form = "bundle"
                    read_bundle(self, file)
                else:
                    self._read_entries(file)
        except FileNotFoundError:
            self._read_if_just_sealed()
        except (Unreadable, OSError) as error:
            self.problem = cause(error)

    def _read_entries(self, file: IO[bytes]) -> None:
        """Reads a recording, a journal or a session file with the reader for its kind.

        Files are told by their first bytes, and by their names only where those are lost.
        """
        head, name = _head(file), self._path.lower()
        if head.startswith(b"PAR1") or name.endswith(".parquet"):
            self.form = "recording"
            read_recording(recording.sealed_events(file), self.keep, self._puller)
        elif name.endswith(JOURNAL_SUFFIX):
            self.form = "recording"
            read_recording(recording.journal_events(file, self.torn), self.keep, self._puller)
        elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and ".jsonl" in name:
            raise Unreadable("it is UTF-16 text. Save it as UTF-8")
        elif ".jsonl" in name or SESSION_HEADER.search(head):
            self._read_session(file, is_gzip=head.startswith(b"\x1f\x8b"))

    def _read_session(self, file: Any, is_gzip: bool) -> None:
        raw = Inflating(file, size_of(self.stamp)) if is_gzip else file
        lines = raw if isinstance(raw, io.BufferedReader) else io.BufferedReader(raw)
        read_session_file(lines, self.name, self.keep, self._puller, self.torn)
        if is_gzip:
            raw.check()

    def _read_if_just_sealed(self) -> None:
        """Reads the sealed recording in place of a journal that has gone since it was listed.

        Any other file that has gone is no fault, and is skipped.
        """
        if self._path.endswith(JOURNAL_SUFFIX):
            with suppress(FileNotFoundError), open(sealed_name(self._path), "rb") as file:
                self._read_entries(file)


def is_bundle(file: IO[bytes], name: str) -> bool:
    head = _head(file)
    return head.startswith(b"PK\x03\x04") or name.endswith(".zip") or b"spans/00000" in head[:64]


def _head(file: IO[bytes]) -> bytes:
    head = file.read(4096)
    file.seek(0)
    return head
