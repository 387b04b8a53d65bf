"""A store: Parquet parts of events, kept up to date with the files that they were read from."""

import os
import sqlite3
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from replay.agents.folders import Places
from replay.errors import TryLater
from replay.privacy.forgotten import Forgotten
from replay.runtime import disk
from replay.sources.content import ContentPolicy
from replay.sources.discovery import Listing, Source, storable
from replay.store import upkeep
from replay.store.catalog import Catalog
from replay.store.parts import DamagedPart, Parts
from replay.store.records import FORMAT, Copy, Family
from replay.store.refresh import Changes, Reader, add_readings, replace_readings

if TYPE_CHECKING:
    from replay.store.batches import Batch

LOCK_SECONDS = 60
#: Says where to look, given the working directories of the sessions that are known so far.
Search = Callable[[list[str]], Places]


class DamagedCatalog(Exception):
    pass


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
    """One store's catalog and parts. After `refresh`, a snapshot that other runs do not disturb."""

    def __init__(self, folder: Path, is_usual: bool) -> None:
        self.folder = folder
        #: The usual store keeps whatever it has once read.
        self.is_usual = is_usual
        self._parts = Parts(self.folder)
        self._opened = ExitStack()

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._opened:
            if error and self._recover_from(error):
                raise TryLater(f"a file in {self.folder} was damaged. The next run rebuilds it")

    def refresh(self, search: Search, policy: ContentPolicy, read: Reader) -> Intake:
        try:
            return self._refresh(search, policy, read)
        except (sqlite3.DatabaseError, DamagedCatalog, DamagedPart) as error:
            if not self._recover_from(error):
                raise
            return self._refresh(search, policy, read)

    def open_as_it_is(self, forgotten: Forgotten) -> None:
        """Opens the store without looking at its source files, which may be gone or far away."""
        catalog = self._open()
        if upkeep.is_due(catalog, self._parts, forgotten):
            with self._writing():
                self._mend_parts((), [])
                self._erase(forgotten)
                self._tidy()
        catalog.take_snapshot()

    def scrub(self, content_of: Container[str] | None) -> None:
        """Drops the content of these sessions, or of all, and every trace of what has gone."""
        from replay.store import erasing

        catalog, parts = self._catalog, self._parts
        catalog.drop_snapshot()

        def is_meant(copy: Copy) -> bool:
            return content_of is None or copy.trace_id in content_of

        with self._writing():
            if content_of is None or content_of:
                names = catalog.parts_in_use()
                with catalog.transaction():
                    copies = (copy for name in names for copy in catalog.copies_in(name))
                    catalog.drop_gates(copy.path for copy in copies if is_meant(copy))
                erasing.rewrite(catalog, parts, names, partial(erasing.without_content, is_meant))
            self._tidy()
            self._drop_what_is_not_rewritten()
            catalog.vacuum()
            if not catalog.empty_log() or catalog.has_retired_parts():
                raise TryLater("another run is reading the store. Run this again when it has ended")

    def sessions_with_content(self) -> set[str]:
        return self._catalog.sessions_with_content()

    def damaged_files(self) -> list[Path]:
        """The unreadable parts that were kept because they held the only copy of something."""
        return [*self.folder.glob("*.damaged")]

    def bytes_with_content(self) -> int:
        return sum(os.path.getsize(self.folder / n) for n in self._catalog.parts_with_content())

    def awaiting_content(self, policy: ContentPolicy) -> tuple[list[int], set[str]]:
        """The families that a refresh would read for their content, and their sessions."""
        families = self._catalog.awaiting_content(policy.forms, policy.signature)
        return families, self._catalog.traces_of(families)

    def families(self) -> list[Family]:
        """All families, oldest first."""
        return self._catalog.families()

    def sources(self) -> list[Source]:
        """The files that are still there."""
        return self._catalog.sources()

    def has_bundles(self) -> bool:
        return self._catalog.has_bundles()

    def working_directories(self) -> list[str]:
        return self._catalog.working_directories()

    def batches(
        self, families: list[int], policy: ContentPolicy, whole_spans: bool
    ) -> Iterator["Batch"]:
        from replay.store.batches import batches

        return batches(self._catalog, self._parts, families, policy, whole_spans)

    def _open(self) -> Catalog:
        self._opened.close()
        self._catalog = catalog = self._opened.enter_context(closing(Catalog(self.folder)))
        if catalog.may_be_mixed or catalog.format < FORMAT:
            with self._writing():
                self._prepare_catalog()
        return catalog

    def _refresh(self, search: Search, policy: ContentPolicy, read: Reader) -> Intake:
        catalog = self._open()
        catalog.take_snapshot()
        places, files_read = search(catalog.working_directories()), 0
        problems: list[str] = []
        while True:
            listing = Listing(places, any_name=not self.is_usual, skip=str(self.folder.parent))
            problems += listing.problems
            if not Changes(catalog, self._parts, listing.stamps, policy):
                break
            catalog.drop_snapshot()
            with self._writing():
                self._mend_parts(listing.stamps, problems)
                self._erase(policy.forgotten)
                files_read += self._update(listing, policy, read, problems)
                self._tidy()
                catalog.take_snapshot()
            # A new session can lead to a project that keeps its others elsewhere.
            searched, places = places, search(catalog.working_directories())
            if places == searched:
                break
        return Intake(
            searched=[*places.roots, *places.flat],
            files=len(listing.stamps),
            files_read=files_read,
            files_skipped=catalog.count_skipped_files(),
            torn=catalog.torn_lines(),
            problems=list(dict.fromkeys(problems)),
            has_sessions=catalog.has_copies(),
        )

    def _prepare_catalog(self) -> None:
        catalog = self._catalog
        if catalog.may_be_mixed and not catalog.is_sound():
            raise DamagedCatalog
        catalog.migrate()
        if catalog.may_be_mixed and self.is_usual:
            upkeep.adopt(catalog, self._parts, upkeep.with_orphans(catalog, self._parts))
        catalog.empty_log()

    def _mend_parts(self, listed: Iterable[str], problems: list[str]) -> None:
        catalog, parts = self._catalog, self._parts
        strange = parts.unknown_to(catalog)
        if self.is_usual:
            upkeep.adopt(catalog, parts, strange)
        else:
            with catalog.transaction():
                for name in strange:  # known, and so swept
                    catalog.add_part(name, parts.stamp_of(name), [])
        suspects = parts.changed_since(catalog)
        lost = list(upkeep.drop_damaged(catalog, parts, suspects, set(map(storable, listed))))
        problems += lost if self.is_usual else []

    def _update(
        self, listing: Listing, policy: ContentPolicy, read: Reader, problems: list[str]
    ) -> int:
        """Reads the new and changed files into the store, and returns how many there were.

        Each chunk is committed as it comes, so an interrupted run keeps what it has read.
        """
        catalog, parts = self._catalog, self._parts
        changes = Changes(catalog, parts, listing.stamps, policy)
        with catalog.transaction():
            catalog.drop_files(changes.gone)
            catalog.drop_copies_from([] if self.is_usual else changes.gone)
        for results, found, _ in read(changes.to_read):
            with catalog.transaction():
                if self.is_usual:
                    add_readings(catalog, parts, found)
                else:
                    replace_readings(catalog, parts, results, found)
                catalog.note_files(results)
            problems += [f"{r.path}: {r.problem}" for r in results if r.problem]
        return len(changes.to_read)

    def _erase(self, forgotten: Forgotten) -> None:
        catalog = self._catalog
        if catalog.forgotten != forgotten.signature:
            from replay.store import erasing

            change = partial(erasing.without_forgotten, forgotten)
            erasing.rewrite(catalog, self._parts, catalog.parts_in_use(), change)
            self._drop_what_is_not_rewritten()
            with catalog.transaction():
                catalog.drop_files_without_copies()
                catalog.note_forgotten(forgotten.signature)
            catalog.vacuum()

    def _drop_what_is_not_rewritten(self) -> None:
        for file in (*self.folder.glob("rollup-*"), *self.damaged_files()):
            file.unlink(missing_ok=True)

    def _tidy(self) -> None:
        from replay.store import erasing, families

        catalog = self._catalog
        if sourceless := catalog.content_without_a_source():
            change = partial(erasing.without_content, lambda copy: copy.id in sourceless)
            erasing.rewrite(catalog, self._parts, sorted({*sourceless.values()}), change)
        erasing.rewrite(catalog, self._parts, catalog.soiled_parts())
        upkeep.compact(catalog, self._parts)
        if not catalog.is_linked:
            with catalog.transaction():
                catalog.link_families(families.moved_copies(catalog.kin()))
        upkeep.sweep(catalog, self._parts)
        catalog.empty_log()

    def _recover_from(self, error: BaseException) -> bool:
        """Arrange for what is damaged to be made again. False for any other kind of error."""
        if isinstance(error, DamagedPart):
            self._catalog.drop_snapshot()
            with self._catalog.transaction():
                self._catalog.restamp_part(str(error), None)
            return True
        if not (isinstance(error, DamagedCatalog) or disk.is_corruption(error)):
            return False
        self._opened.close()
        with self._writing():
            for file in self.folder.glob("*.sqlite*"):
                file.unlink()
        return True

    def _writing(self) -> AbstractContextManager[None]:
        return disk.locked(self.folder / "write.lock", LOCK_SECONDS, "the store")
