"""The agents' own JSON, as far as we read it. The recorder writes messages in the same shape."""

from datetime import UTC, datetime
from typing import Annotated

from msgspec import Meta, Raw, Struct, field

#: The year 2109. Later times are junk, and would overflow OTLP's nanoseconds soon after.
MAX_TIME = 2**42
Time = Annotated[int, Meta(gt=0, lt=MAX_TIME)]
IsoTime = Annotated[datetime, Meta(tz=True)]
Count = Annotated[int, Meta(ge=0, lt=2**40)]
Amount = Annotated[float, Meta(ge=0, le=1e10)]
ABSENT = Raw()
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def milliseconds(moment: datetime | None) -> int | None:
    if moment is None:
        return None
    since = moment - _EPOCH  # twice as fast as `timestamp`
    time = (since.days * 86_400 + since.seconds) * 1000 + since.microseconds // 1000
    return time if 0 < time < MAX_TIME else None


class Shape(Struct, rename="camel", gc=False):
    pass


class Cost(Shape):
    input: Amount | None = None
    output: Amount | None = None
    cache_read: Amount | None = None
    cache_write: Amount | None = None
    total: Amount | None = None
    total_from_provider: bool | None = None


class Orchestration(Shape):
    input: Count | None = None
    output: Count | None = None
    cache_read: Count | None = None


class CacheLifetimes(Shape):
    one_hour: Count | None = field(default=None, name="ephemeral1h")


class Usage(Shape):
    input: Count | None = None
    output: Count | None = None
    cache_read: Count | None = None
    cache_write: Count | None = None
    reasoning: Count | None = None
    total_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    orchestration: Orchestration | None = None
    #: Some extensions state the total alone.
    cost: Cost | Amount | None = None
    #: Of the cache writes, those that last an hour: as Pi states them, and as omp does.
    cache_write_1h: Count | None = field(default=None, name="cacheWrite1h")
    cttl: CacheLifetimes | None = None


class ProviderUsage(Shape):
    """Usage in OpenAI's or Google's own shape, as omp passes it on."""

    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cached_input_tokens: Count | None = None
    responses_input: Count | None = field(default=None, name="input_tokens")
    responses_output: Count | None = field(default=None, name="output_tokens")
    gemini_input: Count | None = field(default=None, name="promptTokenCount")
    gemini_output: Count | None = field(default=None, name="candidatesTokenCount")
    gemini_total: Count | None = field(default=None, name="totalTokenCount")


class ServerCompaction(Shape):
    used_tokens: Count | None = None
    usage: ProviderUsage | None = None


class PreservedData(Shape):
    openai_remote_compaction: ServerCompaction | None = None
    anthropic_compaction: ServerCompaction | None = None


class StopDetails(Shape):
    type: str | None = None


class Block(Shape):
    type: str | None = None
    #: In a recording, also a tool call's arguments as JSON text.
    text: str | None = None
    id: str | None = None
    name: str | None = None
    arguments: Raw = ABSENT
    arguments_bytes: Count | None = None
    intent: str | None = None


class NestedCall(Block):
    status: str | None = None
    duration_ms: Amount | None = None
    error: str | None = None


class NestedCalls(Shape):
    calls: tuple[NestedCall, ...] = ()


class Message(Shape):
    role: str | None = None
    content: str | tuple[Block, ...] | None = None
    timestamp: Time | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None
    is_error: bool | None = None
    details: Raw = ABSENT
    api: str | None = None
    provider: str | None = None
    model: str | None = None
    usage: Usage | None = None
    stop_reason: str | None = None
    stop_details: StopDetails | None = None
    response_id: str | None = None
    response_model: str | None = None
    thinking_level: str | None = None
    duration_ms: Amount | None = None
    duration: Amount | None = None
    completed_at: Time | None = None
    ttft: Amount | None = None
    error_message: str | None = None
    error_status: Count | None = None
    retry_recovery: Shape | None = None
    attribution: str | None = None
    steering: bool | None = None
    pruned_at: Time | None = None
    nested_calls: NestedCalls | None = None
    # The recorder's stand-ins for what it leaves out.
    text_bytes: Count | None = None
    error_kind: str | None = None
    # Of the user's own shell command. They are only searched.
    command: str | None = None
    output: str | None = None


class Entry(Shape):
    """A line of a session file, of any type."""

    type: str | None = None
    id: str | None = None
    #: Unused, but the decoder is fastest when it finds each key next in line.
    parent_id: Raw = ABSENT
    timestamp: IsoTime | None = None
    message: Message | None = None
    version: Count | None = None
    v: Count | None = None
    cwd: str | None = None
    parent_session: str | None = None
    branched_from: str | None = None
    previous_session_files: tuple[str, ...] = ()
    provider: str | None = None
    model: str | None = None
    model_id: str | None = None
    api: str | None = None
    usage: Usage | None = None
    kind: str | None = None
    purpose: str | None = None
    name: str | None = None
    agent: str | None = None
    target_id: str | None = None
    stop_reason: str | None = None
    method: str | None = None
    preserve_data: PreservedData | None = None
    from_hook: bool | None = None
    from_extension: bool | None = None
    custom_type: str | None = None
    data: Raw = ABSENT
    #: omp's name for the session.
    title: str | None = None


class Marker(Shape):
    """The `data` of omp's own custom entries."""

    tool_call_id: str | None = None
    started_at: IsoTime | None = None
    pending_tool_calls: tuple[Shape, ...] = ()


class Subagent(Shape):
    id: str | None = None


class TaskDetails(Shape):
    """The `details` of omp's `task` tool, which name its subagents.

    The usage in here repeats the subagents' own files, and is never read.
    """

    results: tuple[Subagent, ...] = ()
    progress: tuple[Subagent, ...] = ()


class ImageDetails(Shape):
    """The `details` of omp's `generate_image`, whose call is billed and stated nowhere else."""

    provider: str | None = None
    model: str | None = None
    usage: ProviderUsage | None = None
