"""Gathers a batch's slices without the rows that copies merely repeat.

Memory then grows with what is distinct, however many forks or bundles hold it.
"""

from collections.abc import Collection, Iterable

import polars as pl

from replay.model.columns import compacted


def gathered(
    slices: Iterable[pl.DataFrame], *, key: str, ignoring: Collection[str], rank: pl.Expr
) -> pl.DataFrame:
    """All the slices' rows in order, but of twins perhaps only the one of the lowest `rank`.

    Twins are equal in all columns but those in `ignoring`. They are found by `key` and a hash.
    """
    pieces: list[pl.DataFrame] = []
    for piece in slices:
        pieces.append(piece)
        # Waiting until they have doubled keeps the time linear.
        if sum(map(len, pieces[1:])) >= max(len(pieces[0]), 1):
            pieces = [_without_twins(_joined(pieces), key, ignoring, rank)]
    return _joined(pieces)


def _joined(pieces: list[pl.DataFrame]) -> pl.DataFrame:
    return compacted(pl.concat(pieces, how="diagonal")) if len(pieces) > 1 else pieces[0]


def _without_twins(
    rows: pl.DataFrame, key: str, ignoring: Collection[str], rank: pl.Expr
) -> pl.DataFrame:
    said = pl.DataFrame([column for column in rows.drop(ignoring) if column.count()])
    ranked = rows.select(key, rank=rank, hash=said.hash_rows()).with_row_index("row")
    kept = ranked.sort("rank", "row").unique([key, "hash"], keep="first")
    return rows[kept["row"].sort()]
