"""The sessions that were erased, so that none is read in again. It holds hashes and times alone."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from replay.errors import ReplayError
from replay.model.identity import trace_id
from replay.runtime import disk

FORMAT = 1
_NAME = "forgotten.json"


class Forgotten(NamedTuple):
    """Of trace ids. A session also goes by the hash of the name by which others refer to it."""

    sessions: frozenset[str]
    #: For each fork of one of those, the time up to which its entries are copies of theirs.
    forks: dict[str, int]

    @classmethod
    def load(cls, home: Path) -> "Forgotten":
        try:
            saved = json.loads((home / _NAME).read_bytes())
            if saved["format"] > FORMAT:
                raise ReplayError(f"{home / _NAME} was written by a newer replay. Upgrade this one")
            return cls(frozenset(saved["sessions"]), dict(saved["forks"]))
        except FileNotFoundError:
            return cls(frozenset(), {})
        except (ValueError, KeyError, TypeError):
            raise ReplayError(
                f"{home / _NAME} is damaged. If you delete it, forgotten sessions are read in again"
            ) from None

    def save(self, home: Path) -> None:
        saved = {"format": FORMAT, "sessions": sorted(self.sessions), "forks": self.forks}
        disk.write(home / _NAME, json.dumps(saved).encode())
        disk.sync_folder(home)

    @property
    def signature(self) -> str | None:
        if not self.sessions:
            return None
        return hashlib.sha256("".join(sorted(self.sessions)).encode()).hexdigest()[:16]

    def covers(self, header: dict[str, Any]) -> bool:
        """A subagent that turns up later goes the way of its parent."""
        return header["trace_id"] in self.sessions or bool(
            header.get("subagent") and self.is_parent_of(header)
        )

    def is_parent_of(self, header: dict[str, Any]) -> bool:
        return _parent(header) in self.sessions

    def inherited_until(self, header: dict[str, Any]) -> int | None:
        if header.get("forked") and self.is_parent_of(header):
            return int(header["stamp"])
        return self.forks.get(header["trace_id"]) or self.forks.get(_parent(header))

    def with_sessions(self, traces: Iterable[str], headers: list[dict[str, Any]]) -> "Forgotten":
        """`headers` are those of all known sessions."""
        gone = {*self.sessions, *traces}
        gone |= {_place(header) for header in headers if header["trace_id"] in gone}
        # Files of one name may hold different sessions.
        gone -= {_place(header) for header in headers if header["trace_id"] not in gone}
        more = Forgotten(self.sessions | gone, dict(self.forks))
        for header in sorted(headers, key=lambda header: header["stamp"]):
            if not more.covers(header) and (until := more.inherited_until(header)):
                more.forks[header["trace_id"]] = more.forks[_place(header)] = until
        return more


def _place(header: dict[str, Any]) -> str:
    return trace_id(header["place"])


def _parent(header: dict[str, Any]) -> str:
    return trace_id(header.get("parent_place") or "")
