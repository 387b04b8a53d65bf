"""Counts once what arrives twice: a call in two sessions, or a span in two bundles."""

import polars as pl

from replay.model import spans as table
from replay.model.tokens import TOKENS


def is_first_of_its_call(calls: pl.DataFrame, stamp: pl.Expr, *precedence: str) -> pl.Series:
    """False for a call whose fingerprint an earlier one has, by the `precedence` columns."""
    calls = calls.select("family", "provider", "model", *TOKENS, *precedence, at=stamp)
    repeats = (
        calls.with_row_index()
        .filter(table.total_tokens > 0, pl.col("at").is_duplicated())
        .sort(*precedence, "index")
        .filter(~pl.struct("family", "at", "provider", "model", *TOKENS).is_first_distinct())
    )
    return ~pl.int_range(calls.height, dtype=pl.UInt32, eager=True).is_in(
        repeats["index"].implode()
    )


def merged_with_bundles(spans: pl.DataFrame) -> pl.DataFrame:
    """Of each span, the version that saw the most. An older root never replaces a newer one."""
    merit = [
        pl.col("final"),
        table.coverage,
        ~pl.col("incomplete").fill_null(False),
        ~pl.col("estimated").fill_null(False),
        pl.any_horizontal(pl.col(table.CONTENT_COLUMNS).is_not_null()),
        *map(pl.col, ("end", "start", "parent_span_id", "user")),
    ]
    versions = (
        spans.select("span_id", *(value.alias(f"{rank}") for rank, value in enumerate(merit)))
        .with_row_index()
        .filter(pl.col("span_id").is_duplicated())
    )
    best_first = versions.sort(pl.exclude("index", "span_id"), descending=True, nulls_last=True)
    beaten = best_first.filter(~pl.col("span_id").is_first_distinct())["index"]
    spans = spans.with_columns(
        pl.col("cwd", "folders", "user").min().over("trace_id"),
        session_start=pl.min("start").over("trace_id"),
    ).filter(~pl.int_range(pl.len(), dtype=pl.UInt32).is_in(beaten.implode()))
    first = is_first_of_its_call(spans, table.call_stamp, "session_start", "trace_id", "span_id")
    return spans.filter(first).drop("session_start")
