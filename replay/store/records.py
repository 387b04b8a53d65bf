"""What the catalog notes of files, and of the sessions in them."""

from typing import NamedTuple

FORMAT = 1


class Copy(NamedTuple):
    """One session, as one file tells it."""

    id: int
    path: str
    #: `session`, `recording` or `bundle`.
    form: str
    has_content: bool
    trace_id: str
    #: The trace ids by which it knows, or is known to, other sessions.
    ties: str
    cwd: str | None
    first: int
    last: int
    rows: int
    #: `identity.call_tie` of each call with tokens, as 64-bit integers.
    calls: bytes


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


def storable(path: str) -> str:
    """A file's name need not be UTF-8, but SQLite and Parquet text must."""
    return path if path.isascii() else path.encode(errors="backslashreplace").decode()
