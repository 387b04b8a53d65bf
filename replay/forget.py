"""Erases content, or whole sessions, from every store and recording in `REPLAY_HOME`."""

from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import polars as pl

from replay.agents import PI
from replay.config import Config
from replay.deliver.live import forget_stays
from replay.errors import TryLater, UsageError
from replay.job import Job, Options, on_store, start
from replay.privacy.exclusion import Exclusion, Worktrees
from replay.privacy.forgotten import Forgotten, Header, Stretch
from replay.recorder import sealing
from replay.rollup.findings import is_model_call
from replay.runtime import leftovers
from replay.selection import END_OF_TIME
from replay.store import shelf
from replay.store.erasing import headers_in
from replay.teams.attribution import Where, matches
from replay.teams.repos import Repos

KEYS = ("user", "project", "session", "agent")


class Session(NamedTuple):
    session: str
    project: str | None
    user: str | None
    agent: str
    last_activity: int
    trace_id: str


class Erasure(NamedTuple):
    """What `forget` will erase, or has erased."""

    sessions: list[Session]
    recordings: int
    #: How many stores of PATHs are deleted whole. They are made again from their files.
    path_stores: int
    #: Parts of a store that were set aside as damaged. Any may hold these sessions, so all go.
    damaged_files: int
    content_only: bool = False
    is_done: bool = False


def forget(options: Options, confirm: Callable[[Erasure], bool], *, content_only: bool) -> Erasure:
    """Erases what the options' `where` and `until` pick, if `confirm` agrees."""
    config = options["config"] = options.get("config") or Config()
    where = Where(config, options.pop("where", None) or {})
    if unknown := where.names.keys() - set(KEYS):
        raise UsageError(f"unknown key {min(unknown)!r}. Accepted: {', '.join(KEYS)}")
    if not all(map(all, where.names.values())):
        raise UsageError("--where needs a value, as in project=shop")
    if not (content_only or where.names or options.get("until")):
        raise UsageError("say what to erase: --content, --where KEY=VALUE or --until DAY")
    with start((), options) as job:  # sessions that were never read are forgotten too
        until, exclusion = job.selection.end, job.exclusion
    home = _Home(config, options, exclusion)
    picked = home.with_their_trees(home.matching(where), until)
    if content_only:
        is_narrowed = where.names or until < END_OF_TIME
        return _forget_content(home, picked if is_narrowed else None, confirm)
    return _forget_sessions(home, picked, confirm)


def _forget_sessions(
    home: "_Home", picked: set[str], confirm: Callable[[Erasure], bool]
) -> Erasure:
    stores = _disposable(home.stored, picked)
    recordings = [r for r in home.recordings if r.trace_id in picked]
    erasure = home.erasure(picked, recordings, stores)
    if picked and not confirm(erasure):
        return erasure
    if picked:
        stretches = [home.stretches[trace] for trace in picked & home.stretches.keys()]
        excluded, config = picked & home.excluded, home.config
        Forgotten.saved_in(config.home).change(
            lambda before: before.with_sessions(picked, home.headers, excluded, stretches)
        )
        in_use = {s.project for s in home.sessions.values() if s.trace_id not in picked}
        out_of_use = {session.project for session in erasure.sessions} - in_use
        Worktrees(config).forget(out_of_use)
        forget_stays(config, out_of_use)
        Repos(config).keep_only([folder for folder in in_use if folder])
    home.scrub(stores, content_of=())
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
    meant = set(home.sessions) if picked is None else picked
    stores = _disposable(home.with_content, meant)
    recordings = [r for r in home.recordings if r.has_content and r.trace_id in meant]
    holders = {r.trace_id for r in recordings}.union(*home.with_content.values()) & meant
    erasure = home.erasure(holders, recordings, stores)._replace(content_only=True)
    if holders and not confirm(erasure):
        return erasure
    home.scrub(stores, content_of=picked)
    return erasure._replace(is_done=True)


def _disposable(held: Mapping[Path, set[str]], meant: set[str]) -> list[Path]:
    """The stores of PATHs that hold any of the sessions."""
    return [store for store, traces in held.items() if traces & meant and store.name != shelf.USUAL]


def _each_store(config: Config, options: Options) -> Iterator[Job]:
    """Yields a job for each store as it stands, even if its session files are gone."""
    for folder in shelf.all_stores(config.home):
        with on_store(folder, options) as job:
            yield job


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
        self._damaged_files = 0
        for job in _each_store(config, options):
            self._take_stock(job)

    def _take_stock(self, job: Job) -> None:
        store, found = job.store, dict[str, Session]()
        user = job.user if store.is_usual else None
        families = [family.id for family in store.families()]
        for batch in store.batches(families, job.policy, whole_spans=False):
            # One with no call of its own has no span, but has an id and a folder.
            for header in (header for events in batch.events() for header in headers_in(events)):
                found[header["trace_id"]] = Session(
                    session=header["session_id"],
                    project=header["cwd"],
                    user=user,
                    agent=header["agent"] or PI.name,
                    last_activity=header["stamp"],
                    trace_id=header["trace_id"],
                )
                self.headers.append(header)
        for row in (row for _, rows in job.over_spans(_summed_up, families) for row in rows):
            session, trace = Session._make(row[name] for name in Session._fields), row["trace_id"]
            found[trace] = session._replace(user=session.user or user)
            self._parents |= {trace: row["parent"]} if row["parent"] else {}
            self.excluded |= {trace} if self._exclusion.holds_back(row["folders"]) else set()
            if first_reply := row["first_reply"]:
                self.stretches[trace] = Stretch(first_reply, row["began"], session.last_activity)
        self._damaged_files += len(store.damaged_files())
        self.sessions = found | self.sessions
        self._versions += found.values()
        self.stored[store.folder] = set(found)
        self.with_content[store.folder] = store.sessions_with_content()

    def erasure(
        self, traces: set[str], recordings: list[sealing.Recording], path_stores: list[Path]
    ) -> Erasure:
        return Erasure(
            sessions=[session for trace, session in self.sessions.items() if trace in traces],
            recordings=len(recordings),
            path_stores=len(path_stores),
            damaged_files=self._damaged_files * bool(traces),
        )

    def matching(self, where: Where) -> set[str]:
        """The trace ids of the sessions that match every key of `where`, by any of its names."""
        found = self._versions
        for key, names in where.names.items():
            values = {getattr(session, key) for session in self._versions} - {None, ""}
            meant = {value for name in names for value in _meant(key, name, values)}
            found = [session for session in found if getattr(session, key) in meant]
        return {session.trace_id for session in found}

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


def _meant(key: str, name: str, values: set[str]) -> list[str]:
    """The values that a name picks, as in a report.

    Here a project includes its subfolders, and the start of an id must be of one session alone.
    """
    if key == "project":
        name = name.replace("\\", "/")
        return [v for v in values if any(matches(key, up, name) for up in _with_those_above(v))]
    found = [value for value in values if matches(key, value, name)]
    if key == "session" and name in found:
        return [name]
    if key == "session" and sum(value.startswith(name) for value in found) > 1:
        raise UsageError(f"{len(found)} sessions begin with {name}. For all, say {name}*")
    return found


def _with_those_above(folder: str) -> list[str]:
    path = PurePosixPath(folder.replace("\\", "/"))
    return list(map(str, (path, *path.parents)))


def _summed_up(spans: pl.LazyFrame) -> list[dict[str, Any]]:
    sessions = spans.group_by("trace_id").agg(
        pl.first("user", "agent", "folders"),
        session=pl.first("session_id"),
        project=pl.coalesce("cwd", "repo").first(),
        parent=pl.max("linked_trace_id"),
        began=pl.min("start"),
        last_activity=pl.max("end"),
        first_reply=pl.col("start").filter(is_model_call).min(),
    )
    return sessions.collect().to_dicts()


def held_content(config: Config) -> dict[str, int]:
    """How many sessions and recordings have content here, and the size of their files."""
    recordings = [recording for recording in sealing.recordings(config) if recording.has_content]
    traces, size = {r.trace_id for r in recordings}, sum(r.file.stat().st_size for r in recordings)
    for job in _each_store(config, {"config": config}):
        traces |= job.store.sessions_with_content()
        size += job.store.bytes_with_content()
    return {"sessions": len(traces), "recordings": len(recordings), "bytes": size}
