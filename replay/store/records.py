"""What the catalog notes of files, and of the sessions in them."""

import hashlib
from typing import Any, NamedTuple

from replay.sources.discovery import sealed_name

FORMAT = 3


class Copy(NamedTuple):
    """One session, as one reading of one file tells it. Format 1 lacks the last two fields."""

    #: Differs whenever its events might.
    id: int
    path: str
    #: `session`, `recording` or `bundle`; or the `remains` that a file no longer holds.
    form: str
    has_content: bool
    trace_id: str
    #: The trace ids by which it knows, or is known to, other sessions.
    ties: str
    cwd: str | None
    first: int
    last: int
    rows: int
    #: `ids.call_tie` of each call with tokens and of the total after each run, as 64-bit integers.
    calls: bytes
    #: The `EVENT_RULES` that it was read by.
    rules: int = 1
    #: `ids.call_tie` of each usage entry that may repeat a session which it does not name.
    sought: bytes = b""

    @property
    def subject(self) -> tuple[str, str]:
        """The file and the session that this copy is a reading of.

        It is equal for all readings of one session from one file, sealed since or not.
        """
        return sealed_name(self.path), self.trace_id


class Part(NamedTuple):
    """A Parquet file of events, or of a bundle's spans."""

    data: bytes
    copies: list[Copy]


class FileResult(NamedTuple):
    """What came of reading one file. `form` is None for a file that holds no session."""

    path: str
    stamp: str
    form: str | None
    #: The signature of the gate that its content went through, if content was kept.
    gate: str | None
    torn: list[int]
    problem: str | None


class Chunk(NamedTuple):
    """What came of reading some files together."""

    results: list[FileResult]
    parts: list[Part]
    #: What the job's head start, if it has one, made of their events.
    early: Any = None


class Family(NamedTuple):
    """Copies that must be rebuilt together. Its id differs whenever its spans might."""

    id: int
    first: int
    last: int
    trace_id: str


def unnamed(path: str) -> str:
    """A hash of the path, which the catalog uses in place of a forgotten session's path.

    The path itself would tell the session's id and its project.
    """
    return hashlib.sha256(path.encode()).hexdigest()


def id_of(*facts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:8]) >> 1
