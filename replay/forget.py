"""Erases content, or whole sessions, from every store and recording in `REPLAY_HOME`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from replay.config import Config
from replay.errors import TryLater, UsageError
from replay.job import Job, Options, start
from replay.privacy.exclusion import Worktrees
from replay.privacy.forgotten import Forgotten
from replay.recorder import sealing
from replay.rollup.filters import matches
from replay.runtime import leftovers
from replay.selection import END_OF_TIME
from replay.store import shelf
from replay.store.erasing import headers_in

KEYS = ("user", "project", "session", "agent")
Where = Mapping[str, Sequence[str]]


class Session(NamedTuple):
    session: str
    project: str | None
    user: str | None
    agent: str
    last_activity: int
    trace_id: str
    #: The trace id of the session that it is a subagent of.
    parent: str | None


class Erasure(NamedTuple):
    """What goes, or has gone."""

    content_only: bool
    sessions: list[Session]
    recordings: int
    #: Stores of PATHs go whole. They are made again from their files.
    path_stores: int
    is_done: bool = False


def forget(
    content: bool, where: Where, options: Options, confirm: Callable[[Erasure], bool]
) -> Erasure:
    if unknown := where.keys() - set(KEYS):
        raise UsageError(f"unknown key {min(unknown)!r}. Accepted: {', '.join(KEYS)}")
    is_narrowed = bool(where or options.get("until"))
    if not (content or is_narrowed):
        raise UsageError("say what to erase: --content, --where KEY=VALUE or --until DAY")
    with start((), options, None) as job:  # sessions that were never read are forgotten too
        config, until = job.config, job.selection.end
    stores = {folder: _Holdings(folder, options) for folder in shelf.all_stores(config.home)}
    known = [session for held in stores.values() for session in held.sessions]
    picked = _with_their_trees(known, _picked(config, known, where), until)
    recordings = sealing.recordings(config)
    if content:
        holders = {trace for held in stores.values() for trace in held.with_content}
        holders |= {recording.trace_id for recording in recordings if recording.has_content}
        wanted = picked if is_narrowed else None
        picked = picked & holders if is_narrowed else holders
    affected = [r for r in recordings if r.trace_id in picked and (r.has_content or not content)]
    dropped = [
        folder
        for folder, held in stores.items()
        if folder.name != shelf.USUAL and picked & (held.with_content if content else held.traces)
    ]
    listed = {session.trace_id: session for session in known if session.trace_id in picked}
    erasure = Erasure(content, list(listed.values()), len(affected), len(dropped))
    if picked and not confirm(erasure):
        return erasure

    if not content and picked:
        headers = [header for held in stores.values() for header in held.headers]
        Forgotten.load(config.home).with_sessions(picked, headers).save(config.home)
    for folder in dropped:
        leftovers.remove(folder)
    still_open = sealing.erase(config, wanted if content else set())
    _scrub(config, options, wanted if content else set())
    if still_open:
        raise TryLater(f"{still_open} of these are still being recorded. Run this when they end")
    return erasure._replace(is_done=True)


class _Holdings:
    """What one store has, whether or not its files are still there."""

    def __init__(self, folder: Path, options: Options) -> None:
        self.sessions: list[Session] = []
        self.headers: list[dict[str, Any]] = []
        with ExitStack() as exits:
            job = Job((), options, exits, None, folder)
            families = [family.id for family in job.store.families()]
            for batch in job.store.batches(families, job.policy, whole_spans=False):
                self.headers += headers_in(events) if (events := batch.events()) is not None else []
            user = job.user if folder.name == shelf.USUAL else None
            for _, found in job.over_spans(_sessions, families):
                self.sessions += (s._replace(user=s.user or user) for s in found)
            self.with_content = job.store.sessions_with_content()
        # One with no call of its own has no span, but has a name and a folder.
        spanless = {header["trace_id"]: header for header in self.headers}
        for session in self.sessions:
            spanless.pop(session.trace_id, None)
        self.sessions += (
            Session(h["session_id"], h["cwd"], user, h["agent"] or "pi", h["stamp"], trace, None)
            for trace, h in spanless.items()
        )
        self.traces = {session.trace_id for session in self.sessions}


def _sessions(spans: pl.LazyFrame) -> list[Session]:
    found = spans.group_by("trace_id").agg(
        pl.first("session_id", "cwd", "user", "agent"), pl.max("end", "linked_trace_id")
    )
    columns = ("session_id", "cwd", "user", "agent", "end", "trace_id", "linked_trace_id")
    return list(map(Session._make, found.select(columns).collect().iter_rows()))


def _picked(config: Config, sessions: list[Session], where: Where) -> set[str]:
    """Any of a key's values, and all of the keys."""

    def has(session: Session, key: str) -> bool:
        value = getattr(session, key) or ""
        names = [*where[key]]
        if key == "project":  # and all below it
            names += [f"{name.rstrip('/')}/*" for name in names]
        return bool(value) and any(matches(config, key, value, name) for name in names)

    return {s.trace_id for s in sessions if all(has(s, key) for key in where)}


def _with_their_trees(sessions: list[Session], picked: set[str], until: int) -> set[str]:
    """A session goes with all its subagents, whose usage its own entries may repeat."""
    parents = {session.trace_id: session.parent for session in sessions if session.parent}

    def top(trace: str) -> str:
        for _ in parents:  # the longest chain there can be, and the end of any cycle
            if trace not in parents:
                break
            trace = parents[trace]
        return trace

    recent = {top(s.trace_id) for s in sessions if s.last_activity >= until < END_OF_TIME}
    tops = set(map(top, picked)) - recent
    return {session.trace_id for session in sessions if top(session.trace_id) in tops}


def _scrub(config: Config, options: Options, content_of: set[str] | None) -> None:
    """Also finishes what an interrupted run began."""
    folders: set[str] = set()
    for folder in shelf.all_stores(config.home):
        with ExitStack() as exits:
            store = Job((), options, exits, None, folder).store
            store.scrub(content_of)
            folders.update(store.working_directories())
    Worktrees(config).keep_only(folders)


def held_content(config: Config) -> dict[str, int]:
    """How many sessions and recordings have content here, and the size of their files."""
    recordings = [recording for recording in sealing.recordings(config) if recording.has_content]
    traces, size = {r.trace_id for r in recordings}, sum(r.file.stat().st_size for r in recordings)
    for folder in shelf.all_stores(config.home):
        with ExitStack() as exits:
            store = Job((), {"config": config}, exits, None, folder).store
            traces |= store.sessions_with_content()
            size += store.bytes_with_content()
    return {"sessions": len(traces), "recordings": len(recordings), "bytes": size}
