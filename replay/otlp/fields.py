"""Lists every attribute in a stream of spans, for whoever must approve what leaves."""

from collections.abc import Iterable
from typing import NamedTuple

import polars as pl

from replay.otlp.attributes import told


class Field(NamedTuple):
    key: str
    spans: int
    example: object


def fields_of(batches: Iterable[pl.DataFrame]) -> list[Field]:
    found: dict[str, Field] = {}
    for spans in batches:
        for _, own, attributes in told(spans):
            shown = own.select(**{"(span name)": "name", "(status message)": "message"})
            for column in (*shown, *attributes):
                if values := len(present := column.drop_nulls()):
                    first = Field(column.name, 0, present.head(1).to_list()[0])
                    field = found.get(column.name, first)
                    found[column.name] = field._replace(spans=field.spans + values)
    return sorted(found.values())
