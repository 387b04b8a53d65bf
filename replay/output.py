"""Files that the user names with `-o`."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from replay.errors import UsageError
from replay.runtime import disk, leftovers
from replay.sources.discovery import SESSION_HEADER, is_url


def check_output(target: str) -> None:
    """A slip of the hand must not cost a session file."""
    if is_url(target):
        return
    if os.path.isdir(target) or not os.path.isdir(os.path.dirname(target) or "."):
        raise UsageError(f"cannot write {target}: name a file in a folder that exists")
    if os.path.isfile(target):
        with open(target, "rb") as file:
            head = file.read(4096)
        if SESSION_HEADER.search(head) or target.endswith(".jsonl.gz"):
            raise UsageError(f"{target} is an agent's session file, and is never written to")


def open_output(path: Path) -> AbstractContextManager[BinaryIO]:
    """A device or a pipe must be written to, not replaced."""
    leftovers.sweep(path.resolve().parent)
    special = path.exists() and not path.is_file()
    return path.open("wb") if special else disk.replacing(path.resolve())
