"""Pulls decoded entries apart into columns. It applies no rule: that is for `normalize`.

This loop sees every line ever written, so each hot column is one plain comprehension.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from replay.agents import Agent
from replay.formats.jsonl import Parser
from replay.formats.session import (
    Block,
    Cost,
    Entry,
    Marker,
    Message,
    NestedCall,
    TaskDetails,
    Usage,
    milliseconds,
)
from replay.model.entries import SCHEMAS, Entries
from replay.model.error_kinds import MAX_ERROR_TEXT
from replay.sources.charges import Charge, charge_of_entry, charges_of_result
from replay.sources.content import Keep
from replay.sources.details import PLAIN_TOOLS, Details, Name
from replay.sources.headers import agent_id_in
from replay.sources.table import Table

#: Takes a session's trace id.
KeepFor = Callable[[str], Keep]

_NO_USAGE = Usage(cost=Cost())
_MARKER, _TASK = Parser(Marker), Parser(TaskDetails)
_ARGUMENTS = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Puller:
    """Gathers the entries of many copies, one copy after another."""

    def __init__(self) -> None:
        self.tables = {name: Table(schema) for name, schema in SCHEMAS.items()}
        self.headers: list[dict[str, Any]] = []
        self.keep: Keep = None

    @property
    def next_line(self) -> int:
        return self.tables["lines"].height

    def begin_copy(self, header: dict[str, Any], keep: KeepFor) -> None:
        self.keep, copy = keep(header["trace_id"]), len(self.headers)
        header |= {"copy": copy, "workdir": self._content(header["cwd"])}
        self.headers.append(header)
        self.tables["lines"].add_row(copy=copy, type="session", seconds=header["stamp"] / 1000)

    def entries(self) -> Entries:
        for header in self.headers:
            self.tables["headers"].add_row(**header)
        return Entries(**{name: table.frame() for name, table in self.tables.items()})

    def add(self, entries: Sequence[Entry], seconds: list[float | None], agent: Agent) -> None:
        messages = [e.message if e.type in ("message", None) else None for e in entries]
        roles = [message and message.role for message in messages]
        steps: dict[int, Any] = {}
        results: dict[int, Any] = {}
        for line, (entry, role) in enumerate(zip(entries, roles, strict=True), self.next_line):
            if role in ("assistant", "user"):
                steps[line] = entry.message
            elif role == "toolResult":
                results[line] = entry.message
            elif role is None:
                self._add_other(line, entry)
        self.tables["lines"].add(
            copy=[len(self.headers) - 1] * len(entries),
            type=[e.custom_type if e.type == "custom" else e.type for e in entries],
            role=roles,
            id=[entry.id for entry in entries],
            seconds=seconds,
            stamp=[message and message.timestamp for message in messages],
        )
        self._add_messages(steps)
        self._add_tool_calls(steps, agent)
        self.add_results(results)

    def _add_messages(self, by_line: dict[int, Message]) -> None:
        messages = list(by_line.values())
        self.tables["messages"].add(
            line=list(by_line),
            **self._texts(messages),
            **_usage_columns([m.usage or _NO_USAGE for m in messages]),
            steering=[m.steering for m in messages],
            provider=[m.provider for m in messages],
            model=[m.model for m in messages],
            api=[m.api for m in messages],
            stop_reason=[m.stop_reason for m in messages],
            stop_detail=[m.stop_details and m.stop_details.type for m in messages],
            response_model=[m.response_model for m in messages],
            response_id=[m.response_id for m in messages],
            thinking_level=[m.thinking_level for m in messages],
            ended=[m.completed_at for m in messages],
            duration=[m.duration if m.duration_ms is None else m.duration_ms for m in messages],
            ttft=[m.ttft for m in messages],
            retried=[m.retry_recovery and True for m in messages],
            http_status=[m.error_status for m in messages],
            error_kind=[m.error_kind for m in messages],
            error_text=[m.error_message and m.error_message[:MAX_ERROR_TEXT] for m in messages],
            **self._contents(error=(m.error_message for m in messages)),
        )

    def _add_tool_calls(self, by_line: dict[int, Message], agent: Agent) -> None:
        found = [
            (line, block)
            for line, message in by_line.items()
            if type(message.content) is tuple and message.role == "assistant"
            for block in message.content
            if block.type == "toolCall"
        ]
        self.tables["tool_calls"].add(
            line=[line for line, _ in found],
            **self.call_columns([call for _, call in found], agent.intent_argument),
        )

    def call_columns(self, calls: Sequence[Block], intent: str | None = None) -> dict[str, Any]:
        arguments = [_without(c.arguments, intent) if intent else c.arguments for c in calls]
        given = list(zip(calls, arguments, strict=True))
        return {
            "call_id": [call.id for call in calls],
            "tool": [call.name for call in calls],
            "input_size": [call.arguments_bytes or len(raw) or None for call, raw in given],
            **self._contents(
                arguments=(call.text or bytes(raw).decode(errors="replace") for call, raw in given),
                intent=(call.intent for call in calls),
            ),
        }

    def add_results(self, by_line: dict[int, Message]) -> None:
        results = list(by_line.values())
        self.tables["results"].add(
            line=list(by_line),
            **self._texts(results),
            call_id=[result.tool_call_id for result in results],
            failed=[result.is_error or False for result in results],
            duration=[result.duration_ms for result in results],
            pruned=[result.pruned_at is not None for result in results],
        )
        for line, result in by_line.items():
            if result.nested_calls:
                self._add_nested_calls(line, result.nested_calls.calls)
            if result.usage or result.tool_name not in PLAIN_TOOLS:
                self._add_delegation(line, result)

    def _add_nested_calls(self, line: int, calls: Sequence[NestedCall]) -> None:
        self.tables["nested_calls"].add(
            line=[line] * len(calls),
            **self.call_columns(calls),
            status=[call.status for call in calls],
            duration=[call.duration_ms for call in calls],
            **self._contents(text=(call.error for call in calls)),
        )

    def _add_delegation(self, line: int, result: Message) -> None:
        """Adds the subagents that a result tells of, and the usage that it states."""
        details = Details(result.details)
        names = details.names
        if result.tool_name == "task" and (task := _TASK.one(result.details)):
            names += [Name(child.id) for child in task.results + task.progress if child.id]
        for name in names:
            self.tables["children"].add_row(line=line, **name._asdict())
        if details.names_an_agent or details.replies:
            self.tables["children"].add_row(line=line)
        for charge in charges_of_result(result, details):
            self._add_charge(line, charge)

    def _add_other(self, line: int, entry: Entry) -> None:
        note = self.tables["notes"].add_row
        match entry.type:
            case "custom" if entry.custom_type == "tool_execution_start":
                marker = _MARKER.one(entry.data) or Marker()
                started = milliseconds(marker.started_at)
                self.tables["tool_starts"].add(
                    line=[line], call_id=[marker.tool_call_id], started=[started]
                )
            case "custom" if entry.custom_type == "session_exit":
                marker = _MARKER.one(entry.data) or Marker()
                note(line=line, at_work=bool(marker.pending_tool_calls))
            case "model_change" if entry.model_id:
                note(line=line, provider=entry.provider, model=entry.model_id)
            case "model_change" if entry.model:
                provider, _, model = entry.model.partition("/")
                note(line=line, provider=provider if model else None, model=model or provider)
            case "context_edit":
                note(line=line, target_id=entry.target_id)
            case "session_info":
                self.name_session(entry.name)
            case "session_init":
                self.headers[-1] |= {"subagent": True, "agent_name": entry.agent}
            case "compaction" | "branch_summary" | "usage" | "model_usage":
                if charge := charge_of_entry(entry):
                    self._add_charge(line, charge)
                if entry.type == "compaction" and not entry.usage:
                    by_extension = bool(entry.from_hook or entry.from_extension)
                    note(line=line, method=entry.method, by_extension=by_extension)

    def name_session(self, name: str | None) -> None:
        header = self.headers[-1]
        header["text"] = self._content(name)
        if header.get("forked") and (agent_id := agent_id_in(name)):
            header |= {"subagent": True, "agent_id": agent_id}

    def _add_charge(self, line: int, charge: Charge) -> None:
        columns = {name: [cell] for name, cell in charge.cells.items()}
        self.tables["charges"].add(line=[line], **_usage_columns([charge.usage]), **columns)

    def _texts(self, messages: list[Message]) -> dict[str, Any]:
        """The UTF-8 size of each message's text blocks, and their text if content is kept."""
        texts = list(map(text_of, messages))
        sizes = [
            message.text_bytes or len(text if text.isascii() else text.encode())
            for message, text in zip(messages, texts, strict=True)
        ]
        return {"size": sizes, **self._contents(text=texts)}

    def _contents(self, **columns: Iterable[str | None]) -> dict[str, list[str | None]]:
        if not self.keep:
            return {}
        return {name: list(map(self._content, texts)) for name, texts in columns.items()}

    def _content(self, text: str | None) -> str | None:
        return self.keep(text) if self.keep and text else None


def text_of(message: Message) -> str:
    content = message.content
    if not isinstance(content, tuple):
        return content or ""
    text = None
    for block in content:
        if block.type == "text" and block.text is not None:
            text = block.text if text is None else f"{text}\n{block.text}"
    return text or ""


def _usage_columns(usages: list[Usage]) -> dict[str, Any]:
    costs = [u.cost if isinstance(u.cost, Cost) else Cost(total=u.cost) for u in usages]
    beside = [usage.orchestration for usage in usages]
    return {
        "uncached_input_tokens": [usage.input for usage in usages],
        "output_tokens": [usage.output for usage in usages],
        "cache_read_tokens": [usage.cache_read for usage in usages],
        "cache_write_tokens": [usage.cache_write for usage in usages],
        "cache_write_1h_tokens": [u.cttl.one_hour if u.cttl else u.cache_write_1h for u in usages],
        "reasoning_tokens": [usage.reasoning_tokens or usage.reasoning for usage in usages],
        "stated_total": [usage.total_tokens or None for usage in usages],
        "orchestration_input": [more and more.input for more in beside],
        "orchestration_cache_read": [more and more.cache_read for more in beside],
        "orchestration_output": [more and more.output for more in beside],
        "cost_from_provider": [cost.total_from_provider for cost in costs],
        "cost": [cost.total for cost in costs],
        "cost_input": [cost.input for cost in costs],
        "cost_output": [cost.output for cost in costs],
        "cost_cache_read": [cost.cache_read for cost in costs],
        "cost_cache_write": [cost.cache_write for cost in costs],
    }


def _without(arguments: msgspec.Raw, key: str) -> bytes | msgspec.Raw:
    try:
        fields = _ARGUMENTS.decode(arguments)
    except ValueError:
        return arguments
    return msgspec.json.encode(fields) if fields.pop(key, None) else arguments
