"""The stores of one `REPLAY_HOME`: the usual one, and a disposable one for each set of PATHs."""

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path

from replay.errors import ReplayError, cause
from replay.runtime import disk, leftovers
from replay.sources.discovery import is_url

USUAL = "usual"
KEPT_PATH_STORES = 8
#: A store past those is kept this long after its last use, since another run may be using it.
GRACE_SECONDS = 86_400
MAX_IDLE_SECONDS = 7 * 86_400
_PATHS = "paths.json"


def folder_for(home: Path, paths: list[str]) -> Path:
    """The store's folder for these PATHs, or the usual one for none, created if need be.

    It also removes the stores of PATHs that are gone or long unused.
    """
    digest = hashlib.sha256(repr(paths).encode()).hexdigest()[:16]
    folder = home / "store" / (f"paths-{digest}" if paths else USUAL)
    try:
        os.utime(disk.private_folder(folder))
        if paths and not (folder / _PATHS).exists():
            disk.write(folder / _PATHS, json.dumps(paths).encode())
    except OSError as error:
        raise ReplayError(f"REPLAY_HOME cannot be used: {error.filename}: {cause(error)}") from None
    with suppress(FileNotFoundError):  # another run is at it too
        _drop_stale(home)
    return folder


def path_stores(home: Path) -> list[Path]:
    return sorted((home / "store").glob("paths-*"))


def all_stores(home: Path) -> list[Path]:
    found = home / "store" / USUAL, *path_stores(home)
    return [folder for folder in found if folder.is_dir()]


def _drop_stale(home: Path) -> None:
    newest_first = sorted(path_stores(home), key=os.path.getmtime, reverse=True)
    for rank, folder in enumerate(newest_first):
        idle = time.time() - folder.stat().st_mtime
        longest = MAX_IDLE_SECONDS if rank < KEPT_PATH_STORES else GRACE_SECONDS
        if idle > longest or not _has_its_paths(folder):
            leftovers.remove(folder)


def _has_its_paths(folder: Path) -> bool:
    """Whether all the PATHs that a store was made for still exist.

    A store that does not list them is an earlier version's and gives False, unless it is just being
    made.
    """
    try:
        paths = json.loads((folder / _PATHS).read_bytes())
    except (FileNotFoundError, ValueError):
        return not (folder / "catalog.sqlite").exists()
    return all(is_url(path) or os.path.exists(path) for path in paths)
