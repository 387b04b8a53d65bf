"""Parts are immutable, and describe themselves, so that a lost catalog can be made again."""

from collections.abc import Sequence
from itertools import repeat

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from replay.errors import ReplayError
from replay.model import events
from replay.store.records import FORMAT, Copy, Part

_ARROW_TYPES: dict[object, pa.DataType] = {
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    str: pa.string(),
    list[str]: pa.list_(pa.string()),
}
_FEW_VALUES = [
    *("copy", "kind", "provider", "model", "api", "stop_reason", "tool", "suffix"),
    # Those of a bundle's spans
    *("trace_id", "session_id", "agent", "user", "prompt_index", "turn_index", "tool_count"),
]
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
        tables = []
        for kind, rows, copies in zip(events.KINDS, self._rows, self._copies, strict=True):
            columns = {
                "copy": pa.array(copies, pa.int64()),
                "kind": pa.repeat(kind.__name__, len(rows)),
            }
            # A column with no value is left out, and half are: few fields are in every source.
            for name, values in zip(kind.__struct_fields__, zip(*rows, strict=True), strict=False):
                column = pa.array(values, _ARROW_TYPES[events.COLUMNS[name]])
                if column.null_count < len(rows):
                    columns[name] = column
            tables.append(pa.table(columns))
        return pa.concat_tables(tables, promote_options="default")


def pack(table: pa.Table, copies: list[Copy], compression: str = "snappy") -> Part:
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        table.schema,
        compression=compression,
        use_dictionary=_FEW_VALUES,
        write_statistics=False,
        store_schema=False,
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
