"""Sums spans by session and quarter hour. Every usage figure is made here and nowhere else."""

from typing import Any

import polars as pl

from replay.model import spans as table
from replay.model.columns import looked_up
from replay.model.tokens import TOKENS
from replay.rollup import fields, findings
from replay.rollup.findings import is_model_call

col = pl.col
_kind, _failed = col("kind"), col("failed")
_COUNTED = {
    "prompts": _kind == "prompt",
    "model_calls": is_model_call,
    "side_calls": table.is_chat & col("purpose").is_not_null(),
    "tool_calls": _kind == "tool",
    "tool_errors": (_kind == "tool") & _failed,
    "provider_errors": is_model_call & _failed,
    "aborts": is_model_call & col("aborted"),
    "failed_prompts": (_kind == "prompt") & _failed,
    "unmetered_calls": _kind == "unmetered",
}
_OF_SESSION = ("family", "session_id", "cwd", "agent", "user", "repo", "labels", "linked_trace_id")
_READ = (
    *("trace_id", "subagent", "kind", "start", "end", "model", "provider", "response_model"),
    *("purpose", "failed", "aborted", "cost", "cost_cache_read", "branch", "local_branch"),
    *(*TOKENS, "cache_write_1h_tokens", "unmetered_times"),
)
#: A side call's own purpose, or else whose conversation it is.
purpose = pl.coalesce(
    "purpose", pl.when("subagent").then(pl.lit("subagent")).otherwise(pl.lit("main"))
)


def with_report_keys(spans: pl.LazyFrame) -> pl.LazyFrame:
    quarter = col("start") // fields.QUARTER_MS
    return spans.with_columns(quarter=quarter, branch=table.known_branch, purpose=purpose)


def facts(in_detail: bool, spans: pl.LazyFrame) -> list[tuple[Any, ...]]:
    """Sums a batch of spans into rows of `fields.columns`."""
    details = (*findings.COLUMNS, "error_kind", "incomplete", "ttft_ms") if in_detail else ()
    wanted = spans.select(*dict.fromkeys((*_OF_SESSION, *_READ, *details))).filter(_kind != "turn")
    rows = wanted.collect(engine="in-memory")
    sessions = rows.group_by("trace_id").agg(pl.first(*_OF_SESSION[:-1]), pl.max(_OF_SESSION[-1]))
    sessions = sessions.rename({"session_id": "session", "linked_trace_id": "parent"})
    measured = _with_measures(rows.drop(_OF_SESSION), in_detail)
    dimensions = fields.DIMENSIONS + fields.DETAIL_DIMENSIONS * in_detail
    sums = measured.group_by(dimensions).agg(
        pl.sum(*fields.SUMS, *fields.DETAIL_SUMS * in_detail),
        *(col(name).str.join(",").replace("", None) for name in fields.DETAIL_LISTS * in_detail),
        last_activity=pl.max("end"),
    )
    summed = looked_up(sums.collect(engine="in-memory"), sessions, "trace_id")
    return summed.select(fields.columns(in_detail)).rows()


def _with_measures(spans: pl.DataFrame, in_detail: bool) -> pl.LazyFrame:
    rows = (findings.with_findings(spans) if in_detail else spans).lazy()
    unmetered = (
        rows.filter(col("unmetered_times").is_not_null())
        .explode("unmetered_times")
        .with_columns(start="unmetered_times", end="unmetered_times")
        .with_columns(kind=pl.lit("unmetered"), purpose=pl.lit("compaction"))
    )
    parts = (part.drop("unmetered_times") for part in (rows.filter(~table.is_root), unmetered))
    rows = with_report_keys(pl.concat(parts).with_columns(**_COUNTED)).with_columns(
        priced=(table.total_tokens == 0) | (col("cost") > 0).fill_null(False),
        picodollars=table.picodollars,
        read_picodollars=(col("cost_cache_read") * 1e12).round(),
        cache_write_1h_tokens=col("cache_write_1h_tokens").clip(0, "cache_write_tokens"),
    )
    if not in_detail:
        return rows
    took, replied = col("end") - col("start"), col("model_calls") & ~_failed & ~col("aborted")
    return rows.with_columns(
        # Only findings are told by prompt, and all else would multiply the rows.
        prompt_index=pl.when(col("miss").is_not_null() | col("loops") | col("recovers")).then(
            "prompt_index"
        ),
        failed=col("provider_errors"),
        aborted=col("aborts"),
        lost_ms=took * (col("provider_errors") | col("tool_errors")),
        latencies=pl.when(replied | (col("tool_calls") & ~col("incomplete"))).then(took),
        ttfts=pl.when(replied).then("ttft_ms"),
    ).with_columns(col(fields.DETAIL_LISTS).cast(pl.String))
