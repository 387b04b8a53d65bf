"""Keeps the parts sound and few. Everything here runs under the store's write lock."""

from collections.abc import Iterator
from contextlib import suppress

from replay.runtime import disk
from replay.store import parts
from replay.store.catalog import Catalog, DamagedPart
from replay.store.records import Part

PART_ROWS = 20_000
MAX_SMALL_PARTS = 8


def drop_damaged(catalog: Catalog, suspects: list[str], listed: set[str]) -> Iterator[str]:
    """Forget what damaged parts held, so that it is read again. Yields what cannot be."""
    for name in suspects:
        with catalog.db as db:
            try:
                catalog.read_part(name)
                db.execute(
                    "UPDATE parts SET stamp = ? WHERE name = ?", [catalog.stamp_of(name), name]
                )
                continue
            except DamagedPart:
                paths = {copy.path for copy in catalog.copies("part = ?", name)}
            db.executemany("DELETE FROM files WHERE path = ?", [[path] for path in paths])
            db.execute("DELETE FROM copies WHERE part = ?", [name])
            db.execute("DELETE FROM parts WHERE name = ?", [name])
            catalog.mark_changed()
        file = catalog.folder / name
        if lost := sorted(paths - listed if paths else ["any session whose file is gone"]):
            with suppress(FileNotFoundError):
                file.rename(file.with_suffix(".damaged"))
            yield from (f"{file} was damaged, and held the only copy of {path}" for path in lost)


def compact(catalog: Catalog) -> None:
    """Merge the parts that are small or mostly outdated, oldest sessions first."""
    found = catalog.db.execute(
        "SELECT part, form = 'bundle', SUM(copies.rows), parts.rows"
        " FROM copies JOIN parts ON name = part GROUP BY part ORDER BY MIN(first)"
    ).fetchall()
    for of_spans in (False, True):
        alike = [(name, live, rows) for name, spans, live, rows in found if spans == of_spans]
        small = [part for part in alike if part[1] < max(PART_ROWS // 4, part[2] // 2)]
        outdated_rows = sum(rows - live for _, live, rows in small)
        if len(small) <= MAX_SMALL_PARTS and outdated_rows < PART_ROWS:
            continue
        group: list[Part] = []
        for name, _, _ in small:
            group.append(Part(catalog.read_part(name), catalog.copies("part = ?", name)))
            full = sum(copy.rows for part in group for copy in part.copies) >= PART_ROWS
            if full or name == small[-1][0]:
                with catalog.db:
                    catalog.add_part(parts.merge(group))
                group = []


def sweep(catalog: Catalog) -> None:
    """Delete the files that nothing refers to, unless another run may still be reading them."""
    with catalog.db as db:
        db.execute("DELETE FROM parts WHERE name NOT IN (SELECT part FROM copies)")
    used = {name for (name,) in catalog.db.execute("SELECT name FROM parts")}
    files = [*catalog.folder.glob("*.parquet"), *catalog.folder.glob(".*.tmp")]
    if unused := [file for file in files if file.name not in used]:
        disk.sync_folder(catalog.folder)
        # A checkpoint stops short of the log's end while any run holds an older snapshot.
        busy, logged, written = catalog.db.execute("PRAGMA wal_checkpoint").fetchone()
        if not busy and logged == written:
            for file in unused:
                file.unlink()
