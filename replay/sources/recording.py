"""Reads a recording's raw events as the entries that a session file would have, and some more."""

from collections.abc import Iterable
from itertools import islice

from replay.agents import AGENTS, PI
from replay.formats.recording import FORMAT, PAYLOAD, Payload, RawEvent, check_format
from replay.formats.session import Entry, milliseconds
from replay.sources.headers import header_row
from replay.sources.puller import KeepFor, Puller

EVENTS_AT_A_TIME = 2000
_STARTS = ("session_start", "session_switch", "session_branch")
Seen = tuple[RawEvent, Payload]


def read_recording(events: Iterable[RawEvent], keep: KeepFor, puller: Puller) -> None:
    seen = ((event, PAYLOAD.one(event.data) or Payload()) for event in events)
    for first, data in seen:
        if first.type == "recording" and data.header:
            _begin(first, data, data.header, keep, puller)
            _pull([(first, data)], puller)
            while some := list(islice(seen, EVENTS_AT_A_TIME)):
                _pull(some, puller)


def _begin(first: RawEvent, data: Payload, header: Entry, keep: KeepFor, puller: Puller) -> None:
    check_format(data.format or FORMAT)
    row = header_row(header, data.session_file)
    row |= {"recorded": True, "mode": data.mode, "version": data.version}
    row |= {"stamp": row["stamp"] or first.time, "agent": AGENTS.get(data.agent or "", PI).name}
    if who := data.identity:
        row["subagent"] = who.kind == "sub" or row.get("subagent")
        row |= {"agent_id": who.id, "agent_name": who.name}
        row |= {"agent_depth": who.depth, "agent_parent": who.parent_id}
    puller.begin_copy(row, keep)


def _pull(seen: list[Seen], puller: Puller) -> None:
    lines = range(puller.next_line, puller.next_line + len(seen))
    entries = [as_entry(event, data) for event, data in seen]
    times = [milliseconds(e.timestamp) or s[0].time for e, s in zip(entries, seen, strict=True)]
    header = puller.headers[-1]
    puller.add(entries, [time / 1000 for time in times], AGENTS[header["agent"]])
    puller.tables["signals"].add(
        line=lines,
        event=[event.type for event, _ in seen],
        local_branch=[data.branch for _, data in seen],
        seq=[event.seq for event, _ in seen],
        time=[event.time for event, _ in seen],
        signal_aborted=[data.signal_aborted or False for _, data in seen],
        aborted=[data.aborted or False for _, data in seen],
        will_continue=[data.will_continue or False for _, data in seen],
    )
    ends = {}
    for line, (event, data) in zip(lines, seen, strict=True):
        if event.type in _STARTS:
            header["start_reason"] = header.get("start_reason") or data.reason
        elif event.type.startswith("tool_execution_") and (call := data.call):
            if data.parent_tool_call_id is not None:
                puller.tables["nested_calls"].add(line=[line], **puller.call_columns([call]))
            elif not data.message:
                puller.tables["tool_starts"].add(line=[line], call_id=[call.id])
            if data.message:
                data.message.tool_call_id, ends[line] = call.id, data.message
    puller.add_results(ends)


def as_entry(event: RawEvent, data: Payload) -> Entry:
    if data.entry:
        return data.entry
    if data.model:
        return Entry(type="model_change", provider=data.provider, model_id=data.model)
    match event.type:
        case "message_end":
            return Entry(type="message", message=data.message)
        case "recording" | "session_info_changed":
            return Entry(type="session_info", name=data.text)
    return Entry(type="event" if data.parent_tool_call_id is None else "nested_event")
