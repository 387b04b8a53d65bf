"""Counts once what arrives twice: a call in two sessions, or a span in two bundles."""

import polars as pl

from replay import spans as table


def is_first_of_its_call(calls: pl.DataFrame, stamp: pl.Expr, *precedence: str) -> pl.Series:
    """False for a call whose fingerprint an earlier one has, by the `precedence` columns."""
    calls = calls.select("family", "provider", "model", *table.TOKENS, *precedence, at=stamp)
    repeats = (
        calls.with_row_index()
        .filter(table.total_tokens > 0, pl.col("at").is_duplicated())
        .sort(*precedence, "index")
        .filter(~pl.struct("family", "at", "provider", "model", *table.TOKENS).is_first_distinct())
    )
    return ~pl.int_range(calls.height, dtype=pl.UInt32, eager=True).is_in(
        repeats["index"].implode()
    )


def merged_with_bundles(spans: pl.DataFrame) -> pl.DataFrame:
    """Of each span, the version that saw the most. An older root never replaces a newer one."""
    has_content = pl.any_horizontal(pl.col(table.CONTENT_COLUMNS).is_not_null())
    by_merit = spans.sort(
        "final",
        table.coverage,
        ~pl.col("incomplete").fill_null(False),
        ~pl.col("estimated").fill_null(False),
        has_content,
        *("end", "start", "parent_span_id", "user"),
        descending=True,
        nulls_last=True,
    )
    spans = by_merit.with_columns(
        pl.col("cwd", "user").first(ignore_nulls=True).over("trace_id"),
        session_start=pl.min("start").over("trace_id"),
    ).unique(["trace_id", "span_id"], keep="first", maintain_order=True)
    first = is_first_of_its_call(spans, table.call_stamp, "session_start", "trace_id", "span_id")
    return spans.filter(first).drop("session_start")
