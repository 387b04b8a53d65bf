"""Keeps the facts in SQLite, so that a repeat report loads neither Polars nor Parquet."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from replay.job import Job
from replay.model.versions import SPAN_RULES
from replay.rollup.fields import columns
from replay.runtime import disk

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
    file = job.store.folder / f"{_NAME}{'-details' * in_detail}.sqlite"
    if not file.exists():
        for outdated in file.parent.glob("rollup-*"):
            if not outdated.name.startswith((f"{_NAME}.", f"{_NAME}-")):
                outdated.unlink(missing_ok=True)
    with closing(_opened(file, in_detail)) as db:
        families = [family.id for family in job.store.families()]
        db.execute("BEGIN")
        if _known(db) != set(families):
            db.rollback()
            db.execute("BEGIN IMMEDIATE")
            _update(db, job, families, in_detail)
        yield db
        db.commit()


def _opened(file: Path, in_detail: bool) -> sqlite3.Connection:
    try:
        db = disk.database(file, WAIT_SECONDS)
        db.executescript(_TABLES.format(columns=", ".join(columns(in_detail))))
    except sqlite3.DatabaseError as error:
        if not disk.is_corruption(error):
            raise
        for damaged in file.parent.glob(f"{file.name}*"):
            damaged.unlink()
        return _opened(file, in_detail)
    return db


def _known(db: sqlite3.Connection) -> set[int]:
    return {family for (family,) in db.execute("SELECT id FROM families")}


def _update(db: sqlite3.Connection, job: Job, families: list[int], in_detail: bool) -> None:
    from replay.rollup.facts import facts

    known = _known(db)
    if outdated := known - set(families):
        db.executemany("DELETE FROM families WHERE id = ?", [[family] for family in outdated])
        db.execute("DELETE FROM facts WHERE family NOT IN families")
    marks = ", ".join("?" * len(columns(in_detail)))
    new = [family for family in families if family not in known]
    for done, rows in job.over_spans(partial(facts, in_detail), new, with_ids=False):
        db.executemany(f"INSERT INTO facts VALUES ({marks})", rows)
        db.executemany("INSERT INTO families VALUES (?)", [[family] for family in done])
