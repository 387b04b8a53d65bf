"""Keeps the facts in SQLite, so that a repeat report loads neither Polars nor Parquet."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from replay.job import HeadStart, Job
from replay.model.versions import SPAN_RULES
from replay.rollup.fields import columns
from replay.runtime import disk

if TYPE_CHECKING:
    import polars as pl

Rows = list[tuple[Any, ...]]
#: For another report that is filling the cache.
WAIT_SECONDS = 600
_NAME = f"rollup-rules-{SPAN_RULES}"
_TABLES = """
    PRAGMA journal_mode = WAL;
    CREATE TABLE IF NOT EXISTS families (id INTEGER PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS facts ({columns});
    CREATE INDEX IF NOT EXISTS facts_by_quarter ON facts (quarter);
"""


@contextmanager
def cached_facts(job: Job, in_detail: bool = False) -> Iterator[sqlite3.Connection]:
    """A connection whose table `facts` covers just what the store holds."""
    with closing(_opened(job.store.folder, in_detail)) as db:
        families = [family.id for family in job.store.families()]
        db.execute("BEGIN")
        if _known(db) != set(families):
            db.rollback()
            db.execute("BEGIN IMMEDIATE")
            _update(db, job, families, in_detail)
        yield db
        db.commit()


def _opened(store: Path, in_detail: bool, wait_seconds: float = WAIT_SECONDS) -> sqlite3.Connection:
    file = store / f"{_NAME}{'-details' * in_detail}.sqlite"
    if not file.exists():
        for outdated in store.glob("rollup-*"):
            if not outdated.name.startswith((f"{_NAME}.", f"{_NAME}-")):
                outdated.unlink(missing_ok=True)
    try:
        db = disk.database(file, wait_seconds)
        db.executescript(_TABLES.format(columns=", ".join(columns(in_detail))))
    except sqlite3.DatabaseError as error:
        if not disk.is_corruption(error):
            raise
        for damaged in store.glob(f"{file.name}*"):
            damaged.unlink()
        return _opened(store, in_detail, wait_seconds)
    return db


def _known(db: sqlite3.Connection) -> set[int]:
    return {family for (family,) in db.execute("SELECT id FROM families")}


def _update(db: sqlite3.Connection, job: Job, families: list[int], in_detail: bool) -> None:
    known = _known(db)
    if outdated := known - set(families):
        db.executemany("DELETE FROM families WHERE id = ?", [[family] for family in outdated])
        db.execute("DELETE FROM facts WHERE family NOT IN families")
    if new := [family for family in families if family not in known]:
        for done, rows in job.over_spans(partial(_facts, in_detail), new, with_ids=False):
            _add(db, done, rows)


def _facts(in_detail: bool, spans: "pl.LazyFrame") -> Rows:
    from replay.rollup.facts import facts

    return facts(in_detail, spans)


def _add(db: sqlite3.Connection, families: list[int], rows: Rows) -> None:
    """Enters those of the families that are not there yet. A row begins with its family."""
    add = "INSERT OR IGNORE INTO families VALUES (?)"
    new = {family for family in families if db.execute(add, [family]).rowcount}
    if rows := [row for row in rows if row[0] in new]:
        db.executemany(f"INSERT INTO facts VALUES (?{', ?' * (len(rows[0]) - 1)})", rows)


def _keep_early(store: Path, families: list[int], rows: Rows) -> None:
    """Enters families ahead of time. `cached_facts` drops any that the store does not have.

    The store is locked meanwhile, so it does not wait for a report that is filling the cache.
    """
    with (
        suppress(sqlite3.OperationalError),
        closing(_opened(store, in_detail=False, wait_seconds=0)) as db,
        db,
    ):
        _add(db, families, rows)


HEAD_START = HeadStart(work=partial(_facts, False), keep=_keep_early)
