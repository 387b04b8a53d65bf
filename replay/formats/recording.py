"""The recorder's format: lines of a journal, and rows of the Parquet file it is sealed into."""

import json
from collections.abc import Callable, Iterator
from typing import IO, Any

import msgspec

from replay.errors import Unreadable, cause
from replay.formats.jsonl import Parser
from replay.formats.session import Block, Count, Entry, Message, Shape, Time

FORMAT = 2
FORMAT_KEY = b"replay.recording.format"


class Identity(Shape):
    """omp's `ctx.agent`."""

    kind: str | None = None
    id: str | None = None
    name: str | None = None
    depth: Count | None = None
    parent_id: str | None = None


class Payload(Shape):
    message: Message | None = None
    call: Block | None = None
    parent_tool_call_id: str | None = None
    entry: Entry | None = None
    signal_aborted: bool | None = None
    aborted: bool | None = None
    will_continue: bool | None = None
    reason: str | None = None
    branch: str | None = None
    #: The session's name.
    text: str | None = None
    provider: str | None = None
    model: str | None = None
    # The first event, `recording`, has these.
    format: Count | None = None
    agent: str | None = None
    content: bool | None = None
    header: Entry | None = None
    session_file: str | None = None
    mode: str | None = None
    version: str | None = None
    identity: Identity | None = None


class RawEvent(Shape):
    """A line of a journal, and a row of a recording."""

    type: str
    seq: Count
    time: Time
    data: msgspec.Raw


_LINES, PAYLOAD = Parser(RawEvent), Parser(Payload)


def journal_events(file: IO[bytes], torn: list[int]) -> Iterator[RawEvent]:
    for events in _LINES.blocks(file, torn):
        yield from events


def sealed_events(file: IO[bytes]) -> Iterator[RawEvent]:
    """Yields a sealed recording's events, or nothing for a Parquet file that is not ours."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        parquet = pq.ParquetFile(file, page_checksum_verification=True)
        if FORMAT_KEY in (parquet.metadata.metadata or {}):
            check_format(int(parquet.metadata.metadata[FORMAT_KEY]))
            for batch in parquet.iter_batches(columns=["type", "seq", "time", "data"]):
                columns = batch["type"], batch["seq"], batch["time"].cast("int64"), batch["data"]
                for kind, seq, time, data in zip(*(c.to_pylist() for c in columns), strict=True):
                    yield RawEvent(kind, seq, time, msgspec.Raw(data.encode()))
    except pa.ArrowException as error:
        raise Unreadable(cause(error)) from None


def write_sealed(file: IO[bytes], events: list[RawEvent], redacted: Callable[[Any], Any]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    first = PAYLOAD.one(events[0].data) or Payload()
    check_format(version := first.format or FORMAT)
    data = (redacted(json.loads(bytes(event.data))) for event in events)
    columns = {
        "agent": pa.array([first.agent] * len(events), pa.string()),
        "session_id": pa.array([first.header and first.header.id] * len(events), pa.string()),
        "seq": pa.array([event.seq for event in events], pa.int64()),
        "time": pa.array([event.time for event in events], pa.timestamp("ms", "UTC")),
        "type": [event.type for event in events],
        "data": [msgspec.json.encode(payload).decode() for payload in data],
    }
    table = pa.table(columns, metadata={FORMAT_KEY: str(version)})
    pq.write_table(table, file, compression="zstd", write_page_checksum=True)


def check_format(version: int) -> None:
    if version > FORMAT:
        raise Unreadable(f"recording format {version} is newer than this replay reads")
