"""Parts are immutable, and describe themselves, so that a lost catalog can be made again."""

from collections.abc import Sequence
from itertools import repeat

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from replay import events
from replay.errors import ReplayError
from replay.store.records import FORMAT, Copy, Part

_ARROW_TYPES: dict[object, pa.DataType] = {
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    str: pa.string(),
    list[str]: pa.list_(pa.string()),
}
_ROW_TYPES = [
    pa.struct([(name, _ARROW_TYPES[events.COLUMNS[name]]) for name in kind.__struct_fields__])
    for kind in events.KINDS
]
_FEW_VALUES = ["copy", "kind", "provider", "model", "api", "stop_reason", "tool", "suffix"]
_FORMAT_KEY, _COPIES_KEY = b"replay.store.format", b"replay.store.copies"


class EventRows:
    """Gathers the events of many copies into one table."""

    def __init__(self) -> None:
        self._rows: list[list[tuple[object, ...]]] = [[] for _ in events.KINDS]
        self._copies: list[list[int]] = [[] for _ in events.KINDS]

    def add(self, copy: int, groups: Sequence[Sequence[events.Event]]) -> None:
        for rows, copies, group in zip(self._rows, self._copies, groups, strict=True):
            rows.extend(map(msgspec.structs.astuple, group))
            copies.extend(repeat(copy, len(group)))

    def table(self) -> pa.Table:
        tables = [
            pa.Table.from_struct_array(pa.array(rows, row_type))
            .append_column("copy", pa.array(copies, pa.int64()))
            .append_column("kind", pa.repeat(kind.__name__, len(rows)))
            for kind, row_type, rows, copies in zip(
                events.KINDS, _ROW_TYPES, self._rows, self._copies, strict=True
            )
        ]
        return pa.concat_tables(tables, promote_options="default")


def pack(table: pa.Table, copies: list[Copy]) -> Part:
    """Columns with no value are left out, and most are: few fields are in every source."""
    table = table.select([n for n in table.column_names if table[n].null_count < len(table)])
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink, table.schema, use_dictionary=_FEW_VALUES, write_statistics=False, store_schema=False
    ) as writer:
        writer.write_table(table)
        described = msgspec.json.encode(copies)
        writer.add_key_value_metadata({_FORMAT_KEY: str(FORMAT), _COPIES_KEY: described})
    return Part(sink.getvalue().to_pybytes(), copies)


def copies_in(data: bytes) -> list[Copy]:
    metadata = pq.read_metadata(pa.BufferReader(data)).metadata
    if int(metadata[_FORMAT_KEY]) > FORMAT:
        raise ReplayError("the store was written by a newer replay. Upgrade this one")
    return msgspec.json.decode(metadata[_COPIES_KEY], type=list[Copy])


def merge(parts: list[Part]) -> Part:
    """One part with just the listed copies of several."""
    import pyarrow.compute as pc

    tables = []
    for part in parts:
        table = pq.ParquetFile(pa.BufferReader(part.data)).read()
        wanted = pa.array([copy.id for copy in part.copies], pa.int64())
        tables.append(table.filter(pc.is_in(table["copy"], wanted)))
    return pack(
        pa.concat_tables(tables, promote_options="default"),
        [copy for part in parts for copy in part.copies],
    )
