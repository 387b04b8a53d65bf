"""What a header and its file's path say: which session it is, and whose fork or subagent."""

import os
import re
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from replay.formats.session import Entry, milliseconds
from replay.model.identity import UUID, session_key, trace_id
from replay.privacy.exclusion import dashed_folders

_STAMPED = re.compile(r"(?P<time>\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d-\d{3}Z)_(?P<id>.+)")
_EXTENSION = re.compile(r"\.jsonl(\.gz)?$", re.IGNORECASE)


class Place(NamedTuple):
    """The id in a top-level file's name, and the way from that file's folder to a subagent."""

    session_id: str
    below: tuple[str, ...] = ()

    def key(self, cwd: str | None) -> str:
        if self.below:
            return "/".join((self.session_id, *self.below))
        return session_key(self.session_id, cwd)

    def parent(self) -> "Place":
        """The place of this subagent's parent.

        omp keeps the children of subagent `A` at `A/A.Child.jsonl` and `A/__advisor.jsonl`.
        """
        *folders, name = self.below
        nested = bool(folders) and name.startswith((f"{folders[-1]}.", "__advisor"))
        return Place(self.session_id, tuple(folders) if nested else ())


def place_of(reference: str) -> Place:
    """The `Place` that a path from any platform, or a bare session id, refers to."""
    *folders, name = re.split(r"[/\\]", reference)
    stem = _EXTENSION.sub("", name)
    if stem == reference:
        return Place(reference)
    for depth in reversed(range(len(folders))):
        host = _STAMPED.fullmatch(folders[depth])
        if host and (UUID.fullmatch(host["id"]) or not _STAMPED.fullmatch(stem)):
            return Place(host["id"], (*folders[depth + 1 :], stem))
    return Place(stem.split("_", 1)[-1])


def file_key(path: str) -> str:
    """A key for a session file that stays the same wherever its folders are moved to.

    That is the id in its name, or the name. In a session's folder, or where all are called
    `session.jsonl` as by pi-subagents, the last folders are part of it.
    """
    *folders, name = re.split(r"[/\\]", _EXTENSION.sub("", path))
    if stamped := _STAMPED.fullmatch(name):
        return stamped["id"]
    if (place := place_of(path)).below:
        return "/".join((place.session_id, *place.below)[-3:])
    return "/".join([*folders[-2:], name]) if name == "session" else name


def agent_id_in(session_name: str | None) -> str | None:
    """The start of a subagent's id, if the session's name has one.

    tintinweb's extension ends a subagent's name in `#` and the start of its id.
    """
    found = re.search("#([0-9a-f]{8})$", session_name or "")
    return found and found[1]


def time_in_name(path: str) -> datetime | None:
    stamped = _STAMPED.search(os.path.basename(path))
    with suppress(ValueError):
        return stamped and datetime.strptime(stamped["time"], "%Y-%m-%dT%H-%M-%S-%f%z")
    return None


def header_row(header: Entry, path: str | None) -> dict[str, Any]:
    """The columns of a session event that a header and its file's path give."""
    session_id, cwd = header.id or "", header.cwd
    key, place = session_key(session_id, cwd), place_of(path or session_id)
    row = {
        "stamp": milliseconds(header.timestamp) or 0,
        "session_id": session_id,
        "key": key,
        "trace_id": trace_id(key),
        "cwd": cwd or None,
        "recorded": False,
        "place": place.key(cwd),
        "file": file_key(path or session_id),
    }
    parent = None
    if place.below:
        parent = place.parent()
        row |= {"subagent": True, "agent_id": place.below[-1], "agent_depth": len(place.below)}
        row["agent_parent"] = parent.below[-1] if parent.below else "Main"
    if named := header.parent_session or header.branched_from:
        parent, row["forked"] = place_of(named), True
    if parent and parent.key(cwd) != key:
        row |= {"parent_place": parent.key(cwd), "parent_session_id": parent.session_id}
    elsewhere = dashed_folders(path, is_here=True) if path and place.below else []
    for file in (*header.previous_session_files, named or ""):
        elsewhere += dashed_folders(file)
    return row | {"other_folders": "\0".join(elsewhere) or None}
