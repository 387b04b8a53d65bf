"""Gives every line its time, and its place among the messages of its copy."""

import polars as pl

from replay.formats.session import MAX_TIME
from replay.model.columns import declared, earlier_alike
from replay.model.entries import PLACE, Entries

col = pl.col
is_header = col("type").eq_missing("session") & (col("copy") != col("copy").shift()).fill_null(True)
is_reply = col("role").eq_missing("assistant")
is_step = is_reply | col("role").eq_missing("user")


def latest(mark: pl.Expr, value: pl.Expr) -> pl.Expr:
    """The value on the last marked row, this one included."""
    return pl.when(mark).then(value).forward_fill()


def upcoming(mark: pl.Expr) -> pl.Expr:
    """The first marked line from this one on. A header ends the search."""
    return pl.when(mark | is_header).then("line").backward_fill()


def on_timeline(entries: Entries) -> Entries:
    """Adds the columns of `PLACE` to every table of lines, and drops what was repeated."""
    lines = _placed(_timed(_without_repeats(entries.lines.with_row_index("line"))))
    place = declared(lines, PLACE)

    def placed(table: pl.DataFrame) -> pl.DataFrame:
        return table.hstack(place[table["line"]]).filter(~col("repeated"))

    return Entries(entries.headers, lines, *map(placed, entries[2:]))


def _without_repeats(lines: pl.DataFrame) -> pl.DataFrame:
    """Flags repeated lines as `repeated`, and nulls their type, role and times.

    They keep their rows, so that line numbers hold.
    """
    named = lines.with_columns(nameless=pl.when(col("id").is_null()).then("line"))
    repeated = pl.lit(earlier_alike(named, "copy", "id", "nameless", "seconds") > 0)
    said = pl.when(~repeated).then(col("type", "role", "seconds", "stamp"))
    return lines.with_columns(said, repeated=repeated)


def _timed(lines: pl.DataFrame) -> pl.DataFrame:
    """Adds `written`, each line's time in milliseconds, and fills in missing stamps with it.

    An entry with no time takes its message's, or else the time of the line before.
    """
    time = (col("seconds") * 1000 + 0.001).floor().cast(pl.Int64)
    stated = pl.when(time.is_between(0, MAX_TIME, "none")).then(time)
    written = pl.coalesce(stated, "stamp", pl.when(is_header).then(0)).forward_fill()
    return lines.with_columns(written=written).with_columns(stamp=pl.coalesce("stamp", "written"))


def _placed(lines: pl.DataFrame) -> pl.DataFrame:
    """Adds `position`, the number of steps before a line in its copy, and `step` and `reply`.

    Those are the lines of the latest step and reply or, before any, of the header.
    """
    steps_before = is_step.cum_sum() - is_step
    return lines.with_columns(
        position=steps_before - latest(is_header, steps_before),
        step=latest(is_step | is_header, col("line")),
        reply=latest(is_reply | is_header, col("line")),
    )
