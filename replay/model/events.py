"""The events table: what session files and recordings are normalized into.

Each class is one kind of row, and the table's columns are the union of their fields. The rows of
one copy and kind stand together, in the source's order. Times are
epoch milliseconds. Whatever a source does not know is None, flags included, so that the copies of
an event merge field by field.
"""

from typing import Any, get_args

from msgspec import Struct, structs


class Event(Struct, gc=False, eq=False):
    #: The time that every copy of the event agrees on.
    stamp: int
    #: Tells apart the events of one kind that share a stamp.
    occurrence: int = 0
    #: When the entry was written, or the recorder saw it.
    written: int = 0


class Session(Event):
    """One copy's header."""

    session_id: str = ""
    key: str = ""
    trace_id: str = ""
    agent: str = ""
    cwd: str | None = None
    recorded: bool = False
    #: The key that other files use when they refer to this one by its path.
    place: str | None = None
    parent_place: str | None = None
    parent_session_id: str | None = None
    #: The header names the parent, so entries may have been inherited from it.
    forked: bool | None = None
    subagent: bool | None = None
    version: str | None = None
    mode: str | None = None
    start_reason: str | None = None
    agent_id: str | None = None
    agent_name: str | None = None
    agent_depth: int | None = None
    agent_parent: str | None = None
    #: Content: the working directory, for export, and the session's name.
    workdir: str | None = None
    text: str | None = None


class Step(Event):
    """A user message or a model's reply, with what was seen around it."""

    position: int = 0
    is_reply: bool = False
    size: int | None = None
    text: str | None = None
    provider: str | None = None
    model: str | None = None
    uncached_input_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost: float | None = None
    cost_input: float | None = None
    cost_output: float | None = None
    cost_cache_read: float | None = None
    cost_cache_write: float | None = None
    api: str | None = None
    stop_reason: str | None = None
    response_model: str | None = None
    response_id: str | None = None
    thinking_level: str | None = None
    tool_count: int | None = None
    ended: int | None = None
    ttft_ms: int | None = None
    http_status: int | None = None
    error_kind: str | None = None
    error: str | None = None
    steering: bool | None = None
    #: When a message that is not the user's (an extension's, a reminder) asked for this reply.
    cued: int | None = None
    retried: bool | None = None
    #: The recorder's word on whether a prompt begins here.
    opens: bool | None = None
    run_started: int | None = None
    started: int | None = None
    turn_ended: int | None = None
    run_ended: int | None = None
    #: The recorder saw the prompt end after this step.
    settled: bool | None = None
    cancelled: bool | None = None
    #: The agent's process ended after this step; `cut_off`, while it was at work.
    exited: bool | None = None
    cut_off: bool | None = None


class SideCall(Step):
    """A usage record that is no reply in the conversation."""

    purpose: str = ""


class Unmetered(Event):
    """A compaction, which is billed, with no usage record."""


class Tool(Event):
    """A call and its result. The stamp, occurrence and written time are its reply's."""

    position: int = 0
    tool: str | None = None
    call_id: str | None = None
    input_size: int | None = None
    #: None until there is a result.
    failed: bool | None = None
    size: int | None = None
    answered: int | None = None
    answer_written: int | None = None
    duration: int | None = None
    started: int | None = None
    ended: int | None = None
    #: `/n/m` of a nested call, and of the call above it.
    suffix: str = ""
    parent_suffix: str | None = None
    #: The subagents that it started.
    spawned: list[str] | None = None
    arguments: str | None = None
    intent: str | None = None
    text: str | None = None


KINDS: tuple[type[Event], ...] = (Session, Step, Tool, SideCall, Unmetered)
CONTENT_COLUMNS = ("text", "arguments", "intent", "error", "workdir")
#: Every column with its Python type.
COLUMNS: dict[str, Any] = {
    field.name: get_args(field.type)[0] if field.default is None else field.type
    for kind in KINDS
    for field in structs.fields(kind)
}
