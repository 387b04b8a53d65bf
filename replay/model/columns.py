"""Column types, and lookups that leave a wide table's own columns where they are."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TypeVar

import polars as pl

TEXT, WHOLE, REAL, FLAG, ROW = pl.String(), pl.Int64(), pl.Float64(), pl.Boolean(), pl.UInt32()
Columns = dict[str, pl.DataType]
Frame = TypeVar("Frame", pl.DataFrame, pl.LazyFrame)


def typed(dtype: pl.DataType, names: str) -> Columns:
    return dict.fromkeys(names.split(), dtype)


def filled_out(rows: pl.DataFrame, columns: Mapping[str, pl.DataType]) -> pl.DataFrame:
    """Adds the `columns` that `rows` lacks, filled with nulls."""
    present = set(rows.columns)
    missing = [_nulls(name, dtype) for name, dtype in columns.items() if name not in present]
    return rows.with_columns(missing) if missing else rows


@cache
def _nulls(name: str, dtype: pl.DataType) -> pl.Expr:
    return pl.lit(None, dtype).alias(name)


def declared(rows: Frame, columns: Mapping[str, pl.DataType]) -> Frame:
    """The rows in just these columns and types, with nulls for any that they lack."""
    present = rows.collect_schema()

    def column(name: str, dtype: pl.DataType) -> pl.Expr:
        if name not in present:
            return _nulls(name, dtype)
        return pl.col(name) if present[name] == dtype else pl.col(name).cast(dtype)

    return rows.select(column(name, dtype) for name, dtype in columns.items())


def compacted(rows: pl.DataFrame) -> pl.DataFrame:
    """The same rows in one piece, where a column with no value takes no memory.

    Nearly any step would join the pieces anyway, and write out every null as it does.
    """
    schema, pending, filled = rows.schema, rows.get_columns(), []
    del rows  # so that each old column is freed as soon as its new one is made
    while len(pending) > 1:
        if (column := pending.pop()).count():
            filled.append(column.rechunk())
    first = pending.pop().rechunk()  # it gives the height, even if all are empty
    return filled_out(pl.DataFrame([first, *filled]), schema).select(schema.names())


def looked_up(rows: pl.DataFrame, other: pl.DataFrame, on: str | Sequence[str]) -> pl.DataFrame:
    """Left-joins `other`, which must have each key at most once.

    The columns of `rows` stay in place, where a plain join would copy them all.
    """
    if other.is_empty():
        return filled_out(rows, other.drop(on).schema)
    return rows.hstack(rows.select(on).join(other, on, "left", maintain_order="left").drop(on))


def of_row(table: pl.DataFrame, column: str, row: str | pl.Expr) -> pl.Expr:
    """Looks up `column` of `table` at the row numbers that `row` holds."""
    return pl.lit(table[column]).gather(pl.col(row) if isinstance(row, str) else row).alias(column)


def is_row_among(numbers: pl.Series) -> pl.Expr:
    return pl.int_range(pl.len(), dtype=ROW).is_in(numbers.implode())


def earlier_alike(rows: pl.DataFrame, *keys: str) -> pl.Series:
    """For each row, how many rows before it have the same keys.

    Mostly there are none, which a hash shows quickly.
    """
    if rows.select(pl.struct(keys).hash().n_unique()).item() == rows.height:
        return pl.zeros(rows.height, WHOLE, eager=True)
    return rows.select(pl.int_range(pl.len()).over(keys)).to_series()


def tops(above: pl.Series) -> pl.Series:
    """For each row, the row number of its root, given each row's parent in `above`.

    A row with a null parent is a root, and so is each row of a cycle.
    """
    own = pl.int_range(len(above), dtype=ROW, eager=True)
    found = above.fill_null(own)
    for _ in range(len(above).bit_length()):
        if (higher := found[found]).equals(found):
            break
        found = higher
    in_circles = found.filter(above[found].is_not_null()).unique()
    return tops(above.clone().scatter(in_circles, None)) if len(in_circles) else found
