"""The store's index, and all its SQL. It holds nothing that sources and parts cannot give again."""

import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from replay.errors import ReplayError
from replay.model.versions import EVENT_RULES, SPAN_RULES
from replay.runtime import disk
from replay.sources.discovery import JOURNAL_SUFFIX, Source, sealed_name
from replay.store.records import FORMAT, Copy, Family, FileResult

WAIT_SECONDS = 60
_COPY = ", ".join(Copy._fields)
#: The step from each format to the next. A new catalog takes them all.
_MIGRATIONS = (
    """
    CREATE TABLE IF NOT EXISTS files (
        path TEXT PRIMARY KEY, stamp TEXT, form TEXT, gate TEXT, torn TEXT
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS parts (name TEXT PRIMARY KEY, stamp TEXT, rows INTEGER);
    CREATE TABLE IF NOT EXISTS copies (
        family INTEGER, part TEXT, id, path, form, has_content, trace_id, ties, cwd, first, last,
        rows, calls, UNIQUE (id)
    );
    CREATE INDEX IF NOT EXISTS copies_by_path ON copies (path);
    CREATE INDEX IF NOT EXISTS copies_by_family ON copies (family, first, last, rows, trace_id);
    """,
    """
    ALTER TABLE files ADD COLUMN rules DEFAULT 1;
    ALTER TABLE copies ADD COLUMN rules DEFAULT 1;
    ALTER TABLE copies ADD COLUMN sought DEFAULT x'';
    CREATE INDEX copies_by_cwd ON copies (cwd);
    DROP TABLE IF EXISTS state;
    CREATE TABLE state (linked_by INTEGER);  -- the SPAN_RULES of the families, while they hold
    INSERT INTO state VALUES (NULL);
    """,
    """
    ALTER TABLE parts ADD COLUMN is_soiled DEFAULT 1;  -- it may have content that is out of use
    ALTER TABLE state ADD COLUMN forgotten;  -- the signature of the sessions that it is rid of
    UPDATE state SET linked_by = NULL;
    """,
)
_AMONG = "IN (SELECT value FROM json_each(?))"


class KnownFile(NamedTuple):
    #: None if it is to be read again: it had a problem, or other rules read it.
    stamp: str | None
    form: str | None
    gate: str | None


class Member(NamedTuple):
    family: int
    copy: int
    part: str
    form: str
    has_content: bool
    rows: int
    rules: int
    trace_id: str


class Kin(NamedTuple):
    copy: int
    family: int | None
    ties: str
    calls: bytes
    sought: bytes


class PartUse(NamedTuple):
    name: str
    of_bundle: bool
    live_rows: int
    rows: int


class Catalog:
    """The SQLite index of a store's files, parts and copies.

    Changes belong in a `transaction`, under the store's write lock.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, log = folder, folder / "catalog.sqlite-wal"
        #: SQLite applies a killed run's log to whatever catalog it finds, even a restored one.
        self.may_be_mixed = False
        with suppress(FileNotFoundError):
            self.may_be_mixed = log.stat().st_size > 0
        self._db = disk.database(folder / "catalog.sqlite", WAIT_SECONDS)

    def close(self) -> None:
        self._db.close()

    def transaction(self) -> AbstractContextManager[object]:
        return self._db

    def take_snapshot(self) -> None:
        self._db.execute("BEGIN")
        self._all("SELECT 1 FROM sqlite_master LIMIT 1")

    def drop_snapshot(self) -> None:
        self._db.rollback()

    def no_one_reads_an_older_state(self) -> bool:
        """Whether no other run still holds an older snapshot of the catalog.

        A checkpoint stops short of the log's end while any run holds an older snapshot.
        """
        [(busy, logged, written)] = self._all("PRAGMA wal_checkpoint")
        return bool(not busy and logged == written)

    def empty_log(self) -> bool:
        """Truncates the write-ahead log, and returns False if another run's reading prevents that.

        A kill then leaves no log behind.
        """
        self._all("PRAGMA busy_timeout = 0")
        [(busy, _, _)] = self._all("PRAGMA wal_checkpoint(TRUNCATE)")
        self._all(f"PRAGMA busy_timeout = {WAIT_SECONDS * 1000}")
        return not busy

    def is_sound(self) -> bool:
        return self._all("PRAGMA integrity_check(1)") == [("ok",)]

    @property
    def format(self) -> int:
        """The catalog's format version, or 0 if it has no tables yet."""
        [(found,)] = self._all("PRAGMA user_version")
        if found > FORMAT:
            raise ReplayError(f"{self._folder} was written by a newer replay. Upgrade this one")
        return int(found)

    def migrate(self) -> None:
        if steps := "".join(_MIGRATIONS[self.format :]):
            self._all("PRAGMA journal_mode = WAL")
            self._db.executescript(f"BEGIN; {steps} PRAGMA user_version = {FORMAT}; COMMIT")

    # Files

    def files(self) -> dict[str, KnownFile]:
        rows = self._all(
            "SELECT path, IIF(rules = ?, stamp, NULL), form, gate FROM files", EVENT_RULES
        )
        return {row[0]: KnownFile(*row[1:]) for row in rows}

    def note_files(self, results: Iterable[FileResult]) -> None:
        """Records what came of reading each file.

        A file with a problem gets no stamp, so that each run tries it, and names it, again.
        """
        rows = (
            (path, None if problem else stamp, form, gate, json.dumps(torn) if torn else None)
            for path, stamp, form, gate, torn, problem in results
        )
        self._db.executemany(f"REPLACE INTO files VALUES (?, ?, ?, ?, ?, {EVENT_RULES})", rows)

    def drop_files(self, paths: Iterable[str]) -> None:
        if self._db.execute(f"DELETE FROM files WHERE path {_AMONG}", [_listed(paths)]).rowcount:
            self._unlink_families()  # which stands for upkeep that is still to do

    def torn_lines(self) -> dict[str, list[int]]:
        rows = self._all("SELECT path, torn FROM files WHERE torn NOT NULL")
        return {path: json.loads(lines) for path, lines in rows}

    def count_skipped_files(self) -> int:
        return int(
            self._all("SELECT COUNT(*) FROM files WHERE stamp NOT NULL AND form IS NULL")[0][0]
        )

    # Parts

    def part_stamps(self) -> dict[str, str | None]:
        """The stamp of each part in use. Retired parts keep a row until their files are deleted."""
        return dict(self._all("SELECT name, stamp FROM parts WHERE rows NOT NULL"))

    def known_parts(self) -> set[str]:
        return {name for (name,) in self._all("SELECT name FROM parts")}

    def add_part(self, name: str, stamp: str | None, copies: list[Copy]) -> None:
        rows = sum(copy.rows for copy in copies)
        self._all("REPLACE INTO parts VALUES (?, ?, ?, 0)", name, stamp, rows)
        self._soil(f"id {_AMONG}", _listed(copy.id for copy in copies))
        self._db.executemany(
            f"INSERT INTO copies (part, {_COPY}) VALUES (?{', ?' * len(Copy._fields)})"
            " ON CONFLICT DO UPDATE SET part = excluded.part",
            [(name, *copy) for copy in copies],
        )
        self._unlink_families()

    def restamp_part(self, name: str, stamp: str | None) -> None:
        """Sets a part's stamp. With None, the part is checked before it is used again."""
        self._all("UPDATE parts SET stamp = ? WHERE name = ?", stamp, name)

    def soiled_parts(self) -> list[str]:
        select = "SELECT name FROM parts WHERE is_soiled AND name IN (SELECT part FROM copies)"
        return [name for (name,) in self._all(select)]

    def mark_clean(self, name: str) -> None:
        self._all("UPDATE parts SET is_soiled = 0 WHERE name = ?", name)

    def parts_in_use(self) -> list[str]:
        return [name for (name,) in self._all("SELECT DISTINCT part FROM copies")]

    def has_retired_parts(self) -> bool:
        return bool(self._all("SELECT 1 FROM parts WHERE rows IS NULL LIMIT 1"))

    def retire_unused_parts(self) -> list[str]:
        self._all("UPDATE parts SET rows = NULL WHERE name NOT IN (SELECT part FROM copies)")
        return [name for (name,) in self._all("SELECT name FROM parts WHERE rows IS NULL")]

    def drop_parts(self, names: Iterable[str]) -> None:
        self._all(f"DELETE FROM parts WHERE name {_AMONG}", _listed(names))

    def part_uses(self) -> list[PartUse]:
        """Each part's live and total rows, the part with the oldest sessions first."""
        rows = self._all(
            "SELECT part, form = 'bundle', SUM(copies.rows), parts.rows"
            " FROM copies JOIN parts ON name = part GROUP BY part ORDER BY MIN(first)"
        )
        return list(map(PartUse._make, rows))

    # Copies

    def has_copies(self) -> bool:
        return bool(self._all("SELECT 1 FROM copies LIMIT 1"))

    def copies_in(self, part: str) -> list[Copy]:
        return list(map(Copy._make, self._all(f"SELECT {_COPY} FROM copies WHERE part = ?", part)))

    def copies_from(self, paths: Iterable[str]) -> dict[str, list[Copy]]:
        """The copies read from these paths, by the part that holds them.

        A recording's copies include those of its journal.
        """
        found, wanted = defaultdict(list), set(map(sealed_name, paths))
        journals = self._all(
            "SELECT DISTINCT path FROM copies WHERE path LIKE ?", f"%{JOURNAL_SUFFIX}"
        )
        wanted.update(path for (path,) in journals if sealed_name(path) in wanted)
        select = f"SELECT part, {_COPY} FROM copies WHERE path {_AMONG}"
        for part, *copy in self._all(select, _listed(wanted)):
            found[part].append(Copy._make(copy))
        return found

    def drop_copies(self, copies: Iterable[Copy]) -> None:
        self._drop(f"id {_AMONG}", _listed(copy.id for copy in copies))

    def drop_copies_from(self, paths: Iterable[str]) -> None:
        self._drop(f"path {_AMONG}", _listed(paths))

    def _soil(self, condition: str, value: str) -> None:
        holders = f"SELECT part FROM copies WHERE {condition} AND has_content"
        self._all(f"UPDATE parts SET is_soiled = 1 WHERE name IN ({holders})", value)

    def _drop(self, condition: str, value: str) -> None:
        self._soil(condition, value)
        if self._db.execute(f"DELETE FROM copies WHERE {condition}", [value]).rowcount > 0:
            self._unlink_families()

    def sources(self) -> list[Source]:
        rows = self._all(
            "SELECT path, IFNULL(stamp, '0'), copies.form, GROUP_CONCAT(DISTINCT trace_id)"
            " FROM copies JOIN files USING (path) WHERE copies.form != 'remains' GROUP BY path"
        )
        return [Source(path, stamp, form, traces.split(",")) for path, stamp, form, traces in rows]

    def has_bundles(self) -> bool:
        return bool(self._all("SELECT 1 FROM copies WHERE form = 'bundle' LIMIT 1"))

    def working_directories(self) -> list[str]:
        return [cwd for (cwd,) in self._all("SELECT DISTINCT cwd FROM copies WHERE cwd NOT NULL")]

    # Erasing

    def content_without_a_source(self) -> dict[int, str]:
        """Maps each copy that has content, but whose file is gone, to its part."""
        select = (
            "SELECT id, part FROM copies WHERE has_content AND path NOT IN (SELECT path FROM files)"
        )
        return dict(self._all(select))

    def sessions_with_content(self) -> set[str]:
        return {row[0] for row in self._all("SELECT trace_id FROM copies WHERE has_content")}

    def parts_with_content(self) -> list[str]:
        return [row[0] for row in self._all("SELECT DISTINCT part FROM copies WHERE has_content")]

    def awaiting_content(self, forms: Iterable[str], gate: str) -> list[int]:
        """The families with a file of these forms that has not been read through this gate."""
        waiting = f"SELECT path FROM files WHERE form {_AMONG} AND gate IS NOT ?"
        select = f"SELECT DISTINCT family FROM copies WHERE path IN ({waiting})"
        return [family for (family,) in self._all(select, _listed(forms), gate)]

    def traces_of(self, families: list[int]) -> set[str]:
        select = f"SELECT trace_id FROM copies WHERE family {_AMONG}"
        return {trace for (trace,) in self._all(select, _listed(families))}

    def drop_gates(self, paths: Iterable[str]) -> None:
        self._all(f"UPDATE files SET gate = NULL WHERE path {_AMONG}", _listed(paths))

    def drop_files_without_copies(self) -> None:
        self._all(
            "DELETE FROM files WHERE form <> 'forgotten' AND path NOT IN (SELECT path FROM copies)"
        )

    @property
    def forgotten(self) -> str | None:
        return self._all("SELECT forgotten FROM state")[0][0] or None

    def note_forgotten(self, signature: str | None) -> None:
        self._all("UPDATE state SET forgotten = ?", signature)

    def vacuum(self) -> None:
        """Rewrites the database, so that no free page keeps deleted data."""
        self._all("VACUUM")

    # Families

    @property
    def is_linked(self) -> bool:
        return bool(self._all("SELECT linked_by IS ? FROM state", SPAN_RULES)[0][0])

    def _unlink_families(self) -> None:
        self._all("UPDATE state SET linked_by = NULL")

    def kin(self) -> list[Kin]:
        rows = self._all("SELECT id, family, ties, calls, sought FROM copies ORDER BY id")
        return list(map(Kin._make, rows))

    def link_families(self, moved: Iterable[tuple[int, int]]) -> None:
        """Saves the copies' new families, and marks the families as up to date.

        `moved` has the family and the id of each copy whose family has changed.
        """
        self._db.executemany("UPDATE copies SET family = ? WHERE id = ?", moved)
        self._all("UPDATE state SET linked_by = ?", SPAN_RULES)

    def families(self) -> list[Family]:
        """All families, oldest first."""
        rows = self._all(
            "SELECT family, MIN(first), MAX(last), MIN(trace_id) FROM copies"
            " GROUP BY family ORDER BY 2, 4"
        )
        return list(map(Family._make, rows))

    def members(self, families: list[int]) -> list[Member]:
        columns = "family, id, part, form, has_content, rows, rules, trace_id"
        rows = self._all(f"SELECT {columns} FROM copies WHERE family {_AMONG}", _listed(families))
        return list(map(Member._make, rows))

    def _all(self, sql: str, *values: object) -> list[Any]:
        return self._db.execute(sql, values).fetchall()


def _listed(values: Iterable[object]) -> str:
    return json.dumps(list(values))
