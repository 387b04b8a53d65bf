"""Keeps the parts known, sound and few. Everything here runs under the store's write lock."""

from collections.abc import Iterator
from itertools import chain

from replay.privacy.forgotten import Forgotten
from replay.runtime import disk
from replay.store.catalog import Catalog
from replay.store.parts import DamagedPart, Parts
from replay.store.records import Copy, Part

PART_ROWS = 20_000
MAX_SMALL_PARTS = 8


def is_due(catalog: Catalog, parts: Parts, forgotten: Forgotten) -> bool:
    return (
        bool(parts.changed_since(catalog) or parts.unknown_to(catalog))
        or catalog.has_retired_parts()
        or not catalog.is_linked
        or catalog.forgotten != forgotten.signature
    )


def adopt(catalog: Catalog, parts: Parts, names: list[str]) -> None:
    """Take in parts that the catalog does not know. They may be the only copy of a session.

    Their files are read again, which sorts out what is outdated.
    """
    with catalog.transaction():
        for name in names:
            copies = _copies_in(parts, name)
            catalog.add_part(name, parts.stamp_of(name) if copies else None, copies)
            catalog.drop_files(copy.path for copy in copies)
            catalog.note_forgotten(None)  # it may come from a backup


def with_orphans(catalog: Catalog, parts: Parts) -> list[str]:
    """The known parts that hold a session which the catalog has lost sight of."""
    known = sorted(catalog.known_parts())
    return [name for name in known if _without_a_successor(catalog, _copies_in(parts, name))]


def _copies_in(parts: Parts, name: str) -> list[Copy]:
    """The copies that a part's own metadata lists. A damaged part gives none."""
    from replay.store.packing import copies_in

    try:
        return copies_in(parts.read(name))
    except DamagedPart:
        return []


def drop_damaged(
    catalog: Catalog, parts: Parts, suspects: list[str], listed: set[str]
) -> Iterator[str]:
    """Forget what damaged parts held, so that it is read again. Yields what cannot be."""
    files = catalog.files().items() if suspects else ()
    readable = listed - {path for path, file in files if not file.form}
    for name in suspects:
        with catalog.transaction():
            try:
                parts.read(name)
                catalog.restamp_part(name, parts.stamp_of(name))
                continue
            except DamagedPart:
                held = catalog.copies_in(name)
            catalog.drop_files(copy.path for copy in held)
            catalog.drop_copies(held)
            catalog.drop_parts([name])
        file = parts.folder / name
        lost = {c.path for c in _without_a_successor(catalog, held) if c.path not in readable}
        if file.exists():  # else a later catalog may have merged it away
            lost |= {f"earlier calls in {copy.path}" for copy in held if copy.form == "remains"}
            lost |= set() if held else {"any session whose file is gone"}
            if lost:
                file.rename(file.with_suffix(".damaged"))
        file.unlink(missing_ok=True)
        for what in sorted(lost):
            yield f"{file} was damaged, and held the only copy of {what}"


def _without_a_successor(catalog: Catalog, copies: list[Copy]) -> list[Copy]:
    """The `copies` of which the catalog has no reading that reaches as late."""
    reach: dict[tuple[str, str], int] = {}
    for known in chain.from_iterable(catalog.copies_from(copy.path for copy in copies).values()):
        reach[known.subject] = max(known.last, reach.get(known.subject, 0))
    return [copy for copy in copies if reach.get(copy.subject, -1) < copy.last]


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
    with catalog.transaction():
        retired = catalog.retire_unused_parts()
    if retired:
        disk.sync_folder(parts.folder)
        if catalog.no_one_reads_an_older_state():
            for name in retired:
                (parts.folder / name).unlink(missing_ok=True)
            with catalog.transaction():
                catalog.drop_parts(retired)
