"""Names the repository of a working directory, and remembers it for when the checkout is gone."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath

from replay.config import Config
from replay.runtime import git
from replay.runtime.saved import Saved

#: For each checkout that a folder has held: when it was made, in epoch milliseconds, and its name.
Checkouts = dict[str, list[tuple[int, str]]]


class Repos:
    """The known checkouts and their repositories' names. It can be sent to a worker."""

    def __init__(self, config: Config) -> None:
        self._replay_home, self._home = config.home, str(config.user_home)
        self._checkouts = _saved_checkouts(config.home).load()

    def name(self, cwd: str, last_activity: int) -> str:
        """The name of the repository that `cwd` was in at `last_activity`.

        A folder that is in no known checkout goes by its own name.
        """
        for folder in self._upwards(cwd):
            if held := self._checkouts.get(folder):
                return max((made for made in held if made[0] <= last_activity), default=held[0])[1]
        return "~" if cwd == self._home else PurePosixPath(cwd.replace("\\", "/")).name or cwd

    def learn(self, working_directories: Iterable[str]) -> None:
        folders = {folder for cwd in working_directories for folder in self._upwards(cwd)}
        found = [seen for folder in sorted(folders) for seen in _checkouts_at(folder)]
        self._change(lambda known: _with_checkouts(known, found))

    def keep_only(self, working_directories: Collection[str]) -> None:
        folders = {folder for cwd in working_directories for folder in self._upwards(cwd)}
        gone = self._checkouts.keys() - folders
        self._change(lambda known: {k: held for k, held in known.items() if k not in gone})

    def _change(self, changed: Callable[[Checkouts], Checkouts]) -> None:
        self._checkouts = _saved_checkouts(self._replay_home).change(changed)

    def _upwards(self, cwd: str) -> tuple[str, ...]:
        """`cwd` and the folders above it, stopping short of the home folder.

        A home folder may be a checkout of settings, which does not own all that is in it.
        """
        folders = _with_parents(cwd)
        if self._home in folders:
            return folders[: max(folders.index(self._home), 1)]
        return folders if os.path.isabs(cwd) and "\0" not in cwd else ()


def _saved_checkouts(home: Path) -> Saved[Checkouts]:
    return Saved(
        home / "repos.json",
        parse=lambda saved: {
            folder: [(int(made), str(name)) for made, name in held]
            for folder, held in saved["checkouts"].items()
        },
        fields=lambda checkouts: {"checkouts": checkouts},
        empty={"checkouts": {}},
        loss="deleted checkouts lose their names",
    )


@lru_cache(maxsize=1 << 12)
def _with_parents(folder: str) -> tuple[str, ...]:
    return tuple(map(str, (Path(folder), *Path(folder).parents)))


def _with_checkouts(known: Checkouts, found: list[tuple[str, int, str]]) -> Checkouts:
    """Merges the checkouts just found into the known ones.

    A renamed origin holds for the checkout's past too, and a new clone only from then on.
    """
    checkouts = dict(known)
    for folder, made, name in found:
        held = checkouts.get(folder, [])
        if not held or (made and held[-1][1] != name):
            checkouts[folder] = [*(older for older in held if older[0] < made), (made, name)]
    return checkouts


def _checkouts_at(folder: str) -> Iterator[tuple[str, int, str]]:
    """Yields the path, creation time and repository of a checkout and its deleted worktrees.

    A deleted worktree's time is not known, and is given as 0.
    """
    if not (common := git.common_folder(Path(folder))):
        return
    main = common.parent.name if common.name.startswith(".") else common.name.removesuffix(".git")
    name = repo_of(git.origin(common) or "") or main
    dot_git, made = Path(folder, ".git"), 1
    with suppress(OSError):  # both are written once, and never again
        made = (
            dot_git if dot_git.is_file() else dot_git / "description"
        ).stat().st_mtime_ns // 10**6
    yield folder, made, name
    yield from ((tree, 0, name) for tree in git.worktrees(common) if not os.path.exists(tree))


def repo_of(url: str) -> str:
    """The repository in a git URL as `owner/name`, with no host and no credentials.

    A local path has no owner.
    """
    if re.search(r"[?#;].*@", url):  # the end of a password, or of a token in a query
        return ""
    remote = re.fullmatch(
        r"(?!file:)(?:[\w+]+://|(?=[^/\\]{2,}:))(?:.*@)?[^/:]*(?::\d+(?=/))?[:/]?(.*)", url
    )
    path = re.split(r"[?#;]", remote[1])[0] if remote else url
    parts = [
        part for part in re.split(r"[/\\]", path) if part not in ("", ".", "..", ".git", "_git")
    ]
    return "/".join(parts[-2 if remote else -1 :]).removesuffix(".git")
