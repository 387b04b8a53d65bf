"""Brings a store up to date with the files that were found, under its write lock."""

import os
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from replay.runtime.watcher import Watcher
from replay.sources.content import ContentPolicy
from replay.sources.discovery import size_of, storable
from replay.store import upkeep
from replay.store.catalog import Catalog
from replay.store.parts import Parts
from replay.store.records import Chunk, FileResult, Part, unnamed

if TYPE_CHECKING:
    import polars as pl

    from replay.runtime.workers import Workers

CHUNK_BYTES = 84 << 20
#: With content, what waits to be written is many times larger, and chunks are smaller by this.
CONTENT_SHARE = 3
#: What opening a file costs, as the bytes that could be parsed meanwhile.
FILE_OVERHEAD = 16 << 10
Files = list[tuple[str, str]]
#: Takes paths with their stamps, and yields what some of them held at a time.
Reader = Callable[[Files], Iterator[Chunk]]
#: Work that a worker does on the events that it has just read, and their copies.
Early = Callable[["pl.DataFrame", "pl.DataFrame"], object]
_STAMP = re.compile(r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d")
_RECORDED = re.compile(r"(\d{10})\d{3}-")


class Changes:
    """How the store differs from the files. Working that out reads neither."""

    def __init__(
        self, catalog: Catalog, parts: Parts, stamps: dict[str, str], policy: ContentPolicy
    ) -> None:
        known = {
            path: None if (gate or policy.allows(form)) and gate != policy.signature else stamp
            for path, (stamp, form, gate) in catalog.files().items()
        }
        names = {path: storable(path) for path in stamps}
        if policy.forgotten.sessions:
            hashes = ((path, unnamed(name)) for path, name in names.items() if name not in known)
            names |= {path: hashed for path, hashed in hashes if hashed in known}
        self.to_read = [file for file in stamps.items() if known.get(names[file[0]]) != file[1]]
        self.gone = list(known.keys() - names.values())
        self._upkeep_due = upkeep.is_due(catalog, parts, policy.forgotten)

    def __bool__(self) -> bool:
        return bool(self.to_read or self.gone or self._upkeep_due)


def read_in_chunks(
    policy: ContentPolicy, files: Files, workers: "Workers", watcher: Watcher, early: Early | None
) -> Iterator[Chunk]:
    chunks = list(_chunks(files, CHUNK_BYTES // CONTENT_SHARE if policy.forms else CHUNK_BYTES))
    with watcher.stage("Reading", len(files)) as advance:
        for chunk in workers.parse(partial(_ingest, policy, early), chunks):
            yield chunk
            import_module("polars")  # it is needed next, so load it while the workers read
            advance(len(chunk.results))


def _ingest(policy: ContentPolicy, early: Early | None, files: Files) -> Chunk:
    """Imports `ingest` in the worker, and calls it.

    Polars starts threads when it is imported, so that must wait until the workers are forked.
    """
    from replay.store.ingest import ingest

    return ingest(policy, files, early)


def _began(path: str) -> str:
    """When a file's session began, as far as its path tells, and else its name.

    A subagent's file goes by its parent's folder, and a recording by the time in its name.
    """
    if stamped := _STAMP.search(path):
        return stamped[0]
    name = os.path.basename(path)
    if recorded := _RECORDED.match(name):
        return time.strftime("%Y-%m-%dT%H-%M-%S", time.gmtime(int(recorded[1])))
    return name


def _chunks(files: Files, most: int) -> Iterator[Files]:
    """Splits the files, oldest first, into chunks of up to about `most` bytes.

    So a part holds sessions of the same days, and most families whole.
    """
    weights = {
        file: FILE_OVERHEAD + size_of(file[1]) * (8 if file[0].endswith((".gz", ".zip")) else 1)
        for file in sorted(files, key=lambda file: (_began(file[0]), file))
    }
    chunk, size, left = [], 0, sum(weights.values())
    for file, weight in weights.items():
        chunk.append(file)
        size, left = size + weight, left - weight
        # They shrink towards the end, so that no worker is left with a large one.
        if size >= min(most, max(most // 3, left // 3)):
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def replace_readings(
    catalog: Catalog, parts: Parts, results: list[FileResult], read: list[Part]
) -> None:
    """Stores the new parts, and drops all that was read from the same files before.

    This is for a store that covers only what is in its files now.
    """
    catalog.drop_copies_from(result.path for result in results)
    for part in read:
        parts.add(part, catalog)


def add_readings(catalog: Catalog, parts: Parts, read: list[Part]) -> None:
    """Stores the new parts, and keeps the events of earlier readings that they lack.

    This is for the usual store, which loses nothing.
    """
    from replay.store.remains import remains

    latest = [copy for part in read for copy in part.copies]
    subjects, ids = {copy.subject for copy in latest}, {copy.id for copy in latest}
    for name, copies in catalog.copies_from(copy.path for copy in latest).items():
        earlier = [copy for copy in copies if copy.subject in subjects and copy.id not in ids]
        catalog.drop_copies(earlier)
        earlier = [copy for copy in earlier if copy.form != "bundle"]
        if earlier and (lost := remains(Part(parts.read(name), earlier), read)):
            parts.add(lost, catalog)
    for part in read:
        parts.add(part, catalog)
