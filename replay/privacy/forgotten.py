"""The sessions that were erased, so that none is read in again. It holds hashes and times alone."""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from replay.model.identity import trace_id
from replay.runtime.saved import Saved

#: A session's row of the events table.
Header = dict[str, Any]


class Stretch(NamedTuple):
    """The times of a forgotten session: its first reply, its start and its end.

    The first reply's stamp identifies a copy, even one that names no parent.
    """

    first_reply: int
    start: int
    end: int


class Forgotten(NamedTuple):
    """The forgotten sessions, by trace id.

    A session is also listed under the hash of the name by which other sessions refer to it.
    """

    sessions: frozenset[str]
    #: Those of them that were excluded.
    excluded: frozenset[str]
    #: For each fork of one, the time up to which its entries are copies.
    forks: dict[str, int]
    stretches: list[Stretch]

    @classmethod
    def load(cls, home: Path) -> "Forgotten":
        return cls.saved_in(home).load()

    @classmethod
    def saved_in(cls, home: Path) -> Saved["Forgotten"]:
        return Saved(
            home / "forgotten.json",
            parse=lambda saved: cls(
                sessions=frozenset(saved["sessions"]),
                excluded=frozenset(saved["excluded"]),
                forks=dict(saved["forks"]),
                stretches=[*map(Stretch._make, saved["stretches"])],
            ),
            fields=cls._asdict,
            empty=dict.fromkeys(cls._fields, ()),
            loss="forgotten sessions are read in again",
        )

    @property
    def signature(self) -> str | None:
        if not self.sessions:
            return None
        return hashlib.sha256("".join(sorted(self.sessions)).encode()).hexdigest()[:16]

    def covers(self, header: Header) -> bool:
        """Whether this session is forgotten, or is a subagent of a forgotten one.

        So a subagent that turns up later is forgotten with its parent.
        """
        return header["trace_id"] in self.sessions or bool(
            header.get("subagent") and self.is_parent_of(header)
        )

    def is_parent_of(self, header: Header) -> bool:
        return _parent(header) in self.sessions

    def has_excluded_parent(self, header: Header) -> bool:
        return _parent(header) in self.excluded

    def inherited_until(self, header: Header) -> int | None:
        if header.get("forked") and self.is_parent_of(header):
            return int(header["stamp"])
        return self.forks.get(header["trace_id"]) or self.forks.get(_parent(header))

    def with_sessions(
        self,
        traces: Collection[str],
        headers: list[Header],
        excluded: Collection[str] = (),
        stretches: Collection[Stretch] = (),
    ) -> "Forgotten":
        """Returns a copy that also has the sessions of `traces`, and notes their forks.

        `headers` are those of all known sessions.
        """
        more = Forgotten(
            self.sessions | _with_their_places(traces, headers),
            self.excluded | _with_their_places(excluded, headers),
            dict(self.forks),
            sorted({*self.stretches, *stretches}),
        )
        for header in sorted(headers, key=lambda header: header["stamp"]):
            if not more.covers(header) and (until := more.inherited_until(header)):
                more.forks[header["trace_id"]] = more.forks[trace_id(header["place"])] = until
        return more


def _with_their_places(traces: Collection[str], headers: list[Header]) -> set[str]:
    """The trace ids, and the hashes of the names by which others refer to their sessions.

    A name is left out if a file of that name holds another session.
    """
    places = {trace_id(h["place"]) for h in headers if h["trace_id"] in traces}
    return {
        *traces,
        *places - {trace_id(h["place"]) for h in headers if h["trace_id"] not in traces},
    }


def _parent(header: Header) -> str:
    return trace_id(header.get("parent_place") or "")
