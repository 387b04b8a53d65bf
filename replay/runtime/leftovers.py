"""Scratch files, named by their process so that a later run can sweep up after a killed one."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_OURS = re.compile(r"\.replay-(\d+)-([0-9a-f]{4})[0-9a-f]{12}\.tmp")
#: As earlier versions named them.
_UNSIGNED = re.compile(r"\.[0-9a-f]{16}\.tmp|export-\w{8}")
#: In a scratch folder, it names a folder of the user's that may have a draft too.
OUTPUT_NOTE = "output-folder"


def scratch_name() -> str:
    return f".replay-{os.getpid()}-{_host()}{os.urandom(6).hex()}.tmp"


def _host() -> str:
    """A short hash of this machine's name, for scratch files' names.

    A process id says nothing of a draft that another machine is writing to a share.
    """
    import platform

    return f"{zlib.crc32(platform.node().encode()) >> 16:04x}"


@contextmanager
def scratch_folder(inside: Path) -> Iterator[Path]:
    (folder := inside / scratch_name()).mkdir(mode=0o700)
    try:
        yield folder
    finally:
        remove(folder)


def sweep_home(home: Path) -> None:
    stores = home / "store"
    for folder in (home, home / "recordings", home / "ledgers", stores, *stores.glob("[!.]*")):
        sweep(folder, is_ours=True)


def sweep(folder: Path, is_ours: bool = False) -> None:
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for name in names:
        ours = _OURS.fullmatch(name)
        if ours and (is_ours or ours[2] == _host()) and not is_running(int(ours[1])):
            with suppress(OSError):
                sweep(Path(os.fsdecode((folder / name / OUTPUT_NOTE).read_bytes())))
            remove(folder / name)
        elif is_ours and _UNSIGNED.fullmatch(name):
            remove(folder / name)


def remove(path: Path) -> None:
    """Deletes a file or a folder, and tolerates another run deleting it at the same time."""
    import shutil

    with suppress(FileNotFoundError, PermissionError):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def is_running(pid: int) -> bool:
    import psutil

    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
