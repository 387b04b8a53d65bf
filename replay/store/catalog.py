"""The store's index. It holds nothing that the sources and parts could not give again."""

import os
import zlib
from pathlib import Path

from replay.errors import ReplayError
from replay.runtime import disk
from replay.store.records import FORMAT, Copy, Part

COPY_COLUMNS = ", ".join(Copy._fields)
_TABLES = f"""
    PRAGMA journal_mode = WAL;
    CREATE TABLE IF NOT EXISTS files (
        path TEXT PRIMARY KEY, stamp TEXT, form TEXT, gate TEXT, torn TEXT
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS parts (name TEXT PRIMARY KEY, stamp TEXT, rows INTEGER);
    CREATE TABLE IF NOT EXISTS copies (family INTEGER, part TEXT, {COPY_COLUMNS}, UNIQUE (id));
    CREATE INDEX IF NOT EXISTS copies_by_path ON copies (path);
    CREATE INDEX IF NOT EXISTS copies_by_family ON copies (family, first, last, rows, trace_id);
    CREATE TABLE IF NOT EXISTS state (linked INTEGER);
"""


class DamagedPart(Exception):
    pass


class Catalog:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.db = disk.database(folder / "catalog.sqlite", 60)
        if self.version > FORMAT:
            raise ReplayError(f"{folder} was written by a newer replay. Upgrade this one")

    @property
    def version(self) -> int:
        """0 until `create` has finished."""
        return int(self.db.execute("PRAGMA user_version").fetchone()[0])

    def create(self, adopt: bool) -> None:
        """Make the tables, and perhaps take in the parts that an earlier catalog left."""
        self.db.executescript(_TABLES)
        with self.db:
            self.db.executescript("DELETE FROM state; INSERT INTO state VALUES (TRUE)")
            for file in sorted(
                self.folder.glob("*.parquet") if adopt else [], key=os.path.getmtime
            ):
                from replay.store.parts import copies_in

                try:
                    self._register(file, copies_in(self.read_part(file.name)))
                except DamagedPart:
                    self.db.execute("REPLACE INTO parts VALUES (?, '', 0)", [file.name])
            self.db.execute(f"PRAGMA user_version = {FORMAT}")

    def add_part(self, part: Part) -> None:
        """A part's name ends in its checksum."""
        file = self.folder / f"{os.urandom(6).hex()}-{zlib.crc32(part.data):08x}.parquet"
        disk.write(file, part.data)
        self._register(file, part.copies)

    def read_part(self, name: str) -> bytes:
        try:
            data = (self.folder / name).read_bytes()
        except FileNotFoundError:
            raise DamagedPart(name) from None
        if not name.endswith(f"-{zlib.crc32(data):08x}.parquet"):
            raise DamagedPart(name)
        return data

    def stamp_of(self, part: str) -> str | None:
        try:
            status = os.stat(os.path.join(self.folder, part))
        except FileNotFoundError:
            return None
        return f"{status.st_size}:{status.st_mtime_ns}"

    def copies(self, where: str, *values: object) -> list[Copy]:
        rows = self.db.execute(f"SELECT {COPY_COLUMNS} FROM copies WHERE {where}", values)
        return [Copy(*row) for row in rows]

    def _register(self, file: Path, copies: list[Copy]) -> None:
        rows = sum(copy.rows for copy in copies)
        self.db.execute(
            "REPLACE INTO parts VALUES (?, ?, ?)", [file.name, self.stamp_of(file.name), rows]
        )
        self.db.executemany(
            f"INSERT INTO copies (part, {COPY_COLUMNS}) VALUES (?{', ?' * len(Copy._fields)})"
            " ON CONFLICT DO UPDATE SET part = excluded.part",
            [(file.name, *copy) for copy in copies],
        )
        self.mark_changed()

    def mark_changed(self) -> None:
        self.db.execute("UPDATE state SET linked = FALSE")
