"""The columns of the tables that pass between the steps of rebuilding.

`session`, `prompt` (from 1) and `turn` are row numbers in the tables of those. `stamp` and
`occurrence` are the event's, and go into the span's id.
"""

from typing import NamedTuple

import polars as pl

from replay.model import events
from replay.model.columns import FLAG, ROW, TEXT, WHOLE, Columns, declared, typed
from replay.model.spans import FULL_SCHEMA
from replay.model.tokens import COSTS, TOKENS


def _of_spans(*names: str) -> Columns:
    return {name: FULL_SCHEMA[name] for some in names for name in some.split()}


#: A row for each copy: its header, and how it ranks among the copies of its session.
COPIES: Columns = {
    **events.SESSION,
    **typed(WHOLE, "copy family rules"),
    "rank": ROW,
    # How many events it has, and when the first and the last were written.
    "events": ROW,
    **typed(WHOLE, "earliest latest"),
}
#: What every span has of its session.
OF_EVERY_SPAN = _of_spans("trace_id session_id agent subagent family cwd folders")
_OF_A_HEADER = _of_spans(
    "version mode start_reason forked session_name workdir parent_session_id",
    "agent_id agent_name agent_parent agent_depth",
)
#: A row for each session, also for a parent that is named but not at hand.
SESSIONS: Columns = {
    **OF_EVERY_SPAN,
    **_OF_A_HEADER,
    **typed(ROW, "session parent"),
    **typed(TEXT, "key file"),
    # How many copies it has.
    "copies": ROW,
    # The time in its header; that, or its first event's if earlier; and its last event's.
    **typed(WHOLE, "header began latest"),
    # It has events from before its header; its file is in its parent's own folder.
    **typed(FLAG, "inherits lies_below"),
    # Of a subagent: the session whose tool told of it, and that call's row among the tools.
    **typed(ROW, "named_by spawner"),
    # It is a subagent by that alone, and not by its header.
    "adopted": FLAG,
}

_SPAN = {"session": ROW} | _of_spans("start end failed final local_branch")
_IN_A_PROMPT = _SPAN | typed(WHOLE, "stamp occurrence") | _of_spans("provider model prompt_index")
_OF_A_REPLY = _of_spans("aborted stop_reason turn turn_index turn_seq tool_count")
ROOTS: Columns = {
    **_SPAN,
    **_OF_A_HEADER,
    **_of_spans("prompt_count turn_count chat_count tool_count tool_error_count unmetered_times"),
    **_of_spans("session_input_tokens session_output_tokens session_cost input output"),
    **_of_spans("linked_trace_id"),
    "spawner": ROW,
}
PROMPTS: Columns = {
    **_IN_A_PROMPT,
    **_of_spans("aborted incomplete stop_reason attempts turn_count"),
    **_of_spans("input output input_bytes first_input_bytes"),
    # `user` or `reply`.
    "opener": TEXT,
}
TURNS: Columns = {**_IN_A_PROMPT, **_OF_A_REPLY, **_of_spans("incomplete"), "prompt": ROW}
#: Replies and side calls.
CALLS: Columns = {
    **_IN_A_PROMPT,
    **_OF_A_REPLY,
    **_of_spans(*TOKENS, *COSTS, "reasoning_tokens cache_write_1h_tokens"),
    **_of_spans("purpose api response_model response_id thinking_level estimated ttft_ms"),
    **_of_spans("http_status error_kind error output output_bytes"),
    **_of_spans("tie fingerprint pool summed_at stands_for known_tokens"),
    "share": WHOLE,
    # Differs between two calls that are alike in all else.
    "told_apart_by": TEXT,
}
TOOLS: Columns = {
    **_IN_A_PROMPT,
    **_of_spans("turn tool call_id parent_call_id incomplete estimated"),
    **_of_spans("intent input output input_bytes output_bytes"),
    **{name: events.TOOL[name] for name in ("position", "suffix", "parent_suffix")},
}


class Rebuilt(NamedTuple):
    """A rebuilt batch, before its rows are given ids and become spans."""

    sessions: pl.DataFrame
    roots: pl.DataFrame
    prompts: pl.DataFrame
    turns: pl.DataFrame
    calls: pl.DataFrame
    tools: pl.DataFrame

    def as_declared(self) -> "Rebuilt":
        """Each table in just its declared columns."""
        return Rebuilt(*map(declared, self, (SESSIONS, ROOTS, PROMPTS, TURNS, CALLS, TOOLS)))
