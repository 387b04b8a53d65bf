"""OTLP's protobuf encoding, a column at a time. A test holds it equal to the official classes."""

from collections.abc import Mapping
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

#: An Arrow array of bytes, one value for each row, or bytes that every row shares.
Wire = Any
_EMPTY = pa.scalar(b"", pa.large_binary())
_BYTES = pa.array([bytes([value]) for value in range(256)], pa.large_binary())
_SEVEN, _LOW_BITS, _MORE = (pa.scalar(value, pa.uint64()) for value in (7, 0x7F, 0x80))


def encode_spans(fields: pl.DataFrame, attributes: pl.DataFrame) -> pl.Series:
    """Each span as it stands in `ScopeSpans.spans`."""

    def id_field(number: int, name: str) -> Wire:
        return _delimited(number, _arrow(fields[name].str.decode("hex")))

    link = _join(id_field(1, "linked_trace_id"), id_field(2, "linked_span_id"))
    has_link = _arrow(fields["linked_span_id"].is_not_null())
    status = _present(
        _delimited(2, _arrow(fields["message"])), _join(b"\x18", _varint(_arrow(fields["status"])))
    )
    span = _present(
        id_field(1, "trace_id"),
        id_field(2, "span_id"),
        id_field(4, "parent_span_id"),
        _delimited(5, _arrow(fields["name"])),
        *(b"\x30", _varint(_arrow(fields["kind"]))),
        *(b"\x39", _fixed(_arrow(fields["start"]))),
        *(b"\x41", _fixed(_arrow(fields["end"]))),
        *(_attribute(9, column.name, _arrow(column)) for column in attributes),
        _delimited(13, pc.if_else(has_link, link, None)),
        _delimited(15, status),
    )
    return pl.Series("wire", _delimited(2, span))


def envelope(resource: Mapping[str, str], scope: str) -> tuple[bytes, bytes]:
    """What stands before a group's `ScopeSpans`, and before its spans."""
    attributes = [_attribute(1, key, _arrow(pl.Series([text]))) for key, text in resource.items()]
    resource_field = _frame(1, b"".join(column[0].as_py() for column in attributes))
    return resource_field, _frame(1, _frame(1, scope.encode()))


def encode_request(groups: list[tuple[tuple[bytes, bytes], list[bytes]]]) -> bytes:
    return b"".join(
        _frame(1, resource + _frame(2, b"".join([scope, *spans])))
        for (resource, scope), spans in groups
    )


def _frame(number: int, body: bytes) -> bytes:
    """`_delimited`, for one value."""
    head, size = [number << 3 | 2], len(body)
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + body


def _arrow(column: pl.Series) -> Any:
    return column.to_arrow(compat_level=pl.CompatLevel.oldest())


def _attribute(number: int, key: str, values: Any) -> Wire:
    """Most columns repeat themselves, so each distinct value is encoded once."""
    if pa.types.is_large_list(values.type):
        return _delimited(number, _join(_frame(1, key.encode()), _delimited(2, _any_value(values))))
    coded = values.dictionary_encode()
    pair = _join(_frame(1, key.encode()), _delimited(2, _any_value(coded.dictionary)))
    return _delimited(number, pair).take(coded.indices)


def _any_value(values: Any) -> Wire:
    if pa.types.is_boolean(values.type):
        return _join(b"\x10", _varint(values))
    if pa.types.is_integer(values.type):
        return _join(b"\x18", _varint(values))
    if pa.types.is_floating(values.type):
        return _join(b"\x21", _fixed(values))
    if pa.types.is_large_list(values.type):
        items = _delimited(1, _any_value(values.values))
        lists = pc.binary_join(pa.LargeListArray.from_arrays(values.offsets, items), _EMPTY)
        return _delimited(5, pc.if_else(values.is_valid(), lists, None))
    return _delimited(1, values)


def _varint(numbers: Any) -> Wire:
    numbers = numbers.cast(pa.uint64(), safe=False)
    rest = pc.shift_right(numbers, _SEVEN)
    goes_on = rest.cast(pa.bool_())
    if not goes_on.true_count:
        return _BYTES.take(numbers)
    first = pc.if_else(goes_on, pc.bit_wise_or(pc.bit_wise_and(numbers, _LOW_BITS), _MORE), numbers)
    return _join(_BYTES.take(first), pc.if_else(goes_on, _varint(rest), _EMPTY))


def _fixed(numbers: Any) -> Wire:
    return numbers.view(pa.binary(8)).cast(pa.large_binary())


def _delimited(number: int, bodies: Any) -> Wire:
    bodies = bodies.cast(pa.large_binary())
    return _join(bytes([number << 3 | 2]), _varint(pc.binary_length(bodies)), bodies)


def _join(*parts: Wire, missing: str = "emit_null") -> Wire:
    """Null where any part is."""
    columns = [pa.scalar(p, pa.large_binary()) if isinstance(p, bytes) else p for p in parts]
    return pc.binary_join_element_wise(*columns, _EMPTY, null_handling=missing)


def _present(*parts: Wire) -> Wire:
    """Joins the parts that are not null."""
    return _join(*parts, missing="replace")
