"""Lists every attribute in a stream of spans, for whoever must approve what leaves."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import polars as pl

from replay.model.identity import OPAQUE_ID
from replay.otlp.attributes import told


class Field(NamedTuple):
    key: str
    spans: int
    example: object
    #: Every distinct text. None for numbers, and for ids that mean nothing.
    values: list[str] | None


def fields_of(batches: Iterable[pl.DataFrame], of_calls: Mapping[str, pl.Expr]) -> list[Field]:
    counts: Counter[str] = Counter()
    examples: dict[str, object] = {}
    texts: dict[str, set[str]] = defaultdict(set)
    for spans in batches:
        for _, own, attributes in told(spans, of_calls):
            shown = own.select(**{"(span name)": "name", "(status message)": "message"})
            for column in (*shown, *attributes):
                if len(present := column.drop_nulls()):
                    counts[column.name] += len(present)
                    examples.setdefault(column.name, present.head(1).to_list()[0])
                    texts[column.name].update(_texts(present))
    return [
        Field(key, counts[key], examples[key], sorted(texts[key]) or None) for key in sorted(counts)
    ]


def _texts(column: pl.Series) -> Iterable[str]:
    """The distinct texts of an attribute, leaving out opaque ids and costs.

    A session's id is listed if someone chose it, as it is then a name.
    """
    if column.dtype == pl.List(pl.String):
        column = column.explode().drop_nulls()
    if column.dtype != pl.String or column.name.endswith(("call.id", "response.id", ".cost")):
        return ()
    distinct = column.unique()
    is_session = column.name.endswith(("session.id", "conversation.id"))
    return distinct.filter(~distinct.str.contains(OPAQUE_ID)) if is_session else distinct
