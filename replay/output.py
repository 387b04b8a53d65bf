"""Files that the user names with `-o`."""

import hashlib
import os
import re
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import BinaryIO

from replay.errors import UsageError
from replay.runtime import disk, leftovers
from replay.sources.discovery import JOURNAL_SUFFIX, SESSION_HEADER, is_url, without_credentials


def check_output(target: str) -> None:
    """Raises `UsageError` for a target that is not a file in an existing folder, or is a session.

    A slip of the hand must not cost a session file or a recording. A URL is only checked for
    credentials.
    """
    if is_url(target):
        without_credentials(target)
        return
    if os.path.isdir(target) or not os.path.isdir(os.path.dirname(target) or "."):
        raise UsageError(f"cannot write {target}: name a file in a folder that exists")
    if os.path.isfile(target):
        with open(target, "rb") as file:
            head = file.read(4096)
            if target.endswith(JOURNAL_SUFFIX) or (head.startswith(b"PAR1") and _is_sealed(file)):
                raise UsageError(f"{target} is a recording, which cannot be made again")
        if SESSION_HEADER.search(head) or target.endswith(".jsonl.gz"):
            raise UsageError(f"{target} is an agent's session file, and is never written to")


def _is_sealed(parquet: BinaryIO) -> bool:
    import pyarrow.parquet as pq

    from replay.formats.recording import FORMAT_KEY

    with suppress(ValueError, OSError):
        return FORMAT_KEY in (pq.read_schema(parquet).metadata or {})
    return False


def publish(draft: Path, target: str, stem: str, ending: str) -> str:
    """Copies a finished file of a scratch folder, whole or not at all, and returns where to.

    In a folder it is named by `stem` and its checksum, so that it never takes another's place.
    """
    import shutil

    def own_name() -> str:
        with draft.open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()[:8]
        return f"{re.sub(r'[^A-Za-z0-9@.-]+', '_', stem).lstrip('.')[-100:]}-{checksum}{ending}"

    if is_url(target):
        from replay.runtime import remote

        remote.put(
            draft, url := remote.below(target, own_name()) if remote.is_folder(target) else target
        )
        return url
    is_folder = os.path.isdir(target)
    path = Path(target, own_name()) if is_folder else Path(target)
    (draft.parent / leftovers.OUTPUT_NOTE).write_bytes(bytes(path.resolve().parent))
    with draft.open("rb") as source, open_output(path) as file:
        shutil.copyfileobj(source, file)
    if is_folder and (writers := os.stat(target).st_mode & 0o022):
        with suppress(PermissionError, AttributeError):  # a share, or Windows, has its own rules
            path.chmod(0o600 | writers << 1)  # a folder that others write to is a team's
            shutil.chown(path, group=os.stat(target).st_gid)
    return str(path)


def open_output(path: Path) -> AbstractContextManager[BinaryIO]:
    """Opens `path` to be replaced atomically or, for a device or a pipe, written to directly."""
    leftovers.sweep(path.resolve().parent)
    special = path.exists() and not path.is_file()
    return path.open("wb") if special else disk.replacing(path.resolve())
