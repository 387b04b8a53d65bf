"""A frame that is built up from Python lists."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from replay.model.columns import Columns

#: Python's objects take many times the room of a frame's cells.
MAX_LOOSE_ROWS = 50_000


class Table:
    def __init__(self, schema: Columns) -> None:
        self.height = 0
        self._schema = schema
        self._frames: list[pl.DataFrame] = []
        self._loose: dict[str, list[Any]] = {name: [] for name in schema}
        self._loose_rows = 0

    def add(self, **columns: Sequence[Any]) -> None:
        """Appends rows, given as a list for each column. A column that is not given is null."""
        nulls = [None] * len(next(iter(columns.values())))
        for name, values in self._loose.items():
            values += columns.get(name, nulls)
        self.height += len(nulls)
        self._loose_rows += len(nulls)
        if self._loose_rows > MAX_LOOSE_ROWS:
            self._freeze()

    def add_row(self, **cells: object) -> None:
        self.add(**{name: [cell] for name, cell in cells.items()})

    def frame(self) -> pl.DataFrame:
        self._freeze()
        return pl.concat(self._frames, rechunk=True)

    def _freeze(self) -> None:
        columns = [_series(name, self._loose[name], dtype) for name, dtype in self._schema.items()]
        self._frames.append(pl.DataFrame(columns))
        self._loose, self._loose_rows = {name: [] for name in self._schema}, 0


def _series(name: str, values: list[Any], dtype: pl.DataType) -> pl.Series:
    """Builds a column, with a shortcut for one that is all null, as half of them are."""
    if len(values) > 1000 and not any(values) and values.count(None) == len(values):
        return pl.Series(name, dtype=dtype).clear(len(values))
    return pl.Series(name, values, dtype)
