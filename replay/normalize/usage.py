"""What a call used and cost, and on which model."""

import polars as pl

from replay.model.entries import Entries
from replay.model.tokens import COSTS
from replay.normalize.timeline import is_reply

col = pl.col


def with_usage(calls: pl.DataFrame) -> pl.DataFrame:
    """A missing count is 0, and a missing total cost is the sum of its parts."""
    return calls.with_columns(
        uncached_input_tokens=col("input").fill_null(0),
        cache_read_tokens=col("cache_read").fill_null(0),
        cache_write_tokens=col("cache_write").fill_null(0),
        output_tokens=col("output").fill_null(0),
        reasoning_tokens="reasoning",
        cost=pl.coalesce("cost", pl.sum_horizontal(COSTS[1:])),
    )


def with_model(calls: pl.DataFrame, entries: Entries) -> pl.DataFrame:
    """A call that names no model takes the session's at that time."""
    is_named = col("model").fill_null("") != ""
    if calls.select(is_named.all()).item():
        return calls
    chosen = pl.concat(
        table.filter(is_named).select("line", "copy", provider_then="provider", model_then="model")
        for table in (entries.messages.filter(is_reply), entries.notes)
    )
    return (
        calls.join_asof(chosen.sort("line"), on="line", by="copy", check_sortedness=False)
        .with_columns(
            provider=pl.when(is_named).then("provider").otherwise("provider_then"),
            model=pl.when(is_named).then("model").otherwise("model_then"),
        )
        .drop("provider_then", "model_then")
    )
