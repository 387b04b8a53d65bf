"""Sums spans by session and quarter hour. Every usage figure is made here and nowhere else."""

from typing import Any

import polars as pl

from replay.keys import COUNTS
from replay.model import spans as table
from replay.model.tokens import TOKENS
from replay.rollup.fields import DIMENSIONS, MEASURES, QUARTER_MS

_kind, _failed = pl.col("kind"), pl.col("failed")
is_model_call = table.is_chat & pl.col("purpose").is_null()
_OF_SESSION = ("family", "session", "cwd", "agent", "user", "repo", "labels")
COUNTED = {
    "prompts": _kind == "prompt",
    "model_calls": is_model_call,
    "side_calls": table.is_chat & pl.col("purpose").is_not_null(),
    "tool_calls": _kind == "tool",
    "tool_errors": (_kind == "tool") & _failed,
    "provider_errors": is_model_call & _failed,
    "aborts": is_model_call & pl.col("aborted"),
    "failed_prompts": (_kind == "prompt") & _failed,
    "unmetered_calls": _kind == "unmetered",
}


def with_dimensions(spans: pl.LazyFrame) -> pl.LazyFrame:
    """Adds the report's keys, but for those that a job works out."""
    role = pl.when("subagent").then(pl.lit("subagent")).otherwise(pl.lit("main"))
    return spans.with_columns(
        **COUNTED,
        session="session_id",
        quarter=pl.col("start") // QUARTER_MS,
        branch=table.known_branch,
        purpose=pl.coalesce("purpose", role),
        picodollars=table.picodollars,
    )


def facts(by_tool: bool, spans: pl.LazyFrame) -> list[tuple[Any, ...]]:
    """Rows of `DIMENSIONS` and `MEASURES`. Tools multiply the rows, so they come on request."""
    wanted = spans.select(
        *("family", "trace_id", "session_id", "cwd", "agent", "user", "subagent", "kind"),
        *("start", "end", "model", "provider", "purpose", "tool", "failed", "aborted"),
        *("cost", "unmetered_times", "repo", "labels", "branch", "local_branch", *TOKENS),
    )
    rows = wanted.filter(_kind != "turn").collect(engine="in-memory").lazy()
    unmetered = (
        rows.filter(pl.col("unmetered_times").is_not_null())
        .explode("unmetered_times")
        .with_columns(start="unmetered_times", end="unmetered_times")
        .with_columns(kind=pl.lit("unmetered"), purpose=pl.lit("compaction"))
    )
    counted = (part.drop("unmetered_times") for part in (rows.filter(~table.is_root), unmetered))
    return (
        with_dimensions(pl.concat(counted))
        .with_columns(
            tool="tool" if by_tool else pl.lit(None, pl.String),
            priced=(table.total_tokens == 0) | (pl.col("cost") > 0).fill_null(False),
        )
        .group_by(name for name in DIMENSIONS if name not in _OF_SESSION)
        .agg(
            pl.first(*_OF_SESSION),
            pl.sum(*COUNTS, *TOKENS, "picodollars"),
            last_activity=pl.max("end"),
        )
        .select(*DIMENSIONS, *MEASURES)
        .collect(engine="in-memory")
        .rows()
    )
