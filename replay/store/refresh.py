"""Brings a store up to date with the files that were found."""

import json
import os
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from replay.runtime.watcher import Watcher
from replay.sources.discovery import JOURNAL_SUFFIX, size_of
from replay.store.catalog import Catalog
from replay.store.content import ContentPolicy
from replay.store.records import FileResult, storable

if TYPE_CHECKING:
    from replay.runtime.workers import Workers

CHUNK_BYTES = 24 << 20
#: What opening a file costs, as the bytes that could be parsed meanwhile.
FILE_OVERHEAD = 16 << 10


class Changes:
    """How the store differs from the files. Working that out reads neither."""

    def __init__(self, catalog: Catalog, stamps: dict[str, str], policy: ContentPolicy) -> None:
        known = {
            path: None if policy.allows(form) and gate != policy.signature else stamp
            for path, stamp, form, gate in catalog.db.execute(
                "SELECT path, stamp, form, gate FROM files"
            )
        }
        self.to_read = [
            (path, stamp) for path, stamp in stamps.items() if known.pop(storable(path), 0) != stamp
        ]
        self.gone = list(known)
        self.suspect_parts = [
            name
            for name, stamp in catalog.db.execute("SELECT name, stamp FROM parts")
            if catalog.stamp_of(name) != stamp
        ]
        self.linked = bool(catalog.db.execute("SELECT linked FROM state").fetchone()[0])

    def __bool__(self) -> bool:
        return bool(self.to_read or self.gone or self.suspect_parts or not self.linked)


def forget(catalog: Catalog, paths: list[str], keep_sessions: bool) -> None:
    """A journal that is gone has become a recording, so its session is never worth keeping."""
    dropped = [[path] for path in paths if not keep_sessions or path.endswith(JOURNAL_SUFFIX)]
    with catalog.db as db:
        db.executemany("DELETE FROM files WHERE path = ?", [[path] for path in paths])
        if db.executemany("DELETE FROM copies WHERE path = ?", dropped).rowcount > 0:
            catalog.mark_changed()


def read_files(
    catalog: Catalog,
    files: list[tuple[str, str]],
    policy: ContentPolicy,
    keep_sessions: bool,
    workers: "Workers",
    watcher: Watcher,
) -> Iterator[FileResult]:
    """Each chunk is committed as it comes, so an interrupted run keeps what it has read."""
    from replay.store.ingest import ingest

    with watcher.stage("Reading", len(files)) as advance:
        for results, parts in workers.parse(partial(ingest, policy), list(_chunks(files))):
            with catalog.db as db:
                if keep_sessions:  # a session that another has overwritten stays, too
                    replaced = [
                        (copy.path, copy.trace_id) for part in parts for copy in part.copies
                    ]
                    db.executemany("DELETE FROM copies WHERE path = ? AND trace_id = ?", replaced)
                else:
                    db.executemany("DELETE FROM copies WHERE path = ?", [[r.path] for r in results])
                for part in parts:
                    catalog.add_part(part)
                db.executemany("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", map(_file_row, results))
                catalog.mark_changed()
            import_module("polars")  # it is needed next, so load it while the workers read
            advance(len(results))
            yield from results


def _file_row(result: FileResult) -> tuple[str | None, ...]:
    """A file with a problem gets no stamp, so that each run tries it, and names it, again."""
    path, stamp, form, gate, torn, problem = result
    return path, None if problem else stamp, form, gate, json.dumps(torn) if torn else None


def _chunks(files: list[tuple[str, str]]) -> Iterator[list[tuple[str, str]]]:
    """Names begin with the time, so this order puts sessions of the same days in one part."""
    chunk, size = [], 0
    for path, stamp in sorted(files, key=lambda file: os.path.basename(file[0])):
        chunk.append((path, stamp))
        size += FILE_OVERHEAD + size_of(stamp) * (8 if path.endswith((".gz", ".zip")) else 1)
        if size >= CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
