"""OTLP's protobuf encoding, a column at a time. A test holds it equal to the official classes.

Each field is a head, which depends only on the size of its payload, and then the payload. Heads
are made in Python, once for each size, and Arrow's kernels put them before the payloads.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial, reduce
from itertools import groupby
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

#: An Arrow array with a value for each row, or None where the row lacks the field.
Column = Any
Head = Callable[[int], bytes]
_EMPTY = pa.scalar(b"", pa.large_binary())
#: Longer values are content, which does not repeat itself.
_SHORT_BYTES = 64
_BYTES = pa.array([bytes([value]) for value in range(256)], pa.large_binary())
_SEVEN, _LOW_BITS, _MORE = (pa.scalar(value, pa.uint64()) for value in (7, 0x7F, 0x80))


def encode_spans(fields: pl.DataFrame, attributes: pl.DataFrame) -> pl.Series:
    """Encodes each span as one `ScopeSpans.spans` field, with its tag and length."""

    def id_field(number: int, name: str) -> Column:
        return _delimited(number, _unhexed(fields[name]))

    def link() -> Column:
        return _delimited(13, _join(id_field(1, "linked_trace_id"), id_field(2, "linked_span_id")))

    message = _by_value(fields["message"], partial(_delimited, 2))
    status = _message(15, message, b"\x18", _varint(_arrow(fields["status"])))
    span = _message(
        2,
        id_field(1, "trace_id"),
        id_field(2, "span_id"),
        id_field(4, "parent_span_id"),
        _by_value(fields["name"], partial(_delimited, 5)),
        *(b"\x30", _by_value(fields["kind"], _varint)),
        *(b"\x39", _fixed(_arrow(fields["start"]))),
        *(b"\x41", _fixed(_arrow(fields["end"]))),
        *(_by_value(column, partial(_attribute, column.name)) for column in attributes),
        link() if fields["linked_span_id"].count() else b"",
        status,
    )
    return pl.Series("wire", span)


def envelope(resource: Mapping[str, str], scope: str) -> tuple[bytes, bytes]:
    """Encodes a group's resource and scope, which go before its `ScopeSpans` and its spans."""
    pairs = (_frame(1, k.encode()) + _frame(2, _frame(1, v.encode())) for k, v in resource.items())
    attributes = b"".join(_frame(1, pair) for pair in pairs)
    return _frame(1, attributes), _frame(1, _frame(1, scope.encode()))


def encode_request(groups: list[tuple[tuple[bytes, bytes], pl.Series]]) -> bytes:
    """A request's body, from each group's `envelope` and encoded spans."""
    pieces = []
    for (resource, scope), spans in groups:
        joined = _concatenated(_arrow(spans))
        before = resource + _head(2, len(scope) + len(joined)) + scope
        pieces += [_head(1, len(before) + len(joined)), before, joined]
    return b"".join(pieces)


@lru_cache(maxsize=1 << 14)
def _head(number: int, size: int) -> bytes:
    """Encodes the tag and length of a length-delimited field."""
    head = [number << 3 | 2]
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size])


def _frame(number: int, payload: bytes) -> bytes:
    return _head(number, len(payload)) + payload


def _arrow(column: pl.Series) -> Column:
    return column.to_arrow(compat_level=pl.CompatLevel.oldest())


def _concatenated(values: Column) -> Any:
    """All the values as one buffer. Arrow keeps them so, which spares a Python object for each."""
    _, offsets, data = values.buffers()
    edges = memoryview(offsets).cast("q")
    return data[edges[values.offset] : edges[values.offset + len(values)]]


def _by_value(column: pl.Series, encode: Callable[[Column], Column]) -> Column | bytes:
    """Encodes a column, and returns plain bytes if all its rows are the same.

    Most columns are constant or repeat themselves, so each distinct value is encoded once.
    """
    values = _arrow(column)
    if column.dtype in (pl.Float64, pl.List) or values.nbytes > _SHORT_BYTES * len(values):
        return encode(values)
    coded = values.dictionary_encode()
    distinct = encode(coded.dictionary)
    if len(distinct) == 1 and not values.null_count:
        return bytes(distinct[0].as_py())
    return distinct.take(coded.indices) if len(distinct) else b""


def _attribute(key: str, values: Column) -> Column:
    value_head, payloads = _any_value(values)
    key_field = _frame(1, key.encode())

    def head(size: int) -> bytes:
        value = value_head(size)
        pair = key_field + _head(2, len(value) + size) + value
        return _head(9, len(pair) + size) + pair

    return _headed(head, payloads)


def _any_value(values: Column) -> tuple[Head, Column]:
    if pa.types.is_boolean(values.type):
        return lambda _: b"\x10", _varint(values)
    if pa.types.is_integer(values.type):
        return lambda _: b"\x18", _varint(values)
    if pa.types.is_floating(values.type):
        return lambda _: b"\x21", _fixed(values)
    if pa.types.is_large_list(values.type):
        items = _delimited(1, _headed(*_any_value(values.values)))
        lists = pc.binary_join(pa.LargeListArray.from_arrays(values.offsets, items), _EMPTY)
        return partial(_head, 5), pc.if_else(values.is_valid(), lists, None)
    return partial(_head, 1), values


def _varint(numbers: Column) -> Column:
    numbers = numbers.cast(pa.uint64(), safe=False)
    rest = pc.shift_right(numbers, _SEVEN)
    goes_on = rest.cast(pa.bool_())
    if not goes_on.true_count:
        return _BYTES.take(numbers)
    first = pc.if_else(goes_on, pc.bit_wise_or(pc.bit_wise_and(numbers, _LOW_BITS), _MORE), numbers)
    return _join(_BYTES.take(first), pc.if_else(goes_on, _varint(rest), _EMPTY))


def _fixed(numbers: Column) -> Column:
    return numbers.view(pa.binary(8)).cast(pa.large_binary())


def _delimited(number: int, payloads: Column) -> Column:
    return _headed(partial(_head, number), payloads)


def _unhexed(ids: pl.Series) -> Column:
    """Decodes hex ids of one length to bytes.

    It decodes them all at once, where Polars would take them one by one.
    """
    data = bytes.fromhex(ids.str.join("").item())
    count = ids.count()
    buffers = [None, pa.py_buffer(data)]
    present = pa.Array.from_buffers(pa.binary(len(data) // (count or 1)), count, buffers)
    present = present.cast(pa.large_binary())
    if count == len(ids):
        return present
    return present.take(
        _arrow(ids.is_not_null().cum_sum().cast(pl.Int64).set(ids.is_null(), None) - 1)
    )


def _headed(head: Head, payloads: Column) -> Column:
    payloads = payloads.view(pa.large_binary())
    return _join(_heads(head, pc.binary_length(payloads)), payloads)


def _heads(head: Head, sizes: Column) -> Column:
    coded = sizes.dictionary_encode()
    heads = pa.array(map(head, coded.dictionary.to_pylist()), pa.large_binary())
    return heads[0] if len(heads) == 1 else heads.take(coded.indices)


def _join(*parts: Column) -> Column:
    """Concatenates the parts row by row. A row is null if any of its parts is."""
    return pc.binary_join_element_wise(*parts, _EMPTY)


def _message(number: int, *fields: Column | bytes) -> Column:
    """Encodes a message field of those `fields` that are not null. Plain bytes go in every row."""
    parts: list[Column] = []
    for kind, run in groupby(fields, type):
        same = list(run)
        parts += [pa.scalar(b"".join(same), pa.large_binary())] if kind is bytes else same
    sizes = reduce(
        pc.add,
        (
            pc.binary_length(part).fill_null(0) if isinstance(part, pa.Array) else len(part.as_py())
            for part in parts
        ),
    )
    return pc.binary_join_element_wise(
        _heads(partial(_head, number), sizes), *parts, _EMPTY, null_handling="replace"
    )
