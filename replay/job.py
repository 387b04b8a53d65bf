"""What all jobs share: their options, their workers, and a store that is up to date."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import date
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypedDict, TypeVar

from replay.agents.folders import Places, usual_places
from replay.config import Config
from replay.runtime.watcher import Watcher
from replay.selection import DAY_MS, Selection
from replay.sources.content import ContentPolicy
from replay.sources.discovery import JOURNAL_SUFFIX, resolved
from replay.store.records import Family
from replay.store.refresh import read_in_chunks
from replay.store.store import Store

if TYPE_CHECKING:
    import polars as pl

    from replay.runtime.workers import Workers
    from replay.store.batches import Batch
    from replay.trace.finality import Horizon

Result = TypeVar("Result")
AnyPath = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """Named as the command line's flags are."""

    since: date | str | None
    until: date | str | None
    agent: str | None
    tz: str | None
    user: str | None
    with_content: bool
    scheduler: str | None
    #: The default reads this process's variables.
    config: Config
    watcher: Watcher


class Job:
    def __init__(self, paths: Iterable[AnyPath], options: Options, exits: ExitStack) -> None:
        self.config = config = options.get("config") or Config()
        self.watcher = options.get("watcher") or Watcher()
        self.selection = Selection.parse(
            config,
            options.get("since"),
            options.get("until"),
            options.get("agent"),
            options.get("tz"),
        )
        self.policy = ContentPolicy(config, options.get("with_content", False))
        self._paths = sorted({resolved(config.expanded(os.fspath(path))) for path in paths})
        #: For the spans that name none.
        self.user = options.get("user") or (None if self._paths else config.get("REPLAY_USER"))
        if address := options.get("scheduler"):
            from replay.runtime.cluster import Cluster

            self.workers = exits.enter_context(closing(Cluster(address)))
        self._seal_abandoned_journals()
        self.store = exits.enter_context(Store(config.home / "store", self._paths))
        self.intake = self.store.refresh(
            self._search,
            self.policy,
            lambda files: read_in_chunks(self.policy, self.workers, self.watcher, files),
        )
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
        """Rebuild batch by batch, oldest first. `work` runs where the batch does, so it pickles."""
        if families is None:
            families = self.families()
        task = partial(_rebuild_then, work, horizon, with_ids)
        batches = self.store.batches(families, self.policy, with_ids)
        with self.watcher.stage(title, len(families)) as advance:
            for done, result in self.workers.compute(task, batches):
                yield done, result
                advance(len(done))

    def covered(self) -> list[Family]:
        """A span may end after its family's last entry, so `--since` leaves a day to spare."""
        return [f for f in self.store.families() if f.last + DAY_MS >= self.selection.start]

    def families(self) -> list[int]:
        return [family.id for family in self.covered()]

    def _seal_abandoned_journals(self) -> None:
        recordings = self.config.recordings
        if recordings.is_dir() and any(n.endswith(JOURNAL_SUFFIX) for n in os.listdir(recordings)):
            from replay.recorder.sealing import seal_abandoned

            seal_abandoned(self.config, self.watcher)

    def _search(self, projects: list[str]) -> Places:
        return Places(self._paths) if self._paths else usual_places(self.config, projects)


@contextmanager
def start(paths: Iterable[AnyPath], options: Options) -> Iterator[Job]:
    if unknown := options.keys() - Options.__optional_keys__:  # else a misspelt dry run would send
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    with ExitStack() as exits:
        yield Job(paths, options, exits)


def _rebuild_then(
    work: Callable[["pl.LazyFrame"], Result],
    horizon: "Horizon | None",
    with_ids: bool,
    batch: "Batch",
) -> tuple[list[int], Result]:
    from replay.trace.rebuild import rebuild

    spans = rebuild(batch.events(), batch.bundled_spans(), batch.copies, horizon, with_ids)
    return batch.families, work(spans)
