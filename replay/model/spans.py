"""The spans table: what rebuilding gives, a bundle holds, and reports and uploads read.

Times are epoch milliseconds and ids are hex. `otlp/attributes.py` maps the columns to OTLP.
"""

from collections.abc import Callable, Iterator

import polars as pl

from replay.agents import AGENTS, Agent
from replay.model.columns import FLAG, REAL, TEXT, WHOLE, looked_up, typed
from replay.model.tokens import COSTS, TOKENS

#: Parents before their children. A side call is a chat with a purpose.
KINDS = ("session", "prompt", "turn", "chat", "tool")
CONTENT_COLUMNS = ("input", "output", "error", "intent", "session_name", "workdir")
#: A usual batch is one slice. A larger one takes so much memory already that its slices are small.
USUAL_SPANS, SLICE_SPANS = 65_000, 25_000

SCHEMA = pl.Schema(
    # Every span
    typed(TEXT, "trace_id span_id parent_span_id kind agent session_id user")
    # What a machine shares. `labels` is a JSON object of texts.
    | typed(TEXT, "repo branch labels")
    | typed(WHOLE, "start end")
    | typed(FLAG, "subagent failed aborted incomplete estimated")
    # Prompts, turns and the spans in them
    | typed(TEXT, "provider model stop_reason")
    | typed(WHOLE, "prompt_index turn_index turn_seq attempts input_bytes output_bytes")
    | {"first_input_bytes": WHOLE, "live_extension": FLAG}
    # Chats
    | dict.fromkeys(TOKENS, WHOLE)
    | dict.fromkeys(COSTS, REAL)
    | typed(WHOLE, "reasoning_tokens cache_write_1h_tokens ttft_ms http_status")
    | typed(TEXT, "purpose api response_model response_id thinking_level error_kind")
    # Tools
    | typed(TEXT, "tool call_id parent_call_id")
    # What lies below a span
    | typed(WHOLE, "prompt_count turn_count chat_count tool_count tool_error_count")
    # Sessions
    | typed(WHOLE, "session_input_tokens session_output_tokens agent_depth")
    | {"session_cost": REAL, "unmetered_times": pl.List(WHOLE), "forked": FLAG}
    | typed(TEXT, "version mode start_reason agent_id agent_name agent_parent")
    | typed(TEXT, "parent_session_id linked_trace_id linked_span_id")
    | dict.fromkeys(CONTENT_COLUMNS, TEXT)
)
#: What lets a call be counted once across bundles and uploads. None of it becomes an attribute.
IDENTITY_SCHEMA = pl.Schema(
    {
        # The `SPAN_RULES` that made the span.
        "rules": WHOLE,
        # Of a call with tokens: `ids.call_tie`, `ids.fingerprint` and `ids.response`.
        "tie": WHOLE,
        "fingerprint": pl.UInt64(),
        "response": WHOLE,
        # The pool of subagents' calls that it is in, if that is not named by its trace id, and the
        # stamp of the summary that covers it.
        "pool": TEXT,
        "summed_at": WHOLE,
        # Of a summary: the names of its pool, and how much of that has been taken out of it.
        "stands_for": pl.List(TEXT),
        "known_tokens": WHOLE,
    }
)
#: Columns that rebuilding adds, and that never leave the machine. `folders` has every working
#: directory of the session and its ancestors, with NUL between. An empty one is its own, and not
#: known. It is null from a bundle. A call and its tools have the same `turn`, which needs no ids.
#: `exported` puts bundles in order.
LOCAL_SCHEMA = pl.Schema(
    {
        "family": WHOLE,
        "turn": WHOLE,
        "exported": WHOLE,
        "cwd": TEXT,
        "folders": TEXT,
        "local_branch": TEXT,
        "final": FLAG,
    }
)
FULL_SCHEMA = pl.Schema(SCHEMA | IDENTITY_SCHEMA | LOCAL_SCHEMA)
#: Where a span stands if its session goes out `by_prompt`. `own_trace_id` is where it would stand
#: had its prompt gone out with no parent at hand.
VIEW_SCHEMA = pl.Schema(
    {"by_prompt": FLAG}
    | typed(TEXT, "prompt_trace_id prompt_parent_id own_trace_id top_session_id")
)

is_root = pl.col("kind") == "session"
is_chat = pl.col("kind") == "chat"
#: The trace that a destination has a span in. `trace_id` stays its session's.
sent_in = pl.coalesce("prompt_trace_id", "trace_id").alias("sent_in")
known_branch = pl.coalesce("branch", "local_branch")
is_sendable = ~(is_root & pl.col("by_prompt"))
total_tokens = pl.sum_horizontal(TOKENS)
input_tokens = pl.sum_horizontal(TOKENS[:3])
#: Replies of these models are delivery notes from a program that embeds Pi. They made no request.
is_delivery_note = pl.col("model").is_in(["delivery-mirror", "gateway-injected"]).fill_null(False)
#: How many spans a root's totals cover.
coverage = pl.sum_horizontal("prompt_count", "turn_count", "chat_count", "tool_count")
#: The cost as a whole number. Those add up the same in any order, and fractions of a dollar do not.
picodollars = (pl.col("cost") * 1e12).round()


def agent_is(trait: Callable[[Agent], bool]) -> pl.Expr:
    return pl.col("agent").is_in([agent.name for agent in AGENTS.values() if trait(agent)])


def is_withdrawn(newer: pl.DataFrame) -> pl.Expr:
    """Whether older rules made a span that newer ones no longer make of the same session.

    `newer` has, for each span, the `rules`, `start` and `end` of its trace's newest version. Other
    spans that only the older version has stay, since its maker may have had more of the session.
    """
    start = pl.col("start")
    imported = start < newer["start"]
    delivery_note = is_delivery_note & (pl.col("kind") != "prompt")
    summary = pl.col("purpose").is_in(["tool", "subagent"]) & (start <= newer["end"])
    outdated = pl.col("rules") < newer["rules"]
    return (outdated & (imported | delivery_note | summary)).fill_null(False)


def in_order(spans: pl.DataFrame, trace: str | pl.Expr = "trace_id") -> Iterator[pl.DataFrame]:
    """Yields the spans in slices, trace by trace, oldest first.

    A trace is cut only if it is larger than a slice. Only a slice is ever sorted whole: sorting
    fills in the empty cells, which are most of them.
    """
    at_a_time = spans.height if spans.height <= USUAL_SPANS else SLICE_SPANS
    depth = pl.col("kind").cast(pl.Enum(KINDS))
    keys = spans.select("start", depth, "span_id", trace_id=trace).with_row_index()
    firsts = keys.group_by("trace_id").agg(pl.min("start")).sort("start", "trace_id")
    keys = looked_up(keys, firsts.select("trace_id", trace=pl.row_index()), "trace_id")
    keys = keys.drop("trace_id").sort("trace", "start", "kind", "span_id")
    traces, start = keys["trace"], 0
    while start < spans.height:
        end = start + at_a_time
        if end < spans.height and traces[end] != traces[start]:
            end = traces.search_sorted(traces[end])
        yield spans[keys["index"][start:end]]
        start = end


def with_content_through(spans: pl.DataFrame, gate: Callable[[str], str] | None) -> pl.DataFrame:
    """Passes all content through `gate`, or drops it if there is no gate."""
    if gate is None:
        return spans.with_columns(pl.lit(None, TEXT).alias(name) for name in CONTENT_COLUMNS)

    def through_gate(column: pl.Series) -> pl.Series:
        blocks = (column.slice(first, 10_000) for first in range(0, len(column), 10_000))
        done = [pl.Series([text and gate(text) for text in block], dtype=TEXT) for block in blocks]
        return pl.concat(done, rechunk=False).alias(column.name)

    return spans.with_columns(through_gate(spans[n]) for n in CONTENT_COLUMNS if spans[n].count())
