"""Small invented session files."""

import json
import uuid
from datetime import UTC, datetime

START = 1_790_000_000_000
MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000


def iso(time):
    return f"{datetime.fromtimestamp(time // 1000, UTC):%Y-%m-%dT%H:%M:%S}.{time % 1000:03}Z"


class Session:
    def __init__(self, number=1, start=START, cwd="/home/dev/shop", agent="pi", **header):
        self.id = str(uuid.UUID(int=number))
        self.now, self.cwd, self.agent = start, cwd, agent
        self.name = f"{iso(start).replace(':', '-').replace('.', '-')}_{self.id}.jsonl"
        self.entries = [{"type": "title", "v": 1, "title": ""}] if agent == "omp" else []
        self.entries.append(
            {"type": "session", "version": 3, "id": self.id, "timestamp": iso(start), "cwd": cwd}
            | header
        )

    def wait(self, milliseconds):
        self.now += milliseconds
        return self

    def entry(self, type_, **fields):
        entry_id = f"{self.id[-4:]}{len(self.entries):04x}"
        self.entries.append({"type": type_, "id": entry_id, "timestamp": iso(self.now), **fields})
        return self

    def user(self, text="question", **fields):
        message = {"role": "user", "content": text, "timestamp": self.wait(1000).now}
        return self.entry("message", message=message | fields)

    def reply(self, tokens=100, tools=(), text="answer", cost=None, **fields):
        calls = [
            {"type": "toolCall", "id": f"call_{index}", "name": name, "arguments": {"n": index}}
            for index, name in enumerate(tools)
        ]
        cost = tokens / 1000 if cost is None else cost
        message = {
            "role": "assistant",
            "content": [{"type": "text", "text": text}, *calls],
            "provider": "acme",
            "model": "large",
            "usage": {"input": 0, "output": tokens, "cost": {"total": cost}},
            "stopReason": "toolUse" if tools else "stop",
            "timestamp": self.wait(10).now,
        }
        return self.wait(500).entry("message", message=message | fields)

    def failure(self, message="503 overloaded", **fields):
        return self.reply(0, stopReason="error", errorMessage=message, **fields)

    def result(self, index=0, text="output", **fields):
        message = {
            "role": "toolResult",
            "toolCallId": f"call_{index}",
            "content": [{"type": "text", "text": text}],
            "timestamp": self.wait(100).now,
        }
        return self.entry("message", message=message | fields)

    def prompt(self, tokens=100):
        """Six spans, and twice the tokens."""
        return self.user().reply(tokens, ["read"]).result().reply(tokens)

    def fork(self, number):
        parent = f"/elsewhere/{self.name}"
        child = Session(number, self.wait(1000).now, self.cwd, self.agent, parentSession=parent)
        child.entries += self.entries[len(child.entries) :]
        return child

    @property
    def replies(self):
        messages = (entry.get("message", {}) for entry in self.entries)
        return [message for message in messages if message.get("role") == "assistant"]

    def lines(self):
        return [json.dumps(entry, separators=(",", ":")).encode() + b"\n" for entry in self.entries]

    def write(self, folder, name=None):
        folder.mkdir(parents=True, exist_ok=True)
        (path := folder / (name or self.name)).write_bytes(b"".join(self.lines()))
        return path


def write_long(folder, prompts, number=9999):
    """It has a root, and six spans a prompt. Returns its tokens."""
    session = Session(number)
    for _ in range(prompts):
        session.prompt(10)
    session.write(folder)
    return 20 * prompts


def write_many(folder, count, apart=HOUR):
    """Each has 7 spans. Returns their tokens."""
    for number in range(1, count + 1):
        Session(number, START - number * apart).prompt(number).write(folder)
    return count * (count + 1)
