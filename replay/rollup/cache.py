"""Keeps the facts in SQLite, so that a repeat report loads neither Polars nor Parquet."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

from replay import __version__
from replay.job import Job
from replay.rollup.fields import DIMENSIONS, MEASURES

_COLUMNS = (*DIMENSIONS, *MEASURES)
_TABLES = f"""
    PRAGMA journal_mode = WAL;
    CREATE TABLE IF NOT EXISTS families (id INTEGER PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS facts ({", ".join(_COLUMNS)});
    CREATE INDEX IF NOT EXISTS facts_by_quarter ON facts (quarter);
"""


@contextmanager
def cached_facts(job: Job, by_tool: bool = False) -> Iterator[sqlite3.Connection]:
    """A connection whose table `facts` covers just what the store holds."""
    # Another version may count by other rules.
    name = f"rollup-{__version__}{'-tools' if by_tool else ''}.sqlite"
    with closing(sqlite3.connect(job.store.folder / name, timeout=600)) as db:
        db.execute("PRAGMA synchronous = NORMAL")
        db.executescript(_TABLES)
        families = [family.id for family in job.store.families()]
        db.execute("BEGIN")
        if _known(db) != set(families):
            db.rollback()
            db.execute("BEGIN IMMEDIATE")
            _update(db, job, families, by_tool)
        yield db
        db.commit()


def _known(db: sqlite3.Connection) -> set[int]:
    return {family for (family,) in db.execute("SELECT id FROM families")}


def _update(db: sqlite3.Connection, job: Job, families: list[int], by_tool: bool) -> None:
    from replay.rollup.facts import facts

    known = _known(db)
    if outdated := known - set(families):
        db.executemany("DELETE FROM families WHERE id = ?", [[family] for family in outdated])
        db.execute("DELETE FROM facts WHERE family NOT IN families")
    new = [family for family in families if family not in known]
    for done, rows in job.over_spans(partial(facts, by_tool), new):
        db.executemany(f"INSERT INTO facts VALUES ({', '.join('?' * len(_COLUMNS))})", rows)
        db.executemany("INSERT INTO families VALUES (?)", [[family] for family in done])
