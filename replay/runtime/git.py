"""What a git checkout's own files say. No git is started: it may be missing, and runs hooks."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MAX_CONFIG_BYTES = 1 << 20
_ORIGIN = re.compile(
    r'^[ \t]*\[(?i:remote)[ \t]+"origin"\](?:[^\n]*\n(?![ \t]*\[))*?'
    r'[ \t]*(?i:url)[ \t]*=[ \t]*"?([^\s"]+)',
    re.MULTILINE,
)


def pointer(file: Path, label: str = "") -> str | None:
    """The path that a one-line file of git's holds, as a worktree's `.git` does."""
    with suppress(OSError):
        if file.is_file():
            target = os.fsdecode(file.read_bytes()[:4096]).removeprefix(label).strip()
            return os.path.normpath(file.parent / target)
    return None


def common_folder(checkout: Path) -> Path | None:
    """The `.git` folder that a checkout shares with its worktrees. None if it is no checkout."""
    own = Path(pointer(checkout / ".git", "gitdir:") or checkout / ".git")
    common = Path(pointer(own / "commondir") or own)
    if not os.path.exists(own) and own.parent.name == "worktrees":  # pruned, but not deleted
        common = own.parent.parent
    return common if os.path.isfile(common / "config") or os.path.isfile(common / "HEAD") else None


def worktrees(common: Path) -> Iterator[str]:
    """Yields the path of each linked worktree. Git lists even a deleted one, until it is pruned."""
    for note in common.glob("worktrees/*/gitdir"):
        if found := pointer(note):
            yield os.path.dirname(found)


def origin(common: Path) -> str | None:
    """The URL of the remote `origin`, which may hold credentials."""
    with suppress(OSError), open(common / "config", encoding="utf-8-sig", errors="replace") as file:
        if found := _ORIGIN.search(file.read(MAX_CONFIG_BYTES)):
            return found[1]
    return None
