"""Turns one copy of a session into events. Session files and recordings both feed it."""

from array import array
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec

from replay.agents import AGENTS, PI, Agent
from replay.formats.jsonl import Parser
from replay.formats.session import Block, Cost, Entry, Message, TaskDetails, Usage, milliseconds
from replay.model.error_kinds import error_kind
from replay.model.events import Event, Session, SideCall, Step, Tool, Unmetered
from replay.model.identity import call_tie, session_key, trace_id
from replay.sources.places import place_of

Call = TypeVar("Call", bound=Step)
#: Lets content through the privacy gate. Without one, no content is kept.
Keep = Callable[[str], str] | None

MAX_STALE_CALLS = 64
_NO_USAGE, _NO_COST = Usage(), Cost()
_TASK = Parser(TaskDetails)
_ARGUMENTS = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Transcript:
    def __init__(self, header: Entry, path: str | None, keep: Keep) -> None:
        self.session = _session(header, path)
        self.steps: list[Step] = []
        self.tools: list[Tool] = []
        self.side_calls: list[SideCall] = []
        self.unmetered: list[Unmetered] = []
        self.call_ties = array("q")
        self.agent: Agent = PI
        self.keep = keep
        self.session.workdir = self._content(header.cwd)
        self.last_reply: Step | None = None
        self.cued: int | None = None
        #: The provider and model that a call naming none is taken to have used.
        self.model: tuple[str | None, str | None] = (None, None)
        #: Calls without a result, the newest reply's first.
        self.unanswered: list[Tool] = []
        self._nested: dict[tuple[int, str], Tool] = {}
        self._early_starts: dict[str | None, int] = {}
        self._input_stamps: dict[object, int] = {}
        self._reply_stamps: dict[object, int] = {}
        self._side_stamps: dict[object, int] = {}

    @property
    def last_step(self) -> Step | None:
        return self.steps[-1] if self.steps else None

    def events(self) -> tuple[Sequence[Event], ...]:
        """In the order of `events.KINDS`."""
        self.session.agent = self.agent.name
        return [self.session], self.steps, self.tools, self.side_calls, self.unmetered

    def be(self, agent: str | None) -> None:
        self.agent = AGENTS.get(agent or "", self.agent)

    def add_message(self, message: Message, written: int) -> Step | None:
        role = message.role
        if role == "assistant":
            return self._add_reply(message, written)
        if role == "toolResult":
            self._add_result(message, written)
        elif role == "user":
            return self._add_input(message, written)
        elif role in ("custom", "hookMessage", "developer"):
            self.cued = self.cued or written
        return None

    def add_usage_entry(self, entry: Entry, written: int, started: int | None = None) -> None:
        """An entry that is no message, and may have been billed."""
        if entry.usage:
            purpose = entry.purpose or entry.kind or entry.type or "usage"
            call = self._add_side_call(purpose, entry.usage, written, written)
            call.started, call.api = started, entry.api
            if entry.model:
                call.provider, call.model = entry.provider, entry.model
        elif entry.type == "compaction" and not (entry.from_hook or entry.from_extension):
            self.unmetered.append(Unmetered(written, 0, written))

    def start_tool(self, call_id: str | None, time: int) -> None:
        for tool in self.unanswered:
            if tool.call_id == call_id and not tool.started and self._is_current(tool):
                tool.started = time
                return
        self._early_starts[call_id] = time  # omp 18.2 notes a start before the reply

    def nested_tool(self, top: Tool, call: Block) -> Tool:
        """The call below `top` with the id `<top's id>/n/m`, added if it is new."""
        suffix = (call.id or f"/{len(self.tools)}").removeprefix(top.call_id or "") or "/"
        if (id(top), suffix) not in self._nested:
            above = suffix.rpartition("/")[0]
            tool = self._nested[id(top), suffix] = self._add_tool(top, top.position, call)
            tool.suffix = suffix
            tool.parent_suffix = above if (id(top), above) in self._nested else ""
        return self._nested[id(top), suffix]

    def describe_result(self, tool: Tool, result: Message) -> None:
        tool.failed = bool(result.is_error)
        if result.duration_ms is not None:
            tool.duration = round(result.duration_ms)
        if not result.pruned_at:  # else the text is omp's placeholder
            tool.size, tool.text = self._text(result)

    def _is_current(self, tool: Tool) -> bool:
        return self.last_step is not None and tool.stamp == self.last_step.stamp

    def _add_input(self, message: Message, written: int) -> Step:
        stamp = message.timestamp or written
        occurrence = _occurrence(self._input_stamps, stamp)
        step = Step(stamp, occurrence, written, len(self.steps), False, *self._text(message))
        step.steering = message.steering
        self.steps.append(step)
        return step

    def _add_reply(self, message: Message, written: int) -> Step:
        stamp = message.timestamp or written
        if message.model:
            self.model = message.provider, message.model
        reply = self._call(Step, stamp, _occurrence(self._reply_stamps, stamp), written, message)
        duration = message.duration if message.duration_ms is None else message.duration_ms
        if duration is not None and not reply.ended:
            reply.ended = stamp + round(duration)
        if self.cued:
            reply.cued, self.cued = self.cued, None
        if message.ttft is not None:
            reply.ttft_ms = round(message.ttft)
        if message.retry_recovery:
            reply.retried = True
        if message.stop_reason == "error":
            reply.http_status = status = message.error_status
            reply.error_kind = message.error_kind or error_kind(message.error_message, status)
            reply.error = self._content(message.error_message)
        calls: list[Tool] = []
        if type(message.content) is tuple:
            for block in message.content:
                if block.type == "toolCall":
                    calls.append(self._add_tool(reply, len(calls), block))
        reply.tool_count = len(calls)
        if self._early_starts:
            for tool in calls:
                tool.started = self._early_starts.get(tool.call_id)
            self._early_starts.clear()
        self.unanswered = calls + self.unanswered[:MAX_STALE_CALLS] if self.unanswered else calls
        self.steps.append(reply)
        self.last_reply = reply
        return reply

    def _add_tool(self, under: Event, position: int, call: Block) -> Tool:
        arguments: bytes | msgspec.Raw = call.arguments
        if self.agent.intent_argument and arguments:
            arguments = _without(arguments, self.agent.intent_argument)
        size = call.arguments_bytes or len(arguments) or None
        tool = Tool(
            under.stamp, under.occurrence, under.written, position, call.name, call.id, size
        )
        if self.keep:
            tool.arguments = self._content(call.text or bytes(arguments).decode(errors="replace"))
            tool.intent = self._content(call.intent)
        self.tools.append(tool)
        return tool

    def _add_result(self, message: Message, written: int) -> None:
        stamp = message.timestamp or written
        if message.usage:  # stamped by its message, as a recording cannot know the entry's time
            self._add_side_call("tool", message.usage, stamp, written)
        call_id = message.tool_call_id
        for tool in self.unanswered:
            if tool.call_id == call_id or call_id is None or tool.call_id is None:
                self.unanswered.remove(tool)
                break
        else:
            return
        tool.answered, tool.answer_written = stamp, written
        self.describe_result(tool, message)
        if tool.tool == "task" and (task := _TASK.one(message.details)):
            tool.spawned = [child.id for child in task.results + task.progress if child.id] or None
        if message.nested_calls:
            for call in message.nested_calls.calls:
                nested = self.nested_tool(tool, call)
                if nested.failed is None and call.status != "unfinished":
                    nested.failed = call.status == "error"
                    nested.duration = round(call.duration_ms or 0)
                    nested.text = self._content(call.error)

    def _add_side_call(self, purpose: str, usage: Usage, stamp: int, written: int) -> SideCall:
        occurrence = _occurrence(self._side_stamps, (stamp, purpose))
        call = self._call(SideCall, stamp, occurrence, written, Message(usage=usage))
        call.purpose, call.size = purpose, None
        self.side_calls.append(call)
        return call

    def _call(
        self, kind: type[Call], stamp: int, occurrence: int, written: int, message: Message
    ) -> Call:
        usage = message.usage or _NO_USAGE
        cost = usage.cost or _NO_COST
        total = cost.total
        if total is None:
            total = sum(filter(None, (cost.input, cost.output, cost.cache_read, cost.cache_write)))
        size, text = self._text(message)
        provider, model = self.model
        inputs, outputs = usage.input or 0, usage.output or 0
        reads, writes = usage.cache_read or 0, usage.cache_write or 0
        if tokens := inputs + reads + writes + outputs:
            self.call_ties.append(call_tie(stamp, tokens))
        # By position, in the order of the fields: this runs once for every call ever made.
        return kind(
            stamp, occurrence, written, len(self.steps), True, size, text, provider, model,
            inputs, reads, writes, outputs, usage.reasoning_tokens or usage.reasoning,
            total, cost.input, cost.output, cost.cache_read, cost.cache_write,
            message.api, message.stop_reason, message.response_model, message.response_id,
            message.thinking_level, None, message.completed_at,
        )  # fmt: skip

    def _text(self, message: Message) -> tuple[int, str | None]:
        """The UTF-8 size of a message's text blocks, and their text if content is kept."""
        content = message.content
        if type(content) is tuple:
            text = None
            for block in content:
                if block.type == "text" and block.text is not None:
                    text = block.text if text is None else f"{text}\n{block.text}"
        else:
            text = content  # type: ignore[assignment]
        if not text:
            return message.text_bytes or 0, None
        size = message.text_bytes or len(text if text.isascii() else text.encode())
        return size, self.keep(text) if self.keep else None

    def _content(self, text: str | None) -> str | None:
        return self.keep(text) if self.keep and text else None


def _occurrence(counts: dict[object, int], key: object) -> int:
    count = counts[key] = counts.get(key, -1) + 1
    return count


def _without(arguments: bytes | msgspec.Raw, key: str) -> bytes | msgspec.Raw:
    try:
        fields = _ARGUMENTS.decode(arguments)
    except ValueError:
        return arguments
    return msgspec.json.encode(fields) if fields.pop(key, None) else arguments


def _session(header: Entry, path: str | None) -> Session:
    session_id, cwd = header.id or "", header.cwd
    key = session_key(session_id, cwd)
    session = Session(milliseconds(header.timestamp) or 0)
    session.session_id, session.key, session.trace_id = session_id, key, trace_id(key)
    session.cwd = cwd or None
    place, parent = place_of(path or session_id), None
    session.place = place.key(cwd)
    if place.below:
        parent = place.parent()
        session.subagent = True
        session.agent_id, session.agent_depth = place.below[-1], len(place.below)
        session.agent_parent = parent.below[-1] if parent.below else "Main"
    if named := header.parent_session or header.branched_from:
        parent = place_of(named)
        session.forked = True
    if parent and parent.key(cwd) != key:
        session.parent_place, session.parent_session_id = parent.key(cwd), parent.session_id
    return session
