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
#: Keys, in any letter case, that name an agent and a session's file. The recorder gets them too.
AGENT_KEY = r"^(sub_?)?agent(s|_?id|_?name|_?type)?$"
FILE_KEY = r"^(child_?)?session_?(file|path)s?$"
_TELLTALE = re.compile(rb'gent|ession|"assistant"|"runId"')
#: `provider/model:level`. It leaves the machine as a name, so it must look like one.
_MODEL = re.compile(
    r"(?:(?P<provider>[\w.-]+)/)?(?P<model>[\w./:@+-]{1,200}?)"
    r"(?::(?:off|minimal|low|medium|high|xhigh|max))?"
)
_AGENT = re.compile(r"[\w.:@-]{1,64}")
_ANYTHING, _MESSAGE, _USAGE = Parser(object), Parser(Message), Parser(Usage)


class Child(NamedTuple):
    file: str | None
    provider: str | None
    model: str | None
    #: Its part of the result's usage. It may divide that, and is never added to it.
    usage: Usage | None
    #: The innermost run that it is part of.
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
        #: Whole replies, each with the file of the child that made it, if that is named.
        self.replies: list[tuple[str | None, Message]] = []
        self._found: list[Child] = []
        if _TELLTALE.search(raw):
            self._walk(_ANYTHING.one(raw), MAX_DEPTH, runs=(), file=None)

    def children(self) -> Iterator[Child]:
        """Yields the subagents that were found, with their usage and model where known.

        A workflow lists each child twice: with its usage, and with its model.
        """
        named = {child.run: child for child in self._found if child.run and child.model}
        with_usage = [child for child in self._found if child.usage]
        for child in with_usage or self._found:
            other = child if child.model else named.get(child.run or "", child)
            yield child._replace(provider=other.provider, model=other.model)

    def _walk(self, node: object, depth: int, runs: tuple[str, ...], file: str | None) -> None:
        """Collects names, children and whole replies from a JSON value, down to `depth`.

        Below a child's `file`, only whole replies matter: the rest is that child's affair.
        """
        fields = node if isinstance(node, dict) else {}
        if fields.get("role") == "assistant":
            if (reply := _MESSAGE.from_value(fields)) and reply.usage:
                self.replies.append((file, reply))
            return
        fields = {} if file else fields
        runs += tuple(_texts(fields.get("runId")))
        names_an_agent, files = self._note_names(fields, runs)
        own_file, found_before = files[0] if len(files) == 1 else None, len(self._found)
        for inner in _containers_in(node) if depth else ():
            self._walk(inner, depth - 1, runs, file or own_file)
        if names_an_agent and len(self._found) == found_before:
            self._note_child(fields, own_file, runs[-1] if runs else None)

    def _note_names(self, fields: dict[str, Any], runs: tuple[str, ...]) -> tuple[bool, list[str]]:
        """Adds to `names`, and returns whether an agent or a file is named, and the files' keys."""
        has_agent = any(_under(AGENT_KEY, fields))
        files = [file_key(path) for value in _under(FILE_KEY, fields) for path in _texts(value)]
        files = files or _texts(has_agent and fields.get("sessionId"))
        kind = next(filter(_AGENT.fullmatch, _texts(fields.get("agent"))), None)
        self.names += [Name(file, True, runs[0] if runs else None, kind) for file in files]
        self.names += map(Name, _texts(fields.get("runId")))
        self.names += [Name(agent_id[:8]) for agent_id in _texts(fields.get("agentId"))]
        self.names_an_agent |= has_agent or bool(files)
        return has_agent or bool(files), files

    def _note_child(self, fields: dict[str, Any], file: str | None, run: str | None) -> None:
        usage, named = _usage_in(fields), _MODEL.fullmatch("".join(_texts(fields.get("model"))[:1]))
        if usage or named:
            provider, model = named.groups() if named else (None, None)
            self._found.append(Child(file, provider, model, usage, run))


def _under(key_pattern: str, fields: dict[str, Any]) -> Iterator[object]:
    return (value for key, value in fields.items() if re.match(key_pattern, key, re.IGNORECASE))


def _texts(value: object) -> list[str]:
    """The non-empty strings in a value, which may be one string or a list."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if item and isinstance(item, str)]


def _containers_in(node: object) -> Iterator[object]:
    values = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return (value for value in values if isinstance(value, dict | list))


def _usage_in(fields: dict[str, Any]) -> Usage | None:
    """The `usage` among the fields, or None if it is missing or has no tokens."""
    stated = fields.get("usage")
    usage = _USAGE.from_value(stated) if isinstance(stated, dict) else None
    counts = usage and (usage.input, usage.output, usage.cache_read, usage.cache_write)
    return usage if counts and any(counts) else None
