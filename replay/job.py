"""What all jobs share: their options, their workers, and a store that is up to date."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, TypeVar

from replay.agents.folders import Places, usual_places
from replay.config import Config
from replay.privacy.exclusion import Exclusion, Worktrees
from replay.runtime import leftovers
from replay.runtime.watcher import Watcher
from replay.selection import DAY_MS, Selection
from replay.sources.content import ContentPolicy
from replay.sources.discovery import JOURNAL_SUFFIX, resolved
from replay.store import shelf
from replay.store.records import Chunk, Family
from replay.store.refresh import Files, read_in_chunks
from replay.store.store import Intake, Store
from replay.teams.attribution import Attribution, People, Typed, Where
from replay.teams.repos import Repos

if TYPE_CHECKING:
    import polars as pl

    from replay.runtime.workers import Workers
    from replay.store.batches import Batch
    from replay.trace.finality import Horizon

Result = TypeVar("Result")
#: Content that is to be sent stays in the store, and content for a review does not.
ContentUse = Literal["send", "review"] | None
AnyPath = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """The keywords that all jobs take, named as the command line's flags are."""

    #: The first and last day: a date, `2027-01-31`, `2027-01`, `today`, `yesterday` or `7d`.
    since: date | str | None
    until: date | str | None
    #: `pi` or `omp`, for that agent's sessions alone.
    agent: str | None
    #: The time zone of the days, such as `Europe/Paris`. The default is the local one.
    tz: str | None
    #: Labels the sessions that have no user. It does not filter.
    user: str | None
    #: Values or patterns to keep, as in `{"repo": "acme/*", "team": ["web", "payments"]}`.
    where: Typed | None
    #: A CSV file of labels by user.
    people: AnyPath | None
    #: Includes prompts, answers and tools' text, redacted.
    with_content: bool
    #: The address of a Dask scheduler to run the batches on.
    scheduler: str | None
    #: The default reads this process's variables.
    config: Config
    #: Is told of progress and notes. The default ignores them.
    watcher: Watcher


class HeadStart(NamedTuple):
    """Work on spans that a job will want for every family, to be done as the files are read.

    The workers then have the events at hand. They take a family to be whole within their files,
    and if it is not, its id is one that the store never has.
    """

    work: Callable[["pl.LazyFrame"], Any]
    #: Takes the store's folder, some families and their result.
    keep: Callable[[Path, list[int], Any], None]


class Job:
    """One command's view of the sessions: a store, with the options to read it by.

    `start` and `on_store` make one.
    """

    store: Store
    #: What `start` found in the files.
    intake: Intake

    def __init__(
        self, paths: Iterable[AnyPath], options: Options, exits: ExitStack, use: ContentUse
    ) -> None:
        self._exits, self._use = exits, use
        self.config = config = options.get("config") or Config()
        self.watcher = options.get("watcher") or Watcher()
        self.selection = Selection.parse(
            config,
            options.get("since"),
            options.get("until"),
            options.get("agent"),
            options.get("tz"),
        )
        self.policy = (
            ContentPolicy.for_sending(config, with_content=options.get("with_content", False))
            if use
            else ContentPolicy(config)
        )
        self._paths = sorted({resolved(config.expanded(os.fspath(path))) for path in paths})
        #: For the spans that name none.
        self.user = options.get("user") or (None if self._paths else config.get("REPLAY_USER"))
        self.where = Where(config, options.get("where") or {})
        self.people = People([], {})
        if people := options.get("people"):
            from replay.teams.people import read_people

            self.people = read_people(Path(config.expanded(os.fspath(people))))
        if address := options.get("scheduler"):
            from replay.runtime.cluster import Cluster

            self.workers = exits.enter_context(closing(Cluster(address)))

    def open_refreshed(self, head_start: HeadStart | None) -> None:
        """Opens the store of the job's PATHs, and brings it up to date with their files."""
        self._head_start = head_start
        home = self.config.home
        leftovers.sweep_home(home)
        self._seal_abandoned_journals()
        folder = shelf.folder_for(home, self._paths)
        if self._use == "review" and self.policy.forms:
            folder = _scratch_copy(folder, self._exits)
        self.store = self._exits.enter_context(Store(folder, is_usual=not self._paths))
        self.intake = self._refreshed()
        #: The one moment by which all of the job's spans are final or not.
        self.began = time.time()

    @cached_property
    def workers(self) -> "Workers":
        from replay.runtime.workers import Workers

        return Workers()

    def over_spans(
        self,
        work: Callable[["pl.LazyFrame"], Result],
        families: list[int] | None = None,
        horizon: "Horizon | None" = None,
        title: str = "Rebuilding",
        with_ids: bool = True,
    ) -> Iterator[tuple[list[int], Result]]:
        """Rebuilds spans in batches, oldest first, and yields the families and `work`'s result.

        `work` runs where the batch does, so it must pickle.
        """
        if families is None:
            families = self.families()
        task = partial(_rebuild_then, work, horizon, with_ids)
        batches = self.store.batches(families, self.policy, with_ids)
        with self.watcher.stage(title, len(families)) as advance:
            for done, result in self.workers.compute(task, batches):
                yield done, result
                advance(len(done))

    def covered(self) -> list[Family]:
        """The families that may have spans in the selected days.

        A span may end after its family's last entry, so `--since` leaves a day to spare.
        """
        return [f for f in self.store.families() if f.last + DAY_MS >= self.selection.start]

    def families(self) -> list[int]:
        return [family.id for family in self.covered()]

    @cached_property
    def exclusion(self) -> Exclusion:
        if self.config.exclude:
            Worktrees(self.config).learn(self.store.working_directories())
        return Exclusion(self.config)

    def cleared(self, families: list[int]) -> set[str]:
        """The trace ids of these families' sessions that `exclude` does not hold back."""
        batches = self.over_spans(partial(_cleared, self.exclusion), families, with_ids=False)
        return {trace for _, traces in batches for trace in traces}

    @cached_property
    def attribution(self) -> Attribution:
        """What gives each session its user, repo and labels.

        The config file's labels are for this machine's own sessions, as its user is.
        """
        labels = {} if self._paths else self.config.labels
        return Attribution(self._repos(), self.user, labels, self.people)

    def _repos(self) -> Repos:
        (repos := Repos(self.config)).learn(self.store.working_directories())
        return repos

    def _refreshed(self) -> Intake:
        """Reads the files that have changed, in two passes if content and `exclude` are both on.

        Whether a session is excluded depends on its kin, so content is read only after them.
        """
        policy = self.policy
        if not (policy.forms and self.config.exclude):
            return self._refresh(policy)
        first = self._refresh(ContentPolicy(self.config))
        families, traces = self.store.awaiting_content(policy)
        policy.excluded = dict.fromkeys(traces, True) | dict.fromkeys(self.cleared(families), False)
        second = self._refresh(policy)
        return second._replace(files_read=max(first.files_read, second.files_read))

    def _refresh(self, policy: ContentPolicy) -> Intake:
        intake = self.store.refresh(self._search, policy, partial(self._read, policy))
        if intake.files_read:  # their checkouts may be gone by the time that anyone asks
            Worktrees(self.config).learn(self.store.working_directories())
            self._repos()
        return intake

    def _read(self, policy: ContentPolicy, files: Files) -> Iterator[Chunk]:
        head_start = self._head_start
        early = partial(_rebuild_early, head_start.work) if head_start else None
        for chunk in read_in_chunks(policy, files, self.workers, self.watcher, early):
            yield chunk
            if head_start and chunk.early:
                head_start.keep(self.store.folder, *chunk.early)

    def _seal_abandoned_journals(self) -> None:
        recordings = self.config.recordings
        if recordings.is_dir() and any(n.endswith(JOURNAL_SUFFIX) for n in os.listdir(recordings)):
            from replay.recorder.sealing import seal_abandoned

            seal_abandoned(self.config, self.watcher)

    def _search(self, projects: list[str]) -> Places:
        return Places(self._paths) if self._paths else usual_places(self.config, projects)


@contextmanager
def start(
    paths: Iterable[AnyPath],
    options: Options,
    use: ContentUse = None,
    head_start: HeadStart | None = None,
) -> Iterator[Job]:
    """A job on the files in `paths`, or else in the usual folders."""
    if unknown := options.keys() - Options.__optional_keys__:  # else a misspelt dry run would send
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    with ExitStack() as exits:
        (job := Job(paths, options, exits, use)).open_refreshed(head_start)
        yield job


@contextmanager
def on_store(folder: Path, options: Options) -> Iterator[Job]:
    """A job on a store as it stands. It reads no session file, and has no `intake`."""
    with ExitStack() as exits:
        job = Job((), options, exits, use=None)
        job.store = exits.enter_context(Store(folder, is_usual=folder.name == shelf.USUAL))
        job.store.open_as_it_is(job.policy.forgotten)
        yield job


def _scratch_copy(store: Path, exits: ExitStack) -> Path:
    """Copies a store's parts to a folder that goes with the job.

    Its parts describe themselves, and so bring the sessions whose files are gone.
    """
    import shutil

    scratch = exits.enter_context(leftovers.scratch_folder(store.parent))
    for part in store.glob("*.parquet") if store.name == shelf.USUAL else ():
        with suppress(FileNotFoundError):
            shutil.copy(part, scratch)
    return scratch


def _cleared(exclusion: Exclusion, spans: "pl.LazyFrame") -> list[str]:
    sessions = spans.select("trace_id", "folders").unique().collect().iter_rows()
    return [trace for trace, folders in sessions if not exclusion.holds_back(folders)]


def _rebuild_then(
    work: Callable[["pl.LazyFrame"], Result],
    horizon: "Horizon | None",
    with_ids: bool,
    batch: "Batch",
) -> tuple[list[int], Result]:
    from replay.trace.rebuild import rebuild

    spans = rebuild(batch.events(), batch.bundled_spans(), batch.copies, horizon, with_ids=with_ids)
    return batch.families, work(spans)


def _rebuild_early(
    work: Callable[["pl.LazyFrame"], Result], events: "pl.DataFrame", copies: "pl.DataFrame"
) -> tuple[list[int], Result]:
    from replay.trace.rebuild import rebuild

    spans = rebuild([events], [], copies, horizon=None, with_ids=False)
    return copies["family"].unique().to_list(), work(spans)
