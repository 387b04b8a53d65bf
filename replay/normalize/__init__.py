"""Entries in, events out: pure Polars rules, the same for session files and recordings."""

import polars as pl

from replay.model import events
from replay.model.columns import filled_out, looked_up
from replay.model.entries import Entries
from replay.normalize.side_calls import side_calls_of, unmetered_of
from replay.normalize.steps import steps_of
from replay.normalize.timeline import on_timeline
from replay.normalize.tools import tools_of

#: A branch from among the imported entries lacks omp's mark, and has only their ids to show it.
_shows_an_import = (
    (pl.col("type") == "foreign_session_import")
    | pl.col("id").str.starts_with("claude-")
    | pl.col("id").str.starts_with("codex-")
)


def normalize(entries: Entries) -> pl.DataFrame:
    """Turns entries into the events table.

    A column with no value is left out, and half are: few fields are in every source.
    """
    entries = on_timeline(entries)
    steps = steps_of(entries)
    rows = {
        "Session": entries.headers.with_columns(occurrence=0, written=0),
        "Step": steps,
        "Tool": tools_of(entries, steps),
        "SideCall": side_calls_of(entries),
        "Unmetered": unmetered_of(entries),
    }
    if (imports := entries.lines.filter(_shows_an_import)).height:
        for kind in ("Step", "SideCall", "Unmetered"):
            rows[kind] = _with_imported_void(rows[kind], imports)
    return pl.concat(
        [_as_events(rows[kind], kind) for kind in events.KINDS], how="diagonal", rechunk=True
    )


def _with_imported_void(rows: pl.DataFrame, imports: pl.DataFrame) -> pl.DataFrame:
    """Marks as `void` the rows that omp imported from another agent's session.

    omp copies that session, and then marks that it has. The other agent did that work.
    """
    marks = imports.group_by("copy").agg(mark=pl.max("line"))
    rows = looked_up(filled_out(rows, events.EVENT), marks, "copy")
    return rows.with_columns(
        void=pl.when(pl.col("line") <= pl.col("mark")).then(True).otherwise("void")
    )


def _as_events(rows: pl.DataFrame, kind: str) -> pl.DataFrame:
    declared = events.KINDS[kind]
    filled = [column.name for column in rows if column.name in declared and column.count()]
    columns = (pl.col(name).cast(declared[name]) for name in filled)
    return rows.select("copy", pl.lit(kind).alias("kind"), *columns)
