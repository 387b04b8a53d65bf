"""Joins that leave a wide table's own columns where they are. A plain join copies them all."""

from collections.abc import Sequence

import polars as pl


def looked_up(rows: pl.DataFrame, other: pl.DataFrame, on: str | Sequence[str]) -> pl.DataFrame:
    """A left join with a table that has each key at most once."""
    return rows.hstack(rows.select(on).join(other, on, "left", maintain_order="left").drop(on))


def of_row(table: pl.DataFrame, column: str, row: str | pl.Expr) -> pl.Expr:
    """A column of `table`, by a column that holds its row numbers."""
    return pl.lit(table[column]).gather(pl.col(row) if isinstance(row, str) else row).alias(column)
