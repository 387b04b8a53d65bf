"""Encodes spans, and packs them into requests of bounded size."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from types import ModuleType

import polars as pl

from replay.agents import AGENTS
from replay.deliver.destination import JSON, PROTOBUF
from replay.deliver.ledger import COLUMNS as LEDGER_COLUMNS
from replay.deliver.pacing import MAX_DAYS
from replay.model import spans as table
from replay.otlp import otlp_json, protobuf
from replay.otlp.attributes import told
from replay.runtime.workers import Workers
from replay.selection import DAY_MS

REQUEST_BYTES = 1_000_000
_ENCODINGS: dict[str, ModuleType] = {PROTOBUF: protobuf, JSON: otlp_json}


class Packer:
    """A parcel is a frame of spans for one request: their `wire` bytes and their ledger columns."""

    def __init__(self, content_type: str, resource: Mapping[str, str]) -> None:
        self._content_type = content_type
        self._encoding = encoding = _ENCODINGS[content_type]
        self._envelopes = {
            name: encoding.envelope({"service.name": agent.service, **resource}, "replay")
            for name, agent in AGENTS.items()
        }

    def parcels(
        self, batches: Iterable[pl.DataFrame], workers: Workers, one_trace: bool
    ) -> Iterator[pl.DataFrame]:
        slices = (piece for spans in batches for piece in table.in_order(spans))
        for encoded in workers.compute(partial(_encoded, self._content_type), slices):
            for start, end in pairwise(_request_bounds(encoded, one_trace)):
                yield encoded[start:end]

    def body(self, parcel: pl.DataFrame) -> bytes:
        wire, agents = parcel["wire"], parcel["agent"]
        groups = [
            (envelope, spans)
            for agent, envelope in self._envelopes.items()
            if (spans := wire.filter(agents == agent).to_list())
        ]
        return bytes(self._encoding.encode_request(groups))


def _encoded(content_type: str, spans: pl.DataFrame) -> pl.DataFrame:
    rows, wires = [], []
    for numbers, fields, attributes in told(spans):
        rows.append(numbers)
        wires.append(_ENCODINGS[content_type].encode_spans(fields, attributes))
    kept = [name for name in (*LEDGER_COLUMNS, "family") if name in spans.columns]
    wire = pl.concat(wires).gather(pl.concat(rows).arg_sort())
    return spans.select(*kept, "agent", wire=wire)


def _request_bounds(encoded: pl.DataFrame, one_trace: bool) -> list[int]:
    """Where each request begins, and the last one ends."""
    sizes = encoded["wire"].bin.size().cast(pl.Int64).cum_sum()
    traces = encoded["trace_id"].rle_id()
    days = (encoded["start"] // DAY_MS).rle_id()
    bounds = [0]
    while (start := bounds[-1]) < encoded.height:
        end = sizes.search_sorted((sizes[start - 1] if start else 0) + REQUEST_BYTES, "right")
        if one_trace:
            next_trace = traces.search_sorted(traces[start] + 1)
            end = min(end, next_trace, days.search_sorted(days[start] + MAX_DAYS))
        bounds.append(max(end, start + 1))
    return bounds
