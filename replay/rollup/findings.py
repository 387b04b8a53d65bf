"""Finds the model calls that may be waste, from counts, sizes and recorded prices alone."""

import polars as pl

from replay.model import spans as table
from replay.model.columns import looked_up

col = pl.col
MIN_CACHED_INPUT = 4096
IDLE_MS = 5 * 60_000
MIN_LOOP_TURNS = 5
#: What `with_findings` reads.
COLUMNS = (
    *("trace_id", "parent_span_id", "turn", "kind", "purpose", "prompt_index", "turn_seq"),
    *("start", "end", "failed", "aborted", "provider", "model", "tool", "parent_call_id"),
    *("input_bytes", "output_bytes", "uncached_input_tokens", "cache_read_tokens"),
    *("cache_write_tokens", "cost", "cost_input", "cost_cache_read", "cost_cache_write"),
)
is_model_call = table.is_chat & col("purpose").is_null()
#: Tells a call's or a tool's turn, whether or not the spans were given ids.
_turn = pl.coalesce(col("parent_span_id").str.slice(1).str.to_integer(base=16), "turn")


def with_findings(spans: pl.DataFrame) -> pl.DataFrame:
    """Adds to each model call `loops`, `recovers`, `recovered`, `miss` and the `missed_*` amounts.

    A `miss` is one only if its model is seen to cache, which takes all sessions to tell.
    """
    rows = spans.select(COLUMNS).with_row_index("row").with_columns(turn=_turn)
    calls = rows.filter(is_model_call).sort("trace_id", "turn_seq", "start")
    calls = _with_loops_and_recovery(looked_up(calls, _tools_by_turn(rows), "turn"))
    found = looked_up(calls.select("row", "loops", "recovers", "recovered"), _misses(calls), "row")
    return spans.hstack(looked_up(rows.select("row"), found, "row").drop("row"))


def _tools_by_turn(rows: pl.DataFrame) -> pl.DataFrame:
    """Sums up each turn's tools, so that turns can be compared.

    Nested calls are left out, as the model sees only their tool's result.
    """
    likeness = pl.struct("tool", "input_bytes", "output_bytes", "failed").hash() // 2**16
    return (
        rows.filter(col("kind") == "tool", col("parent_call_id").is_null())
        .group_by("turn")
        .agg(tools=likeness.sum(), tool_failed=pl.any("failed"))
    )


def _as_before(*columns: str) -> pl.Expr:
    return pl.all_horizontal((col(c) == col(c).shift()).fill_null(False) for c in columns)


def _with_loops_and_recovery(calls: pl.DataFrame) -> pl.DataFrame:
    repeats, in_prompt = _as_before("trace_id", "tools"), _as_before("trace_id", "prompt_index")
    went_wrong = col("failed") | col("tool_failed").fill_null(False)
    good_reply = pl.when(~col("failed") & ~col("aborted")).then(pl.row_index())
    calls = calls.with_columns(
        repeats=repeats, run=(~repeats).cum_sum(), prompt=(~in_prompt).cum_sum(), good=good_reply
    )
    return calls.with_columns(
        loops=col("repeats") & (pl.len().over("run") >= MIN_LOOP_TURNS),
        recovers=in_prompt & went_wrong.shift().fill_null(False),
        recovered=col("failed") & (pl.max("good").over("prompt") > pl.row_index()).fill_null(False),
    )


def _misses(calls: pl.DataFrame) -> pl.DataFrame:
    """Finds each call's cache miss, by comparing it with the call before.

    A call with no input never reached the model, and so is nobody's previous one.
    """
    read, fresh = col("cache_read_tokens"), col("uncached_input_tokens") + col("cache_write_tokens")
    calls = calls.filter(table.input_tokens > 0).with_columns(
        before=pl.when(_as_before("trace_id")).then(table.input_tokens.shift()),
        miss=pl.when(pl.struct("provider", "model") != pl.struct("provider", "model").shift())
        .then(pl.lit("model_change"))
        .when(col("start") - col("end").shift() > IDLE_MS)
        .then(pl.lit("idle"))
        .otherwise(pl.lit("other")),
    )
    before, missed = col("before"), col("before") - read
    paid = pl.min_horizontal(pl.sum_horizontal("cost_input", "cost_cache_write"), "cost") / fresh
    own_rate = pl.when(read > 0).then(col("cost_cache_read") / read)
    return calls.filter(
        before >= MIN_CACHED_INPUT, table.input_tokens >= before, read * 2 < before
    ).select(
        "row",
        "miss",
        missed_tokens=missed,
        missed_picodollars=(missed * (paid - own_rate.fill_null(0)).clip(0) * 1e12).round(),
        # Their cost at the model's rate for cache reads is still to be taken off.
        missed_unrated=pl.when(own_rate.is_null() & (paid > 0)).then(missed),
        missed_unpriced=pl.when(~(paid > 0).fill_null(False)).then(missed),
    )
