"""The events table: what session files and recordings are normalized into.

Each row is of one `kind`, and belongs to one `copy`. The table's columns are the union of the
kinds'. The rows of one copy and kind are in the source's order. Times are epoch milliseconds.
Whatever a source does not know is null, flags included, so that copies merge field by field.

A rule that stops counting an event marks it `void`, and does not leave it out: the store would
keep an earlier reading's as something that the file has lost.
"""

import polars as pl

from replay.model.columns import FLAG, REAL, TEXT, WHOLE, Columns, typed
from replay.model.tokens import COSTS, TOKENS

EVENT: Columns = {
    # The time that every copy of the event agrees on.
    "stamp": WHOLE,
    # Tells apart the events of one kind that share a stamp.
    "occurrence": WHOLE,
    # When the entry was written, or the recorder saw it.
    "written": WHOLE,
    "void": FLAG,
}
#: One copy's header.
SESSION: Columns = {
    **EVENT,
    **typed(TEXT, "session_id key trace_id cwd"),
    # Null if no entry tells.
    "agent": TEXT,
    "recorded": FLAG,
    # The key that other files use when they refer to this one by its path.
    "place": TEXT,
    # The key that a tool's result names its file by.
    "file": TEXT,
    **typed(TEXT, "parent_place parent_session_id"),
    # Folders that it or its parent has worked in, as far as paths tell, with NUL between.
    "other_folders": TEXT,
    # The header names the parent, so entries may have been inherited from it.
    "forked": FLAG,
    "subagent": FLAG,
    **typed(TEXT, "version mode start_reason agent_id agent_name agent_parent"),
    "agent_depth": WHOLE,
    # Content: the working directory, for export, and the session's name.
    **typed(TEXT, "workdir text"),
}
_CALL: Columns = {
    **EVENT,
    # How many steps of its copy come before it.
    "position": WHOLE,
    "is_reply": FLAG,
    **typed(TEXT, "provider model api stop_reason response_id"),
    **dict.fromkeys((*TOKENS, "reasoning_tokens", "cache_write_1h_tokens"), WHOLE),
    **dict.fromkeys(COSTS, REAL),
    # Made of the counts as they were stated, and only here where those have been corrected.
    "fingerprint": pl.UInt64(),
    "tie": WHOLE,
    **typed(WHOLE, "started ended"),
}
#: A user's message or a model's reply, with what was seen around it.
STEP: Columns = {
    **_CALL,
    **typed(TEXT, "text response_model thinking_level error_kind error"),
    **typed(WHOLE, "size tool_count ttft_ms http_status"),
    **typed(FLAG, "steering retried"),
    # The provider broke its turn off, for the agent to ask again.
    "paused": FLAG,
    # When a message that is not the user's (an extension's, a reminder) asked for this reply.
    "cued": WHOLE,
    # The recorder's word on whether a prompt begins here.
    "opens": FLAG,
    # The git branch of the working directory.
    "local_branch": TEXT,
    **typed(WHOLE, "run_started turn_ended run_ended"),
    # The recorder saw the prompt end after this step.
    "settled": FLAG,
    "cancelled": FLAG,
    # The agent's process ended after this step; `cut_off`, while it was at work.
    **typed(FLAG, "exited cut_off"),
}
#: A usage record that is no reply in the conversation.
SIDE_CALL: Columns = {
    **_CALL,
    "purpose": TEXT,
    # It may repeat the calls of subagents.
    "is_summary": FLAG,
    # A subagent's whole reply, found in a result's details.
    "quoted": FLAG,
    # The file whose share, or whose reply, it is; else all that a summary's result names.
    "child_file": TEXT,
    "named_files": pl.List(TEXT),
    # Numbers the later shares of a summary that is divided among children.
    "share": WHOLE,
    # A summary's stamp. Rebuilding gives it to the calls that it covers too.
    "summed_at": WHOLE,
}
#: A call and its result. The stamp, occurrence and written time are its reply's.
TOOL: Columns = {
    **EVENT,
    # Among its reply's calls.
    "position": WHOLE,
    **typed(TEXT, "tool call_id arguments intent text"),
    # Null until there is a result.
    "failed": FLAG,
    **typed(WHOLE, "input_size size answered answer_written duration started ended"),
    # `/n/m` of a nested call, and of the call above it.
    **typed(TEXT, "suffix parent_suffix"),
    # What its result calls the subagents that it tells of.
    "spawned": pl.List(TEXT),
    # The files among those, each with the run that it is part of and its kind of agent.
    "child_files": pl.List(pl.Struct(typed(TEXT, "file run agent"))),
}
KINDS = {
    "Session": SESSION,
    "Step": STEP,
    "Tool": TOOL,
    "SideCall": SIDE_CALL,
    # A compaction, which is billed, with no usage record.
    "Unmetered": EVENT,
}
COLUMNS: Columns = {name: dtype for kind in KINDS.values() for name, dtype in kind.items()}
CONTENT_COLUMNS = ("text", "arguments", "intent", "error", "workdir")


def of_kind(events: pl.DataFrame, kind: str, *more: str) -> pl.DataFrame:
    """The events of a kind, in that kind's columns and any `more`."""
    return events[["copy", *KINDS[kind], *more]].filter(events["kind"] == kind)
