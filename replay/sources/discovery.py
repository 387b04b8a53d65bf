"""Lists the files that may hold sessions, each with a stamp that changes when the file does."""

import json
import os
import re
import zlib
from typing import NamedTuple

from replay.agents.folders import Places
from replay.errors import UsageError, cause

JOURNAL_SUFFIX = ".journal"
#: An export job leaves it in its folder, to tell that from the empty place where it was mounted.
MARKER = ".replay-bundles"
SESSION_HEADER = re.compile(rb'"type"\s*:\s*"session"')
_CWD = re.compile(rb'"cwd"\s*:\s*("(?:[^"\\]|\\.)*")')
_OURS = (".jsonl", ".jsonl.gz", ".parquet", JOURNAL_SUFFIX)
_BYPRODUCTS = (".tmp", ".lock", ".bak", ".md", ".log", ".gitkeep", ".DS_Store", MARKER)


def is_url(path: str) -> bool:
    return "://" in path


def sealed_name(path: str) -> str:
    """The path that a journal has once it is sealed. Any other path is returned as it is."""
    stem = path.removesuffix(JOURNAL_SUFFIX)
    return path if stem == path else f"{stem}.parquet"


def size_of(stamp: str) -> int:
    return int(stamp.partition(":")[0])


def modified_at(stamp: str) -> int:
    """A stamp's modification time in epoch milliseconds, or 0 where a remote store gives none."""
    nanoseconds = stamp.split(":")[1]
    return int(nanoseconds) // 10**6 if nanoseconds.isdecimal() else 0


def storable(path: str) -> str:
    """The path, with any bytes that are not UTF-8 escaped.

    A file's name need not be UTF-8, but SQLite and Parquet text must.
    """
    return path if path.isascii() else path.encode(errors="backslashreplace").decode()


def without_credentials(url: str) -> str:
    scheme, _, rest = url.partition("://")
    if re.match(r"[^/]*:[^?]*@", rest):
        raise UsageError(f"a {scheme}:// URL must not hold credentials. Set them as variables")
    return url


def resolved(path: str) -> str:
    """A PATH that the user gave, checked and made absolute."""
    if is_url(path):
        return without_credentials(path)
    if not os.path.exists(path):
        raise UsageError(f"{path}: no such file or folder")
    if not (os.path.isfile(path) or os.path.isdir(path)):
        raise UsageError(f"{path}: not a file or folder. Save a pipe's data to a file first")
    return os.path.abspath(path)


class Source(NamedTuple):
    """A file that has been read."""

    path: str
    stamp: str
    #: `session`, `recording` or `bundle`.
    form: str
    #: The sessions that it holds.
    traces: list[str]


class Listing:
    """The candidate files in some places, with their stamps, and any problems in listing them.

    With `any_name`, every file is a candidate: bundles and copies are named as people like.
    """

    def __init__(self, places: Places, *, any_name: bool, skip: str) -> None:
        self.stamps: dict[str, str] = {}
        self.problems: list[str] = []
        self._any_name = any_name
        self._visited = {os.path.realpath(skip)}
        for root in places.roots:
            if is_url(root):
                from replay.runtime import remote

                for url, stamp in remote.walk(root):
                    if url == root or self._wanted(url.rpartition("/")[2]):
                        self.stamps[url] = stamp
            elif os.path.isdir(root):
                self._walk(root)
            elif os.path.isfile(root):
                self._add(root)
        for folder in places.flat:
            for child in self._children(folder):
                if child.name.endswith((".jsonl", ".jsonl.gz")) and _was_made_here(child.path):
                    self._add_with_subagents(child.path)
        for path in places.noted:
            self._add_with_subagents(path)

    def _add_with_subagents(self, path: str) -> None:
        if os.path.isfile(path):
            self._add(path)
        if os.path.isdir(beside := path.removesuffix(".gz").removesuffix(".jsonl")):
            self._walk(beside)

    def _wanted(self, name: str) -> bool:
        if name.startswith("._"):  # macOS puts one beside each file that it copies
            return False
        return name.endswith(_OURS) or (self._any_name and not name.endswith(_BYPRODUCTS))

    def _add(self, path: str) -> None:
        try:
            status = os.stat(path)
        except FileNotFoundError:  # such as a journal, sealed just now
            return
        self.stamps[path] = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"

    def _walk(self, root: str) -> None:
        folders = [root]
        while folders:
            folder = folders.pop()
            if (real := os.path.realpath(folder)) in self._visited:
                continue
            self._visited.add(real)
            for child in self._children(folder):
                try:
                    if child.is_dir():
                        folders.append(child.path)
                    elif self._wanted(child.name) and child.is_file():
                        self._add(child.path)
                    elif child.name.endswith(_OURS) and child.is_symlink():
                        self.problems.append(f"{child.path}: a link to nothing")
                except OSError as error:
                    self.problems.append(f"{child.path}: {cause(error)}")

    def _children(self, folder: str) -> list[os.DirEntry[str]]:
        try:
            return list(os.scandir(folder))
        except OSError as error:
            self.problems.append(f"{folder}: {cause(error)}")
            return []


def _was_made_here(path: str) -> bool:
    """Whether a session file's working directory exists on this machine.

    A cloned project may bring other people's sessions, made in folders that are not here.
    """
    import gzip

    try:
        with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
            cwd = _CWD.search(file.read(4096))
        return cwd is not None and os.path.isdir(json.loads(cwd[1]))
    except (OSError, EOFError, ValueError, zlib.error):
        return True  # so that the reader names it
