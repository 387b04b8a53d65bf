"""Packs rows into a part, and unpacks them.

A part describes its own copies, so that a lost catalog can be made again.
"""

import io
from collections.abc import Iterable
from typing import Literal

import msgspec
import polars as pl

from replay.errors import ReplayError
from replay.store.records import FORMAT, Copy, Part

_FORMAT_KEY, _COPIES_KEY = "replay.store.format", "replay.store.copies"
Compression = Literal["lz4", "zstd"]


def pack(rows: pl.DataFrame, copies: list[Copy], compression: Compression = "lz4") -> Part:
    buffer = io.BytesIO()
    metadata = {_FORMAT_KEY: str(FORMAT), _COPIES_KEY: msgspec.json.encode(copies).decode()}
    rows.write_parquet(buffer, compression=compression, statistics=False, metadata=metadata)
    return Part(buffer.getvalue(), copies)


def copies_in(data: bytes) -> list[Copy]:
    metadata = pl.read_parquet_metadata(io.BytesIO(data))
    if int(metadata[_FORMAT_KEY]) > FORMAT:
        raise ReplayError("the store was written by a newer replay. Upgrade this one")
    # Not strict: a flag that has been through the catalog is a number.
    return msgspec.json.decode(metadata[_COPIES_KEY], type=list[Copy], strict=False)


def unpack(extracts: Iterable[tuple[bytes, list[int]]]) -> pl.DataFrame:
    """The rows of just these copies. An outdated twin of one may be in another part."""
    tables = (pl.read_parquet(data).filter(pl.col("copy").is_in(ids)) for data, ids in extracts)
    return pl.concat(tables, how="diagonal")


def rows_of(parts: Iterable[Part]) -> pl.DataFrame:
    return unpack((part.data, [copy.id for copy in part.copies]) for part in parts)
