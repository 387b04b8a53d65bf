"""One store for the usual folders, and a disposable one for each set of PATHs."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from replay.agents.folders import usual_folders
from replay.config import Config
from replay.errors import ReplayError, TryLater, UsageError, cause
from replay.runtime import disk
from replay.runtime.watcher import Watcher
from replay.sources.discovery import JOURNAL_SUFFIX, Listing, is_url
from replay.store import refresh
from replay.store.catalog import Catalog, DamagedPart
from replay.store.content import ContentPolicy
from replay.store.records import storable

if TYPE_CHECKING:
    from replay.runtime.workers import Workers
    from replay.store.batches import Batch

LOCK_SECONDS = 60
KEPT_PATH_STORES = 8
PATH_STORE_GRACE_SECONDS = 86_400


class Family(NamedTuple):
    id: int
    first: int
    last: int
    trace_id: str


class Intake(NamedTuple):
    """What was found in the folders or PATHs."""

    searched: list[str]
    files: int
    files_read: int
    files_skipped: int
    #: The numbers of each file's unreadable lines.
    torn: dict[str, list[int]]
    #: What could not be read. A command that has any exits with 1.
    problems: list[str]
    has_sessions: bool

    @property
    def lines_skipped(self) -> int:
        return sum(map(len, self.torn.values()))


class Store:
    """Up to date once entered, and from then on a snapshot that other runs do not disturb."""

    def __init__(
        self,
        config: Config,
        paths: list[str],
        policy: ContentPolicy,
        watcher: Watcher,
        scheduler: str | None = None,
    ) -> None:
        self.config, self.policy, self.watcher = config, policy, watcher
        self._scheduler = scheduler
        self.is_usual = not paths
        self._roots = sorted(set(map(_resolved, paths))) or list(map(str, usual_folders(config)))
        name = "paths-" + hashlib.sha256(repr(self._roots).encode()).hexdigest()[:16]
        self.folder = config.home / "store" / ("usual" if self.is_usual else name)
        self._exits = ExitStack()

    def __enter__(self) -> "Store":
        with ExitStack() as on_failure:
            on_failure.push(self._exits)
            if self._scheduler:
                self.workers  # noqa: B018 - an unreachable cluster is told at once
            listing = self._list()
            self._prepare_folder()
            try:
                self.intake = self._refresh(listing)
            except (sqlite3.DatabaseError, DamagedPart) as error:
                if not self._recover_from(error):
                    raise
                self.intake = self._refresh(listing)
            on_failure.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._exits:
            if error and self._recover_from(error):
                raise TryLater(f"a file in {self.folder} was damaged. The next run rebuilds it")

    @cached_property
    def workers(self) -> "Workers":
        if self._scheduler:
            from replay.runtime.cluster import Cluster

            return self._exits.enter_context(closing(Cluster(self._scheduler)))
        from replay.runtime.workers import Workers

        return Workers()

    def families(self) -> list[Family]:
        """Oldest first."""
        rows = self._catalog.db.execute(
            "SELECT family, MIN(first), MAX(last), MIN(trace_id) FROM copies"
            " GROUP BY family ORDER BY 2, 4"
        )
        return list(map(Family._make, rows))

    def working_directories(self) -> list[str]:
        rows = self._catalog.db.execute("SELECT DISTINCT cwd FROM copies WHERE cwd NOT NULL")
        return [cwd for (cwd,) in rows]

    def batches(self, families: list[int], whole_spans: bool) -> Iterator["Batch"]:
        from replay.store.batches import batches

        return batches(self._catalog, families, self.policy, whole_spans)

    def _list(self) -> Listing:
        recordings = self.config.recordings
        if recordings.is_dir() and any(n.endswith(JOURNAL_SUFFIX) for n in os.listdir(recordings)):
            from replay.recorder.sealing import seal_abandoned

            seal_abandoned(self.config, self.watcher)
        return Listing(self._roots, any_name=not self.is_usual, skip=str(self.folder.parent))

    def _prepare_folder(self) -> None:
        if not self.is_usual and not self.folder.exists():
            _drop_old_path_stores(self.folder.parent)
        try:
            os.utime(disk.private_folder(self.folder))
        except OSError as error:
            raise ReplayError(
                f"REPLAY_HOME cannot be used: {error.filename}: {cause(error)}"
            ) from None

    def _refresh(self, listing: Listing) -> Intake:
        self._catalog = catalog = Catalog(self.folder)
        self._exits.callback(catalog.db.close)
        problems, files_read = list(listing.problems), 0
        catalog.db.execute("BEGIN")
        if not catalog.version or refresh.Changes(catalog, listing.stamps, self.policy):
            catalog.db.rollback()
            with self._writing():
                files_read = self._update(listing.stamps, problems)
                catalog.db.execute("BEGIN")
                catalog.db.execute("SELECT * FROM state").fetchall()  # takes the snapshot
        files = catalog.db.execute(
            "SELECT path, torn FROM files WHERE stamp NOT NULL AND form IS NULL OR torn NOT NULL"
        ).fetchall()
        torn = {path: json.loads(lines) for path, lines in files if lines}
        skipped = len(files) - len(torn)
        found = bool(catalog.db.execute("SELECT 1 FROM copies LIMIT 1").fetchall())
        return Intake(self._roots, len(listing.stamps), files_read, skipped, torn, problems, found)

    def _update(self, stamps: dict[str, str], problems: list[str]) -> int:
        catalog = self._catalog
        if not catalog.version:
            catalog.create(adopt=self.is_usual)
        changes = refresh.Changes(catalog, stamps, self.policy)
        if changes.suspect_parts:
            from replay.store.upkeep import drop_damaged

            lost = list(drop_damaged(catalog, changes.suspect_parts, set(map(storable, stamps))))
            problems += lost if self.is_usual else []
            changes = refresh.Changes(catalog, stamps, self.policy)
        refresh.forget(catalog, changes.gone, self.is_usual)
        for result in refresh.read_files(
            catalog, changes.to_read, self.policy, self.is_usual, self.workers, self.watcher
        ):
            if result.problem:
                problems.append(f"{result.path}: {result.problem}")

        from replay.store import families, upkeep

        upkeep.compact(catalog)
        with catalog.db as db:
            families.assign_families(db)
            db.execute("UPDATE state SET linked = TRUE")
        upkeep.sweep(catalog)
        return len(changes.to_read)

    def _recover_from(self, error: BaseException) -> bool:
        """Arrange for what is damaged to be made again. False for any other kind of error."""
        if isinstance(error, DamagedPart):
            self._catalog.db.rollback()
            with self._catalog.db as db:
                db.execute("UPDATE parts SET stamp = '' WHERE name = ?", [str(error)])
            return True
        if not disk.is_corruption(error):
            return False
        if hasattr(self, "_catalog"):
            self._catalog.db.close()
        with self._writing():
            for file in self.folder.glob("*.sqlite*"):
                file.unlink()
        return True

    def _writing(self) -> AbstractContextManager[None]:
        return disk.locked(self.folder / "write.lock", LOCK_SECONDS, "the store")


def _resolved(path: str) -> str:
    if is_url(path):
        scheme, _, rest = path.partition("://")
        if ":" in rest.partition("/")[0].rpartition("@")[0]:
            raise UsageError(f"a {scheme}:// PATH must not hold credentials. Set them as variables")
        return path
    if not os.path.exists(path):
        raise UsageError(f"{path}: no such file or folder")
    if not (os.path.isfile(path) or os.path.isdir(path)):
        raise UsageError(f"{path}: not a file or folder. Save a pipe's data to a file first")
    return os.path.abspath(path)


def _drop_old_path_stores(stores: Path) -> None:
    """The grace spares a store that another run is using."""
    import shutil
    import time

    for folder in sorted(stores.glob("paths-*"), key=os.path.getmtime)[:-KEPT_PATH_STORES]:
        if time.time() - folder.stat().st_mtime > PATH_STORE_GRACE_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)
