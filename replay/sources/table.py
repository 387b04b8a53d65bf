"""A frame that is built up from Python lists."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import polars as pl

from replay.model.columns import Columns, filled_out

#: Python's objects are converted and freed fastest while they are still in the processor's cache.
MAX_LOOSE_ROWS = 1000


class Table:
    def __init__(self, schema: Columns) -> None:
        self.height = 0
        self._schema = schema
        self._frames: list[pl.DataFrame] = []
        #: Each column up to its latest value. Half of the columns never have one.
        self._loose: dict[str, list[Any]] = defaultdict(list)
        self._loose_rows = 0

    def add(self, **columns: Sequence[Any]) -> None:
        """Appends rows, given as a list for each column. A column that is not given is null."""
        if not (count := len(next(iter(columns.values())))):
            return
        for name, values in columns.items():
            if values[0] is not None or values.count(None) < count:
                self._padded(name).extend(values)
        self.height += count
        self._loose_rows += count
        if self._loose_rows > MAX_LOOSE_ROWS:
            self._freeze()

    def add_row(self, **cells: object) -> None:
        self.add(**{name: [cell] for name, cell in cells.items()})

    def frame(self) -> pl.DataFrame:
        self._freeze()
        if not self._frames:
            return pl.DataFrame(schema=self._schema)
        rows = pl.concat(self._frames, how="diagonal", rechunk=True)
        return filled_out(rows, self._schema)

    def _padded(self, name: str) -> list[Any]:
        column = self._loose[name]
        if len(column) < self._loose_rows:
            column += [None] * (self._loose_rows - len(column))
        return column

    def _freeze(self) -> None:
        if names := [name for name in self._schema if name in self._loose]:
            columns = [pl.Series(name, self._padded(name), self._schema[name]) for name in names]
            self._frames.append(pl.DataFrame(columns))
        self._loose.clear()
        self._loose_rows = 0
