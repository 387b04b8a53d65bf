"""CSV that a spreadsheet opens as data, never as formulas."""

import csv
import io
from collections.abc import Iterable, Sequence

from replay.render.text import printable
from replay.rollup.fields import Row


def as_csv(fields: Sequence[str], rows: Iterable[Row]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(fields)
    writer.writerows([_inert(row.get(field)) for field in fields] for row in rows)
    return buffer.getvalue()


def _inert(value: object) -> object:
    if not isinstance(value, str):
        return value
    # Where the list separator is a semicolon, a cell begins after each one.
    pieces = printable(value).split(";")
    return ";".join(f"'{p}" if p.lstrip(' "').startswith(tuple("=+-@")) else p for p in pieces)
