"""The store's Parquet files. They never change, and each name ends in its file's checksum."""

import os
import re
import zlib
from pathlib import Path

from replay.runtime import disk
from replay.store.catalog import Catalog
from replay.store.records import Part

_NAME = re.compile(r"[0-9a-f]{12}-[0-9a-f]{8}\.parquet")


class DamagedPart(Exception):
    pass


class Parts:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def unknown_to(self, catalog: Catalog) -> list[str]:
        """The part files that the catalog does not list.

        A killed run leaves them, as does a run that came after this catalog was backed up.
        """
        there = set(filter(_NAME.fullmatch, os.listdir(self.folder)))
        return sorted(there - catalog.known_parts())

    def changed_since(self, catalog: Catalog) -> list[str]:
        stamps = catalog.part_stamps().items()
        return [name for name, was in stamps if was is None or self.stamp_of(name) != was]

    def stamp_of(self, name: str) -> str | None:
        try:
            status = os.stat(os.path.join(self.folder, name))
        except FileNotFoundError:
            return None
        return f"{status.st_size}:{status.st_mtime_ns}"

    def add(self, part: Part, catalog: Catalog) -> None:
        name = f"{os.urandom(6).hex()}-{zlib.crc32(part.data):08x}.parquet"
        disk.write(self.folder / name, part.data)
        catalog.add_part(name, self.stamp_of(name), part.copies)

    def read(self, name: str) -> bytes:
        try:
            data = (self.folder / name).read_bytes()
        except FileNotFoundError:
            raise DamagedPart(name) from None
        if not name.endswith(f"-{zlib.crc32(data):08x}.parquet"):
            raise DamagedPart(name)
        return data
