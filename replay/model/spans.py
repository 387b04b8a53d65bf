"""The spans table: what rebuilding gives, a bundle holds, and reports and uploads read.

Times are epoch milliseconds and ids are hex. `trace/attributes.py` maps the columns to OTLP.
"""

from collections.abc import Callable, Iterator

import polars as pl

from replay.agents import AGENTS, Agent
from replay.model.tokens import TOKENS as TOKENS

COSTS = ("cost", "cost_input", "cost_output", "cost_cache_read", "cost_cache_write")
#: Parents before their children. A side call is a chat with a purpose.
KINDS = ("session", "prompt", "turn", "chat", "tool")
CONTENT_COLUMNS = ("input", "output", "error", "intent", "session_name", "workdir")


def _all(dtype: pl.DataType, names: str) -> dict[str, pl.DataType]:
    return dict.fromkeys(names.split(), dtype)


_TEXT, _WHOLE, _FLAG = pl.String(), pl.Int64(), pl.Boolean()
SCHEMA = pl.Schema(
    # Every span
    _all(_TEXT, "trace_id span_id parent_span_id kind agent session_id user")
    | _all(_WHOLE, "start end")
    | _all(_FLAG, "subagent failed aborted incomplete estimated")
    # Prompts, turns and the spans in them
    | _all(_TEXT, "provider model stop_reason")
    | _all(_WHOLE, "prompt_index turn_index turn_seq attempts input_bytes output_bytes")
    | {"first_input_bytes": _WHOLE, "live_extension": _FLAG}
    # Chats
    | dict.fromkeys(TOKENS, _WHOLE)
    | dict.fromkeys(COSTS, pl.Float64())
    | _all(_WHOLE, "reasoning_tokens ttft_ms http_status")
    | _all(_TEXT, "purpose api response_model response_id thinking_level error_kind")
    # Tools
    | _all(_TEXT, "tool call_id parent_call_id")
    # What lies below a span
    | _all(_WHOLE, "prompt_count turn_count chat_count tool_count tool_error_count")
    # Sessions
    | _all(_WHOLE, "session_input_tokens session_output_tokens agent_depth")
    | {"session_cost": pl.Float64(), "unmetered_times": pl.List(_WHOLE), "forked": _FLAG}
    | _all(_TEXT, "version mode start_reason agent_id agent_name agent_parent")
    | _all(_TEXT, "parent_session_id linked_trace_id linked_span_id")
    | dict.fromkeys(CONTENT_COLUMNS, _TEXT)
)
#: Columns that rebuilding adds, and that never leave the machine. `folders` has the working
#: directory of every copy, with NUL between: empty if none is known, and null from a bundle.
LOCAL_SCHEMA = pl.Schema({"family": _WHOLE, "cwd": _TEXT, "folders": _TEXT, "final": _FLAG})
FULL_SCHEMA = pl.Schema(SCHEMA | LOCAL_SCHEMA)

is_root = pl.col("kind") == "session"
is_chat = pl.col("kind") == "chat"
total_tokens = pl.sum_horizontal(TOKENS)
input_tokens = pl.sum_horizontal(TOKENS[:3])
#: A side call's start may be unknown to one source, but its end is its entry's time in all.
call_stamp = pl.when(pl.col("purpose").is_null()).then("start").otherwise("end")
#: How many spans a root's totals cover.
coverage = pl.sum_horizontal("prompt_count", "turn_count", "chat_count", "tool_count")
#: Whole numbers add up to the same in any order, which fractions of a dollar do not.
picodollars = (pl.col("cost") * 1e12).round()


def agent_is(trait: Callable[[Agent], bool]) -> pl.Expr:
    return pl.col("agent").is_in([agent.name for agent in AGENTS.values() if trait(agent)])


def in_order(spans: pl.DataFrame, at_a_time: int = 45_000) -> Iterator[pl.DataFrame]:
    """Session by session, oldest first. A session is cut only if it is larger than a slice.

    Only a slice is ever sorted whole: sorting fills in the empty cells, which are most of them.
    """
    depth = pl.col("kind").cast(pl.Enum(KINDS))
    keys = spans.select("trace_id", "start", depth, "span_id").rechunk().with_row_index()
    keys = keys.sort(pl.min("start").over("trace_id"), "trace_id", "start", "kind", "span_id")
    traces, start = keys["trace_id"].rle_id(), 0
    while start < spans.height:
        end = start + at_a_time
        if end < spans.height and traces[end] != traces[start]:
            end = traces.search_sorted(traces[end])
        yield spans[keys["index"][start:end]]
        start = end


def gated(spans: pl.DataFrame, gate: Callable[[str], str] | None) -> pl.DataFrame:
    """All content put through the gate, or dropped if there is none."""
    if gate is None:
        return spans.with_columns(pl.lit(None, _TEXT).alias(name) for name in CONTENT_COLUMNS)

    def through_gate(column: pl.Series) -> pl.Series:
        blocks = (column.slice(first, 10_000) for first in range(0, len(column), 10_000))
        done = [pl.Series([text and gate(text) for text in block], dtype=_TEXT) for block in blocks]
        return pl.concat(done, rechunk=False).alias(column.name)

    return spans.with_columns(through_gate(spans[n]) for n in CONTENT_COLUMNS if spans[n].count())
