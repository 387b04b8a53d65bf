"""Encodes spans, and cuts them into requests of bounded size."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import ModuleType

import polars as pl

from replay.agents import AGENTS
from replay.model import spans as table
from replay.otlp import otlp_json, protobuf
from replay.otlp.attributes import Attributes, told
from replay.runtime.workers import Workers


class Encoder:
    """Encodes spans as OTLP protobuf or JSON. A request is a slice of what `encoded` yields."""

    def __init__(self, resource: Mapping[str, str], of_calls: Attributes, *, as_json: bool) -> None:
        self._as_json, self._encoding, self._of_calls = as_json, _encoding(as_json), of_calls
        self._envelopes = {
            name: self._encoding.envelope({"service.name": agent.service, **resource}, "replay")
            for name, agent in AGENTS.items()
        }

    def encoded(
        self, batches: Iterable[pl.DataFrame], workers: Workers, keep: Sequence[str] = ()
    ) -> Iterator[pl.DataFrame]:
        """Yields frames of each span's encoded bytes and its `keep` columns, oldest trace first."""
        slices = (
            piece for spans in batches for piece in table.in_order(spans, trace=table.sent_in)
        )
        encode = partial(_encoded, self._as_json, self._of_calls, keep)
        return workers.compute(encode, slices, threads=1)  # rebuilding and sending run beside it

    def body(self, request: pl.DataFrame) -> bytes:
        wire, agents = request["wire"], request["agent"]
        groups = [
            (envelope, spans)
            for agent, envelope in self._envelopes.items()
            if (spans := wire.filter(agents == agent)).len()
        ]
        return bytes(self._encoding.encode_request(groups))

    def empty_body(self) -> bytes:
        envelope, no_spans = next(iter(self._envelopes.values())), pl.Series(dtype=pl.Binary)
        return bytes(self._encoding.encode_request([(envelope, no_spans)]))


def size_of(request: pl.DataFrame) -> int:
    return int(request["bytes_after"][-1] - request["bytes_before"][0])


def first_request(encoded: pl.DataFrame, most_bytes: int) -> pl.DataFrame:
    """The leading spans that fit, and at least one."""
    end = encoded["bytes_after"].search_sorted(encoded["bytes_before"][0] + most_bytes, "right")
    return encoded[: max(end, 1)]


def _encoding(as_json: bool) -> ModuleType:
    return otlp_json if as_json else protobuf


def _encoded(
    as_json: bool, of_calls: Attributes, keep: Sequence[str], spans: pl.DataFrame
) -> pl.DataFrame:
    rows, wires = [], []
    for numbers, fields, attributes in told(spans, of_calls):
        rows.append(numbers)
        wires.append(_encoding(as_json).encode_spans(fields, attributes))
    wire = pl.concat(wires).gather(pl.concat(rows).arg_sort())
    after = (sizes := wire.bin.size().cast(pl.Int64)).cum_sum()
    return spans.select(*keep, "agent", wire=wire, bytes_before=after - sizes, bytes_after=after)
