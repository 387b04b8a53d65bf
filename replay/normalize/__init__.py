"""Entries in, events out: pure Polars rules, the same for session files and recordings."""

import polars as pl

from replay.model import events
from replay.model.entries import Entries
from replay.normalize.side_calls import side_calls_of, unmetered_of
from replay.normalize.steps import steps_of
from replay.normalize.timeline import on_timeline
from replay.normalize.tools import tools_of


def normalize(entries: Entries) -> pl.DataFrame:
    """A column with no value is left out, and half are: few fields are in every source."""
    entries = on_timeline(entries)
    steps = steps_of(entries)
    rows = {
        "Session": entries.headers.with_columns(occurrence=0, written=0),
        "Step": steps,
        "Tool": tools_of(entries, steps),
        "SideCall": side_calls_of(entries),
        "Unmetered": unmetered_of(entries),
    }
    return pl.concat([_as_events(rows[kind], kind) for kind in events.KINDS], how="diagonal")


def _as_events(rows: pl.DataFrame, kind: str) -> pl.DataFrame:
    declared = events.KINDS[kind]
    filled = [column.name for column in rows if column.name in declared and column.count()]
    columns = (pl.col(name).cast(declared[name]) for name in filled)
    return rows.select("copy", pl.lit(kind).alias("kind"), *columns)
