"""Usage records that are no reply in the conversation, and compactions that have none."""

import polars as pl

from replay.model.columns import earlier_alike, looked_up
from replay.model.entries import Entries
from replay.normalize.recorded import summary_starts
from replay.normalize.usage import with_model, with_usage

col = pl.col


def side_calls_of(entries: Entries) -> pl.DataFrame:
    """A tool's usage has its message's stamp, as a recording cannot know the entry's time."""
    if entries.charges.is_empty():
        return entries.charges
    calls = with_model(with_usage(entries.charges.sort("line", maintain_order=True)), entries)
    return looked_up(calls, summary_starts(entries.signals), "line").with_columns(
        occurrence=earlier_alike(calls, "copy", "stamp", "purpose"), is_reply=True
    )


def unmetered_of(entries: Entries) -> pl.DataFrame:
    """An extension that writes its own summary may have made no call."""
    compactions = entries.notes.filter(col("type") == "compaction", ~col("by_extension"))
    return compactions.with_columns(occurrence=0)
