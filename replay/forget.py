"""Erases content, or whole sessions, from every store and recording in `REPLAY_HOME`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import polars as pl

from replay.agents import PI
from replay.config import Config
from replay.errors import TryLater, UsageError
from replay.job import Job, Options, start
from replay.privacy.exclusion import Exclusion, Worktrees
from replay.privacy.forgotten import Forgotten, Header, Stretch
from replay.recorder import sealing
from replay.rollup.findings import is_model_call
from replay.runtime import leftovers
from replay.selection import END_OF_TIME
from replay.store import shelf
from replay.store.erasing import headers_in
from replay.teams import attribution
from replay.teams.repos import Repos

KEYS = ("user", "project", "session", "agent")
Where = Mapping[str, Sequence[str]]


class Session(NamedTuple):
    session: str
    project: str | None
    user: str | None
    agent: str
    last_activity: int
    trace_id: str


class Erasure(NamedTuple):
    """What `forget` will erase, or has erased."""

    content_only: bool
    sessions: list[Session]
    recordings: int
    #: How many stores of PATHs are deleted whole. They are made again from their files.
    path_stores: int
    is_done: bool = False


def forget(
    content: bool, where: Where, options: Options, confirm: Callable[[Erasure], bool]
) -> Erasure:
    if unknown := where.keys() - set(KEYS):
        raise UsageError(f"unknown key {min(unknown)!r}. Accepted: {', '.join(KEYS)}")
    if not all(map(all, where.values())):
        raise UsageError("--where needs a value, as in project=shop")
    if not (content or where or options.get("until")):
        raise UsageError("say what to erase: --content, --where KEY=VALUE or --until DAY")
    with start((), options) as job:  # sessions that were never read are forgotten too
        config, until, exclusion = job.config, job.selection.end, job.exclusion
    home = _Home(config, options, exclusion)
    picked = home.with_their_trees(home.matching(where), until)
    if content:
        return _forget_content(home, picked if where or until < END_OF_TIME else None, confirm)
    return _forget_sessions(home, picked, confirm)


def _forget_sessions(
    home: "_Home", picked: set[str], confirm: Callable[[Erasure], bool]
) -> Erasure:
    stores = [folder for folder, traces in home.stored.items() if traces & picked]
    recordings = [r for r in home.recordings if r.trace_id in picked]
    erasure = Erasure(
        content_only=False,
        sessions=home.among(picked),
        recordings=len(recordings),
        path_stores=len(_disposable(stores)),
    )
    if picked and not confirm(erasure):
        return erasure
    if picked:
        stretches = [home.stretches[trace] for trace in picked & home.stretches.keys()]
        before = Forgotten.load(home.config.home)
        now = before.with_sessions(picked, home.headers, picked & home.excluded, stretches)
        now.save(home.config.home)
        in_use = {s.project for s in home.sessions.values() if s.trace_id not in picked}
        Worktrees(home.config).forget({session.project for session in erasure.sessions} - in_use)
        Repos(home.config).keep_only([folder for folder in in_use if folder])
    home.scrub(_disposable(stores), content_of=())
    return erasure._replace(is_done=True)


def _forget_content(
    home: "_Home", picked: set[str] | None, confirm: Callable[[Erasure], bool]
) -> Erasure:
    """Erases the content of the picked sessions, or of all if `picked` is None.

    Their forks' content is erased too, as forks hold copies of it.
    """
    if picked is not None:
        before = Forgotten.load(home.config.home)
        picked |= before.with_sessions(picked, home.headers).forks.keys() - before.forks.keys()
    meant = home.sessions.keys() if picked is None else picked
    stores = [folder for folder, traces in home.with_content.items() if traces & meant]
    recordings = [r for r in home.recordings if r.has_content and r.trace_id in meant]
    holders = {r.trace_id for r in recordings}.union(*home.with_content.values()) & meant
    erasure = Erasure(
        content_only=True,
        sessions=home.among(holders),
        recordings=len(recordings),
        path_stores=len(_disposable(stores)),
    )
    if holders and not confirm(erasure):
        return erasure
    home.scrub(_disposable(stores), content_of=picked)
    return erasure._replace(is_done=True)


def _disposable(stores: list[Path]) -> list[Path]:
    return [folder for folder in stores if folder.name != shelf.USUAL]


def _each_store(config: Config, options: Options) -> Iterator[Job]:
    """Yields a job for each store as it stands, even if its session files are gone."""
    for folder in shelf.all_stores(config.home):
        with ExitStack() as exits:
            yield Job((), options, exits, None, folder)


class _Home:
    """All the sessions in `REPLAY_HOME`, by trace id."""

    def __init__(self, config: Config, options: Options, exclusion: Exclusion) -> None:
        self.config, self._options, self._exclusion = config, options, exclusion
        self.recordings = sealing.recordings(config)
        self.sessions: dict[str, Session] = {}
        self.headers: list[Header] = []
        self.stretches: dict[str, Stretch] = {}
        self.excluded: set[str] = set()
        #: What each store has.
        self.stored: dict[Path, set[str]] = {}
        self.with_content: dict[Path, set[str]] = {}
        #: The trace id of each subagent's parent.
        self._parents: dict[str, str] = {}
        #: A session may have another user or folder in each store.
        self._versions: list[Session] = []
        for job in _each_store(config, options):
            self._take_stock(job)

    def _take_stock(self, job: Job) -> None:
        store, found = job.store, dict[str, Session]()
        user = job.user if store.is_usual else None
        families = [family.id for family in store.families()]
        for batch in store.batches(families, job.policy, whole_spans=False):
            # One with no call of its own has no span, but has an id and a folder.
            for header in headers_in(events) if (events := batch.events()) is not None else ():
                facts = header["session_id"], header["cwd"], user, header["agent"] or PI.name
                found[header["trace_id"]] = Session(*facts, header["stamp"], header["trace_id"])
                self.headers.append(header)
        for _, rows in job.over_spans(_summed_up, families):
            for *listed, trace, parent, folders, first_reply, began in rows:
                session = Session._make([*listed, trace])
                found[trace] = session._replace(user=session.user or user)
                self._parents |= {trace: parent} if parent else {}
                self.excluded |= {trace} if self._exclusion.holds_back(folders) else set()
                if first_reply:
                    self.stretches[trace] = Stretch(first_reply, began, session.last_activity)
        self.sessions = found | self.sessions
        self._versions += found.values()
        self.stored[store.folder] = set(found)
        self.with_content[store.folder] = store.sessions_with_content()

    def among(self, traces: set[str]) -> list[Session]:
        return [session for trace, session in self.sessions.items() if trace in traces]

    def matching(self, where: Where) -> set[str]:
        """The trace ids of the sessions that match every key of `where`, by any of its values."""
        found = self._versions
        for key, names in where.items():
            values = {getattr(session, key) for session in self._versions} - {None, ""}
            meant = {value for name in names for value in self._meant(key, name, values)}
            found = [session for session in found if getattr(session, key) in meant]
        return {session.trace_id for session in found}

    def _meant(self, key: str, name: str, values: set[str]) -> list[str]:
        if key == "project":  # and all below it
            is_named = partial(
                attribution.Where(self.config, {key: name.replace("\\", "/")}).keeps, key
            )
            return [value for value in values if any(map(is_named, _with_those_above(value)))]
        if found := [value for value in values if value == name or fnmatchcase(value, name)]:
            return found
        begun = [value for value in values if key == "session" and value.startswith(name)]
        if len(begun) > 1:
            raise UsageError(f"{len(begun)} sessions begin with {name}. For all, say {name}*")
        return begun

    def with_their_trees(self, picked: set[str], until: int) -> set[str]:
        """Extends the picked sessions to whole trees of a session and its subagents.

        A tree that was active at or after `until` is left out. A tree goes together, as a session's
        entries may repeat its subagents' usage.
        """
        recent = {self._top(s.trace_id) for s in self._versions if s.last_activity >= until}
        tops = set(map(self._top, picked)) - recent
        return {trace for trace in self.sessions if self._top(trace) in tops}

    def _top(self, trace: str) -> str:
        seen = set()
        while trace in self._parents and trace not in seen:
            seen.add(trace)
            trace = self._parents[trace]
        return trace

    def scrub(self, disposable: list[Path], content_of: Collection[str] | None) -> None:
        """Deletes the `disposable` stores, and erases from the other stores and the recordings.

        It erases forgotten sessions, and the content of those in `content_of`, or of all if that is
        None. This also finishes what an interrupted run began.
        """
        for folder in disposable:
            leftovers.remove(folder)
        still_open = sealing.erase(self.config, content_of)
        for job in _each_store(self.config, self._options):
            job.store.scrub(content_of)
        if still_open:
            raise TryLater(
                f"{still_open} of these are still being recorded. Run this when they end"
            )


def _with_those_above(folder: str) -> list[str]:
    path = PurePosixPath(folder.replace("\\", "/"))
    return list(map(str, (path, *path.parents)))


def _summed_up(spans: pl.LazyFrame) -> list[tuple[Any, ...]]:
    sessions = spans.group_by("trace_id").agg(
        pl.first("session_id", "cwd", "user", "agent", "folders"),
        pl.max("end", "linked_trace_id"),
        pl.min("start"),
        first_reply=pl.col("start").filter(is_model_call).min(),
    )
    listed = ("session_id", "cwd", "user", "agent", "end", "trace_id")
    return (
        sessions.select(*listed, "linked_trace_id", "folders", "first_reply", "start")
        .collect()
        .rows()
    )


def held_content(config: Config) -> dict[str, int]:
    """How many sessions and recordings have content here, and the size of their files."""
    recordings = [recording for recording in sealing.recordings(config) if recording.has_content]
    traces, size = {r.trace_id for r in recordings}, sum(r.file.stat().st_size for r in recordings)
    for job in _each_store(config, {"config": config}):
        traces |= job.store.sessions_with_content()
        size += job.store.bytes_with_content()
    return {"sessions": len(traces), "recordings": len(recordings), "bytes": size}
