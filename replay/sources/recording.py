"""Reads a recording's raw events into a transcript."""

from collections.abc import Iterable

from replay.formats.recording import FORMAT, PAYLOAD, Payload, RawEvent, check_format
from replay.formats.session import Block, Entry, Message, milliseconds
from replay.model.events import Step, Tool
from replay.sources.transcript import Keep, Transcript


def read_recording(events: Iterable[RawEvent], keep: Keep, found: list[Transcript]) -> None:
    reader = None
    for event in events:
        data = PAYLOAD.one(event.data) or Payload()
        if reader:
            reader.read(event, data)
        elif event.type == "recording" and data.header:
            reader = _Reader(event, data, keep)
            found.append(reader.transcript)


class _Reader:
    """Notes on each message what the events around it show: boundaries, times and signals."""

    def __init__(self, first: RawEvent, data: Payload, keep: Keep) -> None:
        check_format(data.format or FORMAT)
        self.transcript = Transcript(data.header or Entry(), data.session_file, keep)
        self.transcript.be(data.agent)
        session = self.transcript.session
        session.stamp = session.stamp or first.time
        session.recorded, session.mode, session.version = True, data.mode, data.version
        if who := data.identity:
            session.subagent = who.kind == "sub" or session.subagent
            session.agent_id, session.agent_name = who.id, who.name
            session.agent_depth, session.agent_parent = who.depth, who.parent_id
        self._rename(data.text)
        self.seq = first.seq
        #: What the next message does: True opens a prompt, None leaves it to the file's rules.
        self.opens: bool | None = None
        #: This agent reports the end of a prompt, as Pi has since 0.80.
        self.settles = False
        self.retrying = False
        self.runs = 0
        self.run_started: int | None = None
        self.turn_started: int | None = None
        self.summary_started: int | None = None

    def read(self, event: RawEvent, data: Payload) -> None:
        if event.seq != self.seq + 1:  # a write failed, so a boundary may be missing
            self.opens, self.runs = None, 0
        self.seq = event.seq
        transcript, step, time = self.transcript, self.transcript.last_step, event.time
        if data.model:
            transcript.model = data.provider, data.model
        match event.type:
            case "session_start" | "session_switch" | "session_branch":
                self.opens = True
                transcript.session.start_reason = transcript.session.start_reason or data.reason
            case "session_info_changed":
                self._rename(data.text)
            case "agent_start":
                self.runs += 1
                self.run_started = time
                if not (self.opens or self.settles or self.retrying):
                    self.opens = None
            case "auto_retry_start":
                self.retrying = True
            case "turn_start":
                self.turn_started = time
            case "turn_end" if transcript.last_reply:
                transcript.last_reply.turn_ended = time
            case "message_end" if data.message:
                self._read_message(data.message, bool(data.signal_aborted), time)
            case "tool_execution_start" | "tool_execution_end" if data.call:
                self._read_tool_event(data.call, data, time)
            case "agent_end":
                self._end_run(step, data, time)
            case "agent_settled":
                self._settle(step, data)
            case "session_shutdown" if step:
                step.settled = step.exited = True
                if self.runs:
                    step.cut_off, step.run_ended = True, time
            case "session_before_compact" | "session_before_tree":
                self.summary_started = time
            case "session_compact" | "session_tree" if data.entry:
                written = milliseconds(data.entry.timestamp) or time
                transcript.add_usage_entry(data.entry, written, self.summary_started)
                self.summary_started = None

    def _rename(self, name: str | None) -> None:
        keep = self.transcript.keep
        self.transcript.session.text = keep(name) if keep and name else None

    def _read_message(self, message: Message, signalled: bool, time: int) -> None:
        previous = self.transcript.last_step
        step = self.transcript.add_message(message, time)
        if step is None:
            return
        step.opens, step.run_started = self.opens, self.run_started
        if step.is_reply:
            step.ended = step.ended or time
            step.started, self.turn_started = self.turn_started, None
            if signalled and step.stop_reason == "error":
                step.error_kind = "aborted"
            if previous and not (step.cued or self.opens):
                step.opens = False
        self.opens = False if self.runs else None  # the start of a run may have gone unseen
        self.run_started, self.retrying = None, False

    def _end_run(self, step: Step | None, data: Payload, time: int) -> None:
        self.runs = max(0, self.runs - 1)
        if step is None or self.runs:  # omp can start the next run before it ends this one
            return
        step.run_ended, step.cancelled = time, data.signal_aborted or None
        may_retry = step.stop_reason == "error"
        if not (self.settles or data.will_continue or may_retry):
            step.settled = self.opens = True

    def _settle(self, last: Step | None, data: Payload) -> None:
        if not self.settles:  # only now is it known that all steps so far were one prompt
            for step in self.transcript.steps:
                step.opens, step.settled = step.opens if step.position == 0 else False, None
        self.settles = self.opens = True
        self.runs = 0
        if last:
            last.settled, last.cancelled = True, data.aborted or last.cancelled

    def _read_tool_event(self, call: Block, data: Payload, time: int) -> None:
        result, transcript = data.message, self.transcript
        if data.parent_tool_call_id is not None:
            tool = self._nested_tool(call)
        elif result:
            running = (t for t in transcript.unanswered if t.call_id == call.id and not t.ended)
            tool = next(running, None)
        else:
            transcript.start_tool(call.id, time)
            return
        if tool and result:
            tool.ended = time
            transcript.describe_result(tool, result)
        elif tool:
            tool.started = time

    def _nested_tool(self, call: Block) -> Tool | None:
        for top in self.transcript.unanswered:
            if (call.id or "").startswith(f"{top.call_id}/"):
                return self.transcript.nested_tool(top, call)
        return None
