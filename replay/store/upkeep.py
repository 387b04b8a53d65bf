"""Keeps the parts known, sound and few. Everything here runs under the store's write lock."""

from collections.abc import Iterator
from contextlib import suppress

from replay.runtime import disk
from replay.store.catalog import Catalog
from replay.store.parts import DamagedPart, Parts
from replay.store.records import Copy, Part

PART_ROWS = 20_000
MAX_SMALL_PARTS = 8


def adopt(catalog: Catalog, parts: Parts, names: list[str]) -> None:
    """Take in parts that the catalog does not know. They may be the only copy of a session.

    Their files are read again, which sorts out what is outdated.
    """
    with catalog.transaction():
        for name in names:
            from replay.store.packing import copies_in

            try:
                copies = copies_in(parts.read(name))
                catalog.add_part(name, parts.stamp_of(name), copies)
                catalog.forget_files(copy.path for copy in copies)
            except DamagedPart:
                catalog.add_part(name, "", [])


def drop_damaged(
    catalog: Catalog, parts: Parts, suspects: list[str], listed: set[str]
) -> Iterator[str]:
    """Forget what damaged parts held, so that it is read again. Yields what cannot be."""
    for name in suspects:
        with catalog.transaction():
            try:
                parts.read(name)
                catalog.restamp_part(name, parts.stamp_of(name))
                continue
            except DamagedPart:
                held = catalog.copies_in(name)
            catalog.forget_files(copy.path for copy in held)
            catalog.drop_copies(held)
            catalog.forget_parts([name])
        file, lost = parts.folder / name, _without_a_successor(catalog, held) - listed
        if not held and file.exists():
            lost = {"any session whose file is gone"}
        with suppress(FileNotFoundError):
            file.rename(file.with_suffix(".damaged")) if lost else file.unlink()
        yield from (
            f"{file} was damaged, and held the only copy of {path}" for path in sorted(lost)
        )


def _without_a_successor(catalog: Catalog, gone: list[Copy]) -> set[str]:
    """The paths of those that no later reading has replaced."""
    reach: dict[tuple[str, str], int] = {}
    for copies in catalog.copies_from(copy.path for copy in gone).values():
        for copy in copies:
            reach[copy.path, copy.trace_id] = max(
                copy.last, reach.get((copy.path, copy.trace_id), 0)
            )
    return {copy.path for copy in gone if reach.get((copy.path, copy.trace_id), -1) < copy.last}


def compact(catalog: Catalog, parts: Parts) -> None:
    """Merge the parts that are small or mostly outdated, oldest sessions first."""
    from replay.store.packing import pack, rows_of

    uses = catalog.part_uses()
    for of_bundle in (False, True):
        alike = [use for use in uses if use.of_bundle == of_bundle]
        small = [use for use in alike if use.live_rows < max(PART_ROWS // 4, use.rows // 2)]
        outdated_rows = sum(use.rows - use.live_rows for use in small)
        if len(small) <= MAX_SMALL_PARTS and outdated_rows < PART_ROWS:
            continue
        group: list[Part] = []
        for use in small:
            group.append(Part(parts.read(use.name), catalog.copies_in(use.name)))
            copies = [copy for part in group for copy in part.copies]
            if sum(copy.rows for copy in copies) >= PART_ROWS or use is small[-1]:
                with catalog.transaction():
                    parts.add(pack(rows_of(group), copies), catalog)
                group = []


def sweep(catalog: Catalog, parts: Parts) -> None:
    """Delete the parts that this catalog has retired, unless another run may still read them."""
    for draft in parts.folder.glob(".*.tmp"):
        draft.unlink()
    with catalog.transaction():
        retired = catalog.retire_unused_parts()
    if retired:
        disk.sync_folder(parts.folder)
        if catalog.no_one_reads_an_older_state():
            for name in retired:
                (parts.folder / name).unlink(missing_ok=True)
            with catalog.transaction():
                catalog.forget_parts(retired)
