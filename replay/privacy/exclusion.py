"""The folders whose sessions are never sent: those in `exclude`, and their git worktrees."""

import os
import re
from collections.abc import Container, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from replay.config import Config
from replay.runtime import git
from replay.runtime.saved import Saved

#: Begins a folder that is known only by the name of its sessions' folder, dashes for slashes.
DASHED = "?"
#: Stands for the folder of an ancestor that was excluded when it was forgotten.
ERASED = "!"
_WORKTREE = re.compile(r"(.+?)(?:[/\\]\.git)?[/\\]worktrees[/\\][^/\\]+")


def dashed_folders(session_file: str, is_here: bool = False) -> list[str]:
    """The working directories that the folder of a session's file may stand for.

    Pi writes `/a/b` as `--a-b--`. omp writes `~/a/b` as `-a-b`, and `/tmp/a` as `-tmp-a`. The home
    of a file that `is_here` is not taken from its path, which a copy would change.
    """
    parts = re.split(r"[/\\]", session_file)
    at = next((n for n in reversed(range(len(parts) - 1)) if parts[n].startswith("-")), None)
    if at is None:
        return []
    if absolute := re.fullmatch(r"--(.*)--", name := parts[at]):
        return [DASHED + absolute[1]]
    hidden = next((n for n, part in enumerate(parts[:at]) if part.startswith(".")), None)
    home = "~" if is_here or hidden is None else "-".join(parts[:hidden])
    return [DASHED + home + name, *([DASHED + name] if name.startswith("-tmp") else [])]


class Exclusion:
    """Decides whether a session's folders are excluded.

    It is truthy if any folder is, and can be sent to a worker.
    """

    def __init__(self, config: Config) -> None:
        # `shop/*` is meant to cover `shop` too.
        folders = [config.expanded(re.sub(r"(/\*+)+/?$", "/", f)) for f in config.exclude]
        folders += [os.path.realpath(folder) for folder in folders if os.path.isabs(folder)]
        self._home = str(config.user_home)
        self._folders = sorted(set(map(_plain, folders)))
        if folders:
            checkouts = Worktrees(config).checkouts
            checkouts |= {
                t: [folder] for folder in folders for t in git.worktrees(Path(folder, ".git"))
            }
            trees = [tree for tree, mains in checkouts.items() if any(map(self._covers, mains))]
            self._folders += sorted({re.sub(r"([*?[])", r"[\1]", _plain(t)) for t in trees})

    def __bool__(self) -> bool:
        return bool(self._folders)

    def __repr__(self) -> str:
        return repr(self._folders)

    def holds_back(self, joined: str | None) -> bool:
        """Whether any folder in a span's NUL-joined `folders` is excluded.

        An unknown folder counts as excluded, as it might be any.
        """
        folders = [] if joined is None else joined.split("\0")
        plain = [folder for folder in folders if not folder.startswith(DASHED)]
        dashed = (folder[1:] for folder in folders if folder.startswith(DASHED))
        unexplained = (name for name in dashed if not any(_may_be(name, cwd) for cwd in plain))
        return bool(self) and (
            any(cwd in ("", ERASED) or self._covers(cwd) for cwd in plain)
            or any(map(self._may_cover, unexplained))
        )

    def _covers(self, cwd: str) -> bool:
        return any(_is_within(_plain(cwd), folder) for folder in self._folders)

    def _may_cover(self, dashed: str) -> bool:
        name = _dashed(self._home + dashed[1:] if dashed.startswith("~") else dashed)
        patterns = (_dashed(f)[1:] if f.startswith("*") else _dashed(f) for f in self._folders)
        return any(_is_within(name, pattern) for pattern in patterns)


def _plain(path: str) -> str:
    """Normalizes a path for comparing: forward slashes, one at the end, and folded case.

    Windows and macOS do not tell capitals apart.
    """
    return path.replace("\\", "/").rstrip("/").casefold() + "/"


def _dashed(path: str) -> str:
    return f"-{re.sub(r'[/:]', '-', _plain(path)).strip('-')}-"


def _is_within(path: str, folder: str) -> bool:
    return path.startswith(folder) or fnmatchcase(path, f"{folder}*")


def _may_be(dashed: str, cwd: str) -> bool:
    if dashed.startswith("~"):
        return len(dashed) > 2 and _dashed(cwd).endswith(_dashed(dashed[1:]))
    return _dashed(cwd) == _dashed(dashed)


class Worktrees:
    """Remembers which working directories lay in a worktree, as those are soon deleted."""

    def __init__(self, config: Config) -> None:
        #: Maps a working directory to the same folder in each main checkout that it was part of.
        self.checkouts = (saved := _saved_checkouts(config)).load()
        self._change = saved.change

    def learn(self, working_directories: Iterable[str]) -> None:
        found = {cwd: main for cwd in working_directories if (main := _in_main_checkout(cwd))}
        self.checkouts = self._change(
            lambda known: known | {cwd: sorted({*known.get(cwd, ()), found[cwd]}) for cwd in found}
        )

    def forget(self, working_directories: Container[str | None]) -> None:
        self.checkouts = self._change(
            lambda known: {cwd: known[cwd] for cwd in known if cwd not in working_directories}
        )


def _saved_checkouts(config: Config) -> Saved[dict[str, list[str]]]:
    return Saved(
        config.home / "worktrees.json",
        parse=lambda saved: dict(saved["checkouts"]),
        fields=lambda checkouts: {"checkouts": checkouts},
        empty={"checkouts": {}},
        loss="`exclude` misses deleted worktrees",
    )


def _in_main_checkout(cwd: str) -> str | None:
    """The folder that matches `cwd` in the main checkout, or None if it is not in a worktree.

    A worktree's `.git` is a file that points into its main checkout's.
    """
    with suppress(ValueError):
        real = Path(os.path.realpath(cwd))
        for folder in (real, *real.parents) if os.path.isabs(cwd) else ():
            pointer = git.pointer(folder / ".git", "gitdir:")
            if pointer and (main := _WORKTREE.fullmatch(pointer)):
                return str(main[1] / real.relative_to(folder))
    return None
