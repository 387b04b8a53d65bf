"""A bundle's columns. They are frozen: the span table may change, but these only grow."""

import polars as pl

from replay.model import ids
from replay.model.columns import FLAG, REAL, TEXT, WHOLE, Columns, filled_out, typed
from replay.model.spans import total_tokens

REQUIRED = ("trace_id", "span_id", "kind", "agent", "session_id", "start", "end")
_FORMAT_1: Columns = {
    **typed(TEXT, "trace_id span_id parent_span_id kind agent session_id user"),
    **typed(WHOLE, "start end"),
    **typed(FLAG, "subagent failed aborted incomplete estimated"),
    **typed(TEXT, "provider model stop_reason"),
    **typed(WHOLE, "prompt_index turn_index turn_seq attempts input_bytes output_bytes"),
    "first_input_bytes": WHOLE,
    "live_extension": FLAG,
    **typed(WHOLE, "uncached_input_tokens cache_read_tokens cache_write_tokens output_tokens"),
    **typed(REAL, "cost cost_input cost_output cost_cache_read cost_cache_write"),
    **typed(WHOLE, "reasoning_tokens ttft_ms http_status"),
    **typed(TEXT, "purpose api response_model response_id thinking_level error_kind"),
    **typed(TEXT, "tool call_id parent_call_id"),
    **typed(WHOLE, "prompt_count turn_count chat_count tool_count tool_error_count"),
    **typed(WHOLE, "session_input_tokens session_output_tokens agent_depth"),
    "session_cost": REAL,
    "unmetered_times": pl.List(WHOLE),
    "forked": FLAG,
    **typed(TEXT, "version mode start_reason agent_id agent_name agent_parent"),
    **typed(TEXT, "parent_session_id linked_trace_id linked_span_id"),
    **typed(TEXT, "input output error intent session_name workdir"),
}
_FORMAT_2: Columns = {
    **typed(WHOLE, "rules tie response summed_at known_tokens"),
    "fingerprint": pl.UInt64(),
    "pool": TEXT,
    "stands_for": pl.List(TEXT),
}
#: Since replay 0.3.
_ADDED = typed(TEXT, "repo branch labels") | {"cache_write_1h_tokens": WHOLE}
COLUMNS = _FORMAT_1 | _FORMAT_2 | _ADDED


def misfits(schema: pl.Schema) -> list[str]:
    """Columns that are needed and missing, or of another type. Unknown ones do not matter."""
    wrong = [n for n in COLUMNS if schema.get(n, pl.Null) not in (COLUMNS[n], pl.Null)]
    return [*(name for name in REQUIRED if name not in schema), *wrong]


def conformed(spans: pl.DataFrame) -> pl.DataFrame:
    """Brings spans of any format to exactly the columns of the newest.

    A call in format 1 has no tie or fingerprint, and gets them from its own counts.
    """
    spans = filled_out(spans, COLUMNS).select(*COLUMNS).cast(pl.Schema(COLUMNS))
    # A side call's start may be unknown to one source, but its end is its entry's time in all.
    stamp = pl.when(pl.col("purpose").is_null()).then("start").otherwise("end")
    return spans.with_columns(
        pl.col("rules").fill_null(1),
        tie=pl.coalesce("tie", ids.call_tie(stamp, total_tokens)),
        fingerprint=pl.coalesce("fingerprint", ids.fingerprint(stamp)),
        response=pl.coalesce("response", ids.response(pl.col("response_id"))),
    )
