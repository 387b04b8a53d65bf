"""What a call used and cost, and on which model."""

import polars as pl

from replay.model import ids
from replay.model.entries import Entries
from replay.model.spans import is_delivery_note, total_tokens
from replay.model.tokens import COSTS, TOKENS
from replay.normalize.timeline import is_reply

col = pl.col
_ORCHESTRATION = {
    "uncached_input_tokens": "orchestration_input",
    "cache_read_tokens": "orchestration_cache_read",
    "output_tokens": "orchestration_output",
}


def with_usage(calls: pl.DataFrame) -> pl.DataFrame:
    """Fills in and corrects each call's token counts and cost.

    A missing count is 0, and a missing total cost is the sum of its parts.
    """
    calls = calls.with_columns(
        col(TOKENS).fill_null(0), cost=pl.coalesce("cost", pl.sum_horizontal(COSTS[1:]))
    )
    orchestrated = pl.sum_horizontal(_ORCHESTRATION.values()) > 0
    is_off = orchestrated | (col("stated_total") != total_tokens).fill_null(False)
    if not calls.select(is_off.any()).item():
        return calls
    # Ledgers and older copies know a call by its counts as they were stated.
    calls = calls.with_columns(
        fingerprint=pl.when(is_off).then(ids.fingerprint(col("stamp"))),
        tie=pl.when(is_off).then(ids.call_tie(col("stamp"), total_tokens)),
    )
    return _with_the_rest_of_the_total(_without_cache_in_input(_with_orchestration(calls)))


def _with_orchestration(calls: pl.DataFrame) -> pl.DataFrame:
    """Adds omp's orchestration tokens to the counts of their kinds.

    omp states these beside the four kinds, and inside the total and the cost.
    """
    return calls.with_columns(
        col(kind) + col(more).fill_null(0) for kind, more in _ORCHESTRATION.items()
    )


def _without_cache_in_input(calls: pl.DataFrame) -> pl.DataFrame:
    """Takes cached tokens out of the input count and its cost, where they were counted twice.

    Old Pi left Google's cached tokens inside the input, and charged for them twice.
    """
    inputs, reads, writes = map(col, TOKENS[:3])
    excess = total_tokens - col("stated_total")
    shown = (excess > 0) & (excess <= inputs) & ((excess == reads) | (excess == reads + writes))
    overcharge = pl.when(shown).then(col("cost_input") * excess / inputs).fill_null(0)
    is_own_sum = ~col("cost_from_provider").fill_null(False)
    return calls.with_columns(
        inputs - pl.when(shown).then(excess).otherwise(0),
        col("cost_input") - overcharge,
        (col("cost") - overcharge * is_own_sum).clip(0),
    )


def _with_the_rest_of_the_total(calls: pl.DataFrame) -> pl.DataFrame:
    """Counts as uncached input what the stated total has beyond all known kinds."""
    rest = (col("stated_total") - total_tokens).clip(0).fill_null(0)
    return calls.with_columns(col("uncached_input_tokens") + rest)


def with_model(calls: pl.DataFrame, entries: Entries) -> pl.DataFrame:
    """Gives a call that names no model the session's provider and model at that time."""
    is_named = col("model").fill_null("") != ""
    stays = is_named | ~col("is_reply")
    if calls.select(stays.all()).item():
        return calls
    chosen = pl.concat(
        table.filter(is_named).select("line", "copy", provider_then="provider", model_then="model")
        for table in (entries.messages.filter(is_reply, ~is_delivery_note), entries.notes)
    )
    return (
        calls.join_asof(chosen.sort("line"), on="line", by="copy", check_sortedness=False)
        .with_columns(
            provider=pl.when(stays).then("provider").otherwise("provider_then"),
            model=pl.when(stays).then("model").otherwise("model_then"),
        )
        .drop("provider_then", "model_then")
    )
