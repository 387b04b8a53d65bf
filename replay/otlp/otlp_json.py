"""OTLP's JSON encoding, a column at a time. A test holds it equal to the protobuf one."""

import json
from collections.abc import Iterable, Mapping

import polars as pl

col = pl.col


def encode_spans(fields: pl.DataFrame, attributes: pl.DataFrame) -> pl.Series:
    pairs = attributes.select(
        _list(
            _between(f'{{"key":{json.dumps(key)},"value":', _any_value(col(key), dtype), "}")
            for key, dtype in attributes.schema.items()
        )
    )
    link = _object(traceId=_quoted(col("linked_trace_id")), spanId=_quoted(col("linked_span_id")))
    span = _object(
        traceId=_quoted(col("trace_id")),
        spanId=_quoted(col("span_id")),
        parentSpanId=_quoted(col("parent_span_id")),
        name=_escaped(col("name")),
        kind=col("kind"),
        startTimeUnixNano=_quoted(col("start")),
        endTimeUnixNano=_quoted(col("end")),
        attributes=pl.lit(pairs.to_series()),
        links=_only_with(_list([link]), col("linked_span_id")),
        status=_object(message=_escaped(col("message")), code=col("status")),
    )
    return fields.select(wire=span.cast(pl.Binary)).to_series()


def envelope(resource: Mapping[str, str], scope: str) -> tuple[bytes, bytes]:
    """Encodes the resource and the scope of a group of spans."""
    attributes = [{"key": key, "value": {"stringValue": text}} for key, text in resource.items()]
    return json.dumps({"attributes": attributes}).encode(), json.dumps({"name": scope}).encode()


def encode_request(groups: list[tuple[tuple[bytes, bytes], pl.Series]]) -> bytes:
    group = b'{"resource":%b,"scopeSpans":[{"scope":%b,"spans":[%b]}]}'
    encoded = (group % (resource, scope, b",".join(spans)) for (resource, scope), spans in groups)
    return b'{"resourceSpans":[%b]}' % b",".join(encoded)


def _any_value(value: pl.Expr, dtype: object) -> pl.Expr:
    if isinstance(dtype, pl.List):
        items = value.list.eval(_any_value(pl.element(), dtype.inner)).list.join(",")
        return _between('{"arrayValue":{"values":[', items, "]}}")
    if dtype == pl.String:
        return _between('{"stringValue":', _escaped(value), "}")
    if dtype == pl.Boolean:
        return _between('{"boolValue":', value, "}")
    if dtype == pl.Float64:
        return _between('{"doubleValue":', value, "}")
    return _between('{"intValue":"', value, '"}')


def _between(opening: str, value: pl.Expr, closing: str) -> pl.Expr:
    """Wraps the value in `opening` and `closing`. A null value stays null."""
    return pl.concat_str(pl.lit(opening), value, pl.lit(closing))


def _only_with(text: pl.Expr, value: pl.Expr) -> pl.Expr:
    return pl.when(value.is_not_null()).then(text)


def _quoted(value: pl.Expr) -> pl.Expr:
    return _between('"', value, '"')


def _escaped(text: pl.Expr) -> pl.Expr:
    """Encodes the text as a JSON string.

    Polars encodes only structs, so the text goes into one and the braces come off again.
    """
    encoded = pl.struct(text.alias("t")).struct.json_encode()
    return _only_with(encoded.str.strip_prefix('{"t":').str.strip_suffix("}"), text)


def _object(**members: pl.Expr) -> pl.Expr:
    """Builds a JSON object, leaving out null members."""
    pairs = (_between(f'"{name}":', value, "") for name, value in members.items())
    return _between("{", pl.concat_str(pairs, separator=",", ignore_nulls=True), "}")


def _list(items: Iterable[pl.Expr]) -> pl.Expr:
    return _between("[", pl.concat_str(items, separator=",", ignore_nulls=True), "]")
