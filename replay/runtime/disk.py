"""Writes that are private to the user, and whole or not there at all."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from replay.errors import TryLater
from replay.runtime.leftovers import scratch_name


def private_folder(folder: Path) -> Path:
    """Creates a folder and its missing parents with mode 0700, and returns it.

    `mkdir(parents=True)` would give the mode only to the last.
    """
    if not folder.is_dir():
        private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is safely on disk."""
    draft = path.with_name(scratch_name())
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def write(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def sync_folder(folder: Path) -> None:
    """Make a rename durable before something that depends on it is deleted."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def locked(lock_file: Path, seconds: float, what: str) -> Iterator[None]:
    from filelock import FileLock, Timeout

    try:
        held = FileLock(lock_file, timeout=seconds, mode=0o600).acquire()
    except Timeout:
        raise TryLater(f"another run is using {what}") from None
    with held:
        yield


def database(file: Path, wait_seconds: float) -> sqlite3.Connection:
    """Opens a SQLite database that is private to the user.

    It is for data that can be made again, so a commit need not wait for the disk.
    """
    with suppress(FileExistsError):
        file.touch(0o600, exist_ok=False)
    db = sqlite3.connect(file, wait_seconds)
    db.execute("PRAGMA synchronous = NORMAL")
    return db


def is_corruption(error: BaseException) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
