"""Finds subagents in a tool result's `details`, which each extension shapes as it likes."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from replay.formats.jsonl import Parser
from replay.formats.session import Message, Usage
from replay.sources.headers import file_key

MAX_DEPTH = 12
#: Their details are most of all there are, and never tell of subagents.
PLAIN_TOOLS = frozenset(("read", "bash", "edit", "write", "grep", "find", "glob", "ls"))
#: Details with none of these need not be decoded.
_TELLTALES = (b'"agent', b'"subagentType"', b'"assistant"', b'"runId"', b'"sessionFile"')
_NAMES_AN_AGENT = ("agent", "agentId", "agentName", "subagentType", "sessionFile")
#: `provider/model:level`. It leaves the machine as a name, so it must look like one.
_MODEL = re.compile(
    r"(?:(?P<provider>[\w.-]+)/)?(?P<model>[\w./:@+-]{1,200}?)"
    r"(?::(?:off|minimal|low|medium|high|xhigh|max))?"
)
_AGENT = re.compile(r"[\w.:@-]{1,64}")
_ANYTHING = Parser(object)
_MESSAGE, _USAGE = Parser(Message), Parser(Usage)


class Child(NamedTuple):
    file: str | None
    provider: str | None
    model: str | None
    #: Its part of the result's usage. It may divide that, and is never added to it.
    usage: Usage | None
    run: str | None


class Name(NamedTuple):
    """What a result calls a subagent by: an id, a run, or its file's key."""

    name: str
    is_file: bool = False
    #: Of a file: the outermost run that it is part of, and the kind of agent.
    run: str | None = None
    agent: str | None = None


class Details:
    def __init__(self, raw: msgspec.Raw) -> None:
        self.names: list[Name] = []
        self.names_an_agent = False
        #: Whole replies, each with the number of the child that made it, if that is known.
        self.replies: list[tuple[int | None, Message]] = []
        self._found: list[Child] = []
        self._walk(_ANYTHING.one(raw), MAX_DEPTH, run=None, inside_a_child=False)

    @classmethod
    def of(cls, result: Message) -> "Details | None":
        text = bytes(result.details)
        return cls(result.details) if any(telltale in text for telltale in _TELLTALES) else None

    def children(self) -> Iterator[tuple[int, Child]]:
        """A workflow lists each child twice: with its usage, and with its model."""
        named = {child.run: child for child in self._found if child.run and child.model}
        some_have_usage = any(child.usage for child in self._found)
        for number, child in enumerate(self._found):
            if child.usage or not some_have_usage:
                other = child if child.model else named.get(child.run or "", child)
                yield number, child._replace(provider=other.provider, model=other.model)

    def _walk(self, node: object, depth: int, run: str | None, inside_a_child: bool) -> None:
        """Below a child with a file, only whole replies matter: the rest is that child's affair."""
        fields = node if isinstance(node, dict) else {}
        if fields.get("role") == "assistant":
            if (reply := _MESSAGE.one(msgspec.json.encode(fields))) and reply.usage:
                self.replies.append((None, reply))
            return
        text = {key: value for key, value in fields.items() if value and isinstance(value, str)}
        text = {} if inside_a_child else text
        run = run or text.get("runId")
        self.names += map(Name, filter(None, (text.get("runId"), text.get("agentId", "")[:8])))
        if file := "sessionFile" in text and file_key(text["sessionFile"]):
            agent = text.get("agent", "")
            self.names.append(Name(file, True, run, agent if _AGENT.fullmatch(agent) else None))
        children, replies = len(self._found), len(self.replies)
        for inner in _containers_in(node) if depth else ():
            self._walk(inner, depth - 1, run, inside_a_child or bool(file))
        if text.keys() & _NAMES_AN_AGENT:
            self.names_an_agent = True
            usage, named = _usage_in(fields), _MODEL.fullmatch(text.get("model", ""))
            if (file or usage or named) and len(self._found) == children:
                provider, model = named.groups() if named else (None, None)
                self._found.append(Child(file or None, provider, model, usage, text.get("runId")))
                self.replies[replies:] = [(children, r) for _, r in self.replies[replies:]]


def _containers_in(node: object) -> Iterator[object]:
    values = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return (value for value in values if isinstance(value, dict | list))


def _usage_in(node: dict[str, Any]) -> Usage | None:
    """None for one with no tokens. A child's cost is one number."""
    if not isinstance(stated := node.get("usage"), dict):
        return None
    if not isinstance(cost := stated.get("cost"), dict):
        stated = stated | {"cost": {"total": cost}}
    usage = _USAGE.one(msgspec.json.encode(stated))
    counts = usage and (usage.input, usage.output, usage.cache_read, usage.cache_write)
    return usage if counts and any(counts) else None
