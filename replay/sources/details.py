"""Finds subagents in a tool result's `details`, which each extension shapes as it likes."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from replay.formats.jsonl import Parser
from replay.formats.session import Message, Usage
from replay.sources.headers import file_key

MAX_DEPTH = 12
#: Details with none of these say nothing of subagents, and most are such.
TELLTALES = (b'"agent', b'"subagentType"', b'"assistant"', b'"runId"', b'"sessionFile"')
_NAMES_AN_AGENT = ("agent", "agentId", "agentName", "subagentType", "sessionFile")
#: `provider/model:level`. It leaves the machine as a name, so it must look like one.
_MODEL = re.compile(
    r"(?:(?P<provider>[\w.-]+)/)?(?P<model>[\w./:@+-]{1,200}?)"
    r"(?::(?:off|minimal|low|medium|high|xhigh|max))?"
)
_ANYTHING: Parser[Any] = Parser(dict | list)  # type: ignore[arg-type]
_MESSAGE, _USAGE = Parser(Message), Parser(Usage)


class Child(NamedTuple):
    file: str | None
    provider: str | None
    model: str | None
    #: Its part of the result's usage. It may divide that, and is never added to it.
    usage: Usage | None


class Details:
    def __init__(self, raw: msgspec.Raw) -> None:
        self.children: list[Child] = []
        #: Whole replies, each with the number of the child that made it, if that is known.
        self.replies: list[tuple[int | None, Message]] = []
        #: All that it calls its subagents by: ids, runs and files.
        self.names: list[str] = []
        self.files: list[str] = []
        self.names_an_agent = False
        self._walk(_ANYTHING.one(raw), MAX_DEPTH, inside_a_child=False)

    def _walk(self, node: object, depth: int, inside_a_child: bool) -> None:
        """Below a child with a file, only whole replies matter: the rest is that child's affair."""
        fields = node if isinstance(node, dict) else {}
        if fields.get("role") == "assistant":
            if (reply := _MESSAGE.one(msgspec.json.encode(fields))) and reply.usage:
                self.replies.append((None, reply))
            return
        text = {key: value for key, value in fields.items() if value and isinstance(value, str)}
        text = {} if inside_a_child else text
        file = file_key(text["sessionFile"]) if "sessionFile" in text else None
        self.files += [file] if file else []
        self.names += filter(None, (file, text.get("runId"), text.get("agentId", "")[:8]))
        children, replies = len(self.children), len(self.replies)
        for inner in _containers_in(node) if depth else ():
            self._walk(inner, depth - 1, inside_a_child or bool(file))
        if text.keys() & _NAMES_AN_AGENT:
            self.names_an_agent = True
            usage, named = _usage_in(fields), _MODEL.fullmatch(text.get("model", ""))
            if (file or usage or named) and len(self.children) == children:
                provider, model = named.groups() if named else (None, None)
                self.children.append(Child(file, provider, model, usage))
                self.replies[replies:] = [(children, r) for _, r in self.replies[replies:]]


def _containers_in(node: object) -> Iterator[object]:
    values = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return (value for value in values if isinstance(value, dict | list))


def _usage_in(node: dict[str, Any]) -> Usage | None:
    """A child's cost is one number."""
    if not isinstance(stated := node.get("usage"), dict):
        return None
    if not isinstance(cost := stated.get("cost"), dict):
        stated = stated | {"cost": {"total": cost}}
    return _USAGE.one(msgspec.json.encode(stated))
