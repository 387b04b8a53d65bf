"""Our two encoders against the official classes."""

import polars as pl
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from replay import api
from replay.model import ids
from replay.otlp import otlp_json, protobuf
from tests.support.backend import from_json
from tests.support.machine import scenario

TEXT = st.text() | st.integers(0, 20_000).map(lambda size: "é" * size)
WHOLE = st.integers(-(2**63), 2**63 - 1) | st.integers(0, 2**22)
ATTRIBUTES = {
    "text": (pl.String, TEXT),
    "whole": (pl.Int64, WHOLE),
    "fraction": (pl.Float64, st.floats(allow_nan=False, allow_infinity=False).filter(bool)),
    "flag": (pl.Boolean, st.booleans()),
    "texts": (pl.List(pl.String), st.lists(st.text(), max_size=3)),
    "wholes": (pl.List(pl.Int64), st.lists(WHOLE, max_size=3)),
}


def hex_id(size):
    return st.binary(min_size=size, max_size=size).map(bytes.hex)


FIELDS = {
    "trace_id": (pl.String, hex_id(16)),
    "span_id": (pl.String, hex_id(8)),
    "parent_span_id": (pl.String, st.none() | hex_id(8)),
    "linked_trace_id": (pl.String, hex_id(16)),
    "linked_span_id": (pl.String, st.none() | hex_id(8)),
    "name": (pl.String, TEXT),
    "kind": (pl.Int32, st.sampled_from([1, 3])),
    "start": (pl.Int64, st.integers(0, 2**63 - 1)),
    "end": (pl.Int64, st.integers(0, 2**63 - 1)),
    "status": (pl.Int32, st.integers(0, 2)),
    "message": (pl.String, st.none() | TEXT),
}
SPAN = st.fixed_dictionaries(
    {name: values for name, (_, values) in FIELDS.items()}
    | {name: st.none() | values for name, (_, values) in ATTRIBUTES.items()}
)


def any_value(value):
    if isinstance(value, list):
        return {"array_value": {"values": list(map(any_value, value))}}
    kinds = {str: "string", int: "int", float: "double", bool: "bool"}
    return {f"{kinds[type(value)]}_value": value}


def official_span(row):
    linked = {"trace_id": row["linked_trace_id"], "span_id": row["linked_span_id"]}
    return {
        **{
            name: bytes.fromhex(row[name] or "")
            for name in ("trace_id", "span_id", "parent_span_id")
        },
        "name": row["name"],
        "kind": row["kind"],
        "start_time_unix_nano": row["start"],
        "end_time_unix_nano": row["end"],
        "attributes": [
            {"key": k, "value": any_value(row[k])} for k in ATTRIBUTES if row[k] is not None
        ],
        "links": [{k: bytes.fromhex(v) for k, v in linked.items()}] if linked["span_id"] else [],
        "status": {"code": row["status"], "message": row["message"]},
    }


@given(st.lists(SPAN, min_size=2, max_size=6), TEXT)
def test_both_encodings_equal_the_official_one(rows, service):
    fields, attributes = (
        pl.DataFrame(
            [{k: row[k] for k in part} for row in rows], {k: v[0] for k, v in part.items()}
        )[1:]
        for part in (FIELDS, ATTRIBUTES)
    )
    resource = {"attributes": [{"key": "service.name", "value": any_value(service)}]}
    scope = {"scope": {"name": "replay"}, "spans": list(map(official_span, rows[1:]))}
    official = ExportTraceServiceRequest(
        resource_spans=[{"resource": resource, "scope_spans": [scope]}]
    )
    for encoding, decode in (
        (protobuf, ExportTraceServiceRequest.FromString),
        (otlp_json, from_json),
    ):
        envelope = encoding.envelope({"service.name": service}, "replay")
        spans = encoding.encode_spans(fields, attributes)
        assert decode(encoding.encode_request([(envelope, spans)])) == official


def test_the_ledgers_hashes_never_change(machine):
    chats = api.spans(scenario("pi/basic"), config=machine.config).filter(kind="chat")
    assert chats.select(a=ids.fingerprint(pl.col("start")), b=ids.digest).row(0) == (
        8234932039331072482,
        1158310070098685989,
    )
