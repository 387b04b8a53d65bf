"""A session's keys, by which reports group it and `--where` picks it."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from replay.config import Config
from replay.errors import UsageError
from replay.keys import KEYS, SESSION_KEYS, label_name
from replay.teams.repos import Repos

NO_USER = (
    "No user is set, so these sessions leave as nobody's, and a backend cannot be told later whose"
    ' they were. Set REPLAY_USER, or user = "NAME" in config.toml. PATHs take --user.'
)
Keys = dict[str, str | None]
#: The names or patterns of each key, as a user gives them.
Typed = Mapping[str, str | Sequence[str]]


class SessionFacts(NamedTuple):
    """What the spans table knows of a session.

    `user`, `repo` and `labels` are there only from a bundle.
    """

    trace_id: str
    session: str
    agent: str
    cwd: str | None
    user: str | None
    repo: str | None
    labels: str | None
    last_activity: int


class People(NamedTuple):
    columns: list[str]
    #: By user, in small letters.
    labels: dict[str, dict[str, str]]


class Attribution:
    """Works out a session's keys. It can travel to a worker."""

    def __init__(
        self, repos: Repos, user: str | None, labels: Mapping[str, str], people: People
    ) -> None:
        """`user` and `labels` are for the sessions that bring none."""
        self._repos, self._user, self._labels, self._people = repos, user, labels, people

    def keys(self, facts: SessionFacts) -> Keys:
        cwd = facts.cwd and re.sub(r"^[a-z](?=:[/\\])", lambda drive: drive[0].upper(), facts.cwd)
        return {
            **self.labels(facts),
            "session": facts.session,
            "agent": facts.agent,
            "user": facts.user or self._user,
            "project": cwd or facts.repo,
            "repo": facts.repo or (self._repos.name(cwd, facts.last_activity) if cwd else None),
        }

    def labels(self, facts: SessionFacts) -> dict[str, str]:
        """A session's labels: its own or else the defaults, overridden by the people file."""
        own = json.loads(facts.labels) if facts.labels else self._labels
        return {**own, **self._people.labels.get((facts.user or self._user or "").casefold(), {})}


def require_known(keys: Collection[str], labels: Collection[str]) -> None:
    if unknown := [key for key in keys if key not in (*KEYS, *labels)]:
        accepted = ", ".join([*KEYS, *sorted(set(labels))])
        raise UsageError(f"unknown key {unknown[0]!r}. Accepted: {accepted}")


def by_key(pairs: Iterable[str]) -> dict[str, list[str]]:
    """Groups the values of `KEY=VALUE` texts, as `--where` gives them."""
    found = defaultdict(list)
    for key, _, value in (pair.partition("=") for pair in pairs):
        found[key].append(value)
    return dict(found)


class Where:
    """The `--where` filter. It can be sent to a worker.

    A value is kept if it matches any name given for its key, and a row if all its keys are kept.
    So a key with no names keeps nothing.
    """

    def __init__(self, config: Config, typed: Typed) -> None:
        self.names: dict[str, list[str]] = {}
        for given, names in typed.items():
            accepted = self.names.setdefault(key := label_name(given), [])
            for name in [names] if isinstance(names, str) else names:
                is_path = key == "project" and name.startswith((".", "~"))
                name = os.path.abspath(config.expanded(name)) if is_path else name
                accepted.append(name)
        #: Those that all of a session's spans agree on. Any unknown one may be a label.
        self.session_keys = [key for key in self.names if key in SESSION_KEYS or key not in KEYS]

    def keeps(self, key: str, value: str | None) -> bool:
        """Whether a value matches any of the key's names. An empty name stands for no value."""
        return any(matches(key, value, name) if value else not name for name in self.names[key])

    def keeps_session(self, keys: Keys) -> bool:
        return all(self.keeps(key, keys.get(key)) for key in self.session_keys)

    def require_whole_sessions(self) -> None:
        whole = (*SESSION_KEYS, "branch")
        if partial := [key for key in self.names if key in KEYS and key not in whole]:
            raise UsageError(
                f"--where {partial[0]} picks single calls, and this command takes whole sessions."
                f" Accepted: {', '.join(whole)}, or a label"
            )


def matches(key: str, value: str, name: str) -> bool:
    """Whether a name, a pattern or the start of a session's id stands for this value."""
    if key == "session" and name and value.startswith(name):
        return True
    if key in ("user", "repo"):
        value, name = value.casefold(), name.casefold()
    last_part = re.split(r"[/\\]", value)[-1] if key in ("project", "repo") else value
    return bool(name) and (name.rstrip("/") in (value, last_part) or fnmatchcase(value, name))
