"""What all jobs share: their options, and a store that is up to date."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import date
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypedDict, TypeVar

from replay.config import Config
from replay.runtime.watcher import Watcher
from replay.selection import DAY_MS, Selection
from replay.store.content import ContentPolicy
from replay.store.store import Family, Store

if TYPE_CHECKING:
    import polars as pl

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


class Job(NamedTuple):
    store: Store
    selection: Selection
    #: For the spans that name none.
    user: str | None
    #: The one moment by which all of the job's spans are final or not.
    began: float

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
        with self.store.watcher.stage(title, len(families)) as advance:
            for done, result in self.store.workers.compute(
                task, self.store.batches(families, with_ids)
            ):
                yield done, result
                advance(len(done))

    def covered(self) -> list[Family]:
        """A span may end after its family's last entry, so `--since` leaves a day to spare."""
        return [f for f in self.store.families() if f.last + DAY_MS >= self.selection.start]

    def families(self) -> list[int]:
        return [family.id for family in self.covered()]


@contextmanager
def start(paths: Iterable[AnyPath], options: Options) -> Iterator[Job]:
    if unknown := options.keys() - Options.__optional_keys__:  # else a misspelt dry run would send
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    config, watcher = options.get("config") or Config(), options.get("watcher") or Watcher()
    selection = Selection.parse(
        options.get("since"), options.get("until"), options.get("agent"), options.get("tz")
    )
    policy = ContentPolicy(config, options.get("with_content", False))
    roots = [os.path.expanduser(os.fspath(path)) for path in paths]
    with Store(config, roots, policy, watcher, options.get("scheduler")) as store:
        own = config.get("REPLAY_USER") if store.is_usual else None
        yield Job(store, selection, options.get("user") or own, time.time())


def _rebuild_then(
    work: Callable[["pl.LazyFrame"], Result],
    horizon: "Horizon | None",
    with_ids: bool,
    batch: "Batch",
) -> tuple[list[int], Result]:
    from replay.trace.rebuild import rebuild

    spans = rebuild(batch.events(), batch.bundled_spans(), batch.copies, horizon, with_ids)
    return batch.families, work(spans)
