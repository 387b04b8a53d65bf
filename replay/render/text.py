"""Numbers and names for people to read, and aligned columns."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from replay.rollup.fields import Row

GAP = "  "
NARROWEST_NAME = 13
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")


def printable(text: str) -> str:
    """Makes control characters visible escapes, so that a name cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def one_line(text: str) -> str:
    """Free text on one line, without the colours that a command printed."""
    return printable(" ".join(_COLOUR.sub("", text).split()))


def name(value: str | None) -> str:
    return printable(value) if value else "-"


def whole(value: int) -> str:
    return f"{value:,}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def short(value: float) -> str:
    for limit, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= max(limit * 0.99995, 10_000):
            return f"{value / limit:.1f}{unit}"
    return f"{value:,.0f}"


def money(value: float) -> str:
    return _dollars(value, 4 if 0 < value < 1 else 2)


def money_for(values: Sequence[float], fine_below: float = 1) -> Callable[[float], str]:
    """A formatter of dollars, with one precision for all these values."""
    digits = 4 if 0 < max(values, default=0) < fine_below else 2
    return lambda value: _dollars(value, digits)


def _dollars(value: float, digits: int) -> str:
    least = 10**-digits
    if 0 < value < least / 2:
        return f"<${least:.{digits}f}"
    return f"${value + 1e-10:,.{digits}f}"  # half a cent goes up, however the sum was made


def short_for(values: Sequence[int]) -> Callable[[int], str]:
    """A formatter of counts, with one unit (none, k or M) for all these values."""
    most = max(values, default=0)
    size, unit = (1e6, "M") if most >= 1e7 else (1e3, "k")
    return whole if most < 1e5 else lambda value: in_units(value, size, unit)


def in_units(value: int, size: float, unit: str) -> str:
    if value < size / 20:
        return f"<0.1{unit}" if value else "0"
    return f"{value / size:,.1f}{unit}"


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return "-"
    for limit, size, unit in (
        (864e5, 864e5, "d"),
        (36e5, 36e5, "h"),
        (6e4, 6e4, "m"),
        (1e3, 1e3, "s"),
    ):
        if milliseconds >= limit:
            return f"{milliseconds / size:.1f}{unit}"
    return f"{milliseconds:.0f}ms"


class Column(NamedTuple):
    title: str
    field: str
    show: Callable[[Any], str] = name
    #: Where room is short, the columns with the highest go first. 0 never goes.
    spare: int = 0
    #: For a cell that takes more than its own field to tell.
    show_row: Callable[[Row], str] | None = None
    #: It is for copying, and is never cut.
    is_whole: bool = False

    @property
    def is_name(self) -> bool:
        return self.show is name

    def cell(self, row: Row) -> str:
        if self.field not in row:
            return ""
        return self.show_row(row) if self.show_row else self.show(row[self.field])


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def cut(text: str, width: int) -> str:
    """The text, cut at its end if it is wider than `width`."""
    if width_of(text) <= width:
        return text
    kept = text[: max(width - 1, 0)]
    while kept and width_of(kept) >= width:
        kept = kept[:-1]
    return f"{kept.rstrip()}…"


def wrapped(text: str, width: int) -> list[str]:
    import textwrap

    from rich.cells import chop_cells

    rows = textwrap.wrap(text, width)
    return rows if text.isascii() else [piece for row in rows for piece in chop_cells(row, width)]


def fitted(text: str, width: int, left: bool = True) -> str:
    """The text at `width`: padded, or cut in the middle, as ids and paths differ at either end."""
    kept, cut = min(width, len(text)), text
    while width_of(cut) > width:
        kept -= 1
        cut = f"{text[: kept // 2]}…{text[len(text) - (kept + 1) // 2 :]}"
    padding = " " * (width - width_of(cut))
    return cut + padding if left else padding + cut


def table(columns: Sequence[Column], rows: list[Row], total: Row | None, width: int | None) -> str:
    """Lays out a table. With no `width`, as for a pipe, nothing is cut or left out."""
    body = [*rows, total] if total else rows
    cells = {c: [c.title, *(c.cell(row) for row in body)] for c in columns}
    widths = {column: max(map(width_of, texts)) for column, texts in cells.items()}

    def excess() -> int:
        return sum(widths.values()) + len(GAP) * (len(widths) - 1) - (width or 10**9)

    def narrow_names(to: int) -> None:
        while excess() > 0 and (
            wide := [c for c in widths if c.is_name and not c.is_whole and widths[c] > to]
        ):
            widths[max(wide, key=widths.__getitem__)] -= 1

    narrow_names(36 if sum(column.is_name for column in columns) == 1 else 19)
    for column in sorted(columns, key=lambda column: -column.spare):
        if excess() > 0 and column.spare:
            del widths[column]
    widths = {column: max(map(width_of, cells[column])) for column in widths}
    narrow_names(NARROWEST_NAME)
    lines = [
        GAP.join(fitted(cells[c][index], size, c.is_name) for c, size in widths.items()).rstrip()
        for index in range(len(body) + 1)
    ]
    rule = GAP.join("─" * size for size in widths.values())
    ending = [rule, lines.pop()] if total else []
    return "\n".join([lines[0], rule, *lines[1:], *ending])


def pairs(items: Sequence[tuple[str, str]]) -> str:
    widest = max(len(label) for label, _ in items)
    return "\n".join(f"{label:<{widest}}  {value}" for label, value in items)
