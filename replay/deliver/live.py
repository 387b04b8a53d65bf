"""When and where Future AGI's own live extension was installed.

It gives its spans random ids, so uploading what it has traced would count that twice.
"""

import os
import time
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from replay.agents import AGENTS
from replay.agents.folders import agent_folders
from replay.config import Config
from replay.runtime.saved import Saved

EXTENSION = "futureagi-otlp.ts"


class Stay(NamedTuple):
    """A stretch of time, in epoch milliseconds, for which the extension was in one folder."""

    path: str
    agent: str
    #: None for the user's own folders, which serve every project.
    project: str | None
    since: int
    until: int | None


def live_stays(config: Config, projects: Iterable[str]) -> list[Stay]:
    """Returns when and where the extension has been installed, after looking for it now.

    The result is saved, as the extension may be gone by the time its sessions are sent.
    """
    installed = [*_installed(config, projects)]

    def updated(known: list[Stay]) -> list[Stay]:
        stays = [*map(_ended_if_gone, known)]
        ongoing = {(stay.path, stay.agent) for stay in stays if stay.until is None}
        return stays + [stay for stay in installed if (stay.path, stay.agent) not in ongoing]

    return _saved_stays(config).change(updated)


def forget_stays(config: Config, projects: Container[str | None]) -> None:
    """Drops the stays in these projects' own folders, as they name the projects."""
    _saved_stays(config).change(
        lambda stays: [stay for stay in stays if not (stay.project and stay.project in projects)]
    )


def _saved_stays(config: Config) -> Saved[list[Stay]]:
    return Saved(
        config.home / "live-extension.json",
        parse=lambda saved: [*map(Stay._make, saved["stays"])],
        fields=lambda stays: {"stays": stays},
        empty={"stays": []},
        loss="past live tracing is not known",
    )


def _installed(config: Config, projects: Iterable[str]) -> Iterator[Stay]:
    projects = [project for project in projects if os.path.isdir(project)]
    for agent in AGENTS.values():
        homes: dict[str, str | None] = {os.path.join(p, agent.project_folder): p for p in projects}
        homes |= dict.fromkeys(map(str, agent_folders(config, agent.name)))
        for home, project in homes.items():
            for folder in agent.extension_folders:
                if os.path.exists(path := os.path.join(home, folder, EXTENSION)):
                    yield Stay(path, agent.name, project, os.lstat(path).st_mtime_ns // 10**6, None)


def _ended_if_gone(stay: Stay) -> Stay:
    """Sets a stay's end if the extension's file is gone.

    Deleting a file touches its folder, so the folder's mtime is the latest that it can have gone.
    """
    if stay.until is not None or os.path.exists(stay.path):
        return stay
    folder = os.path.dirname(stay.path)
    gone = os.path.getmtime(folder) if os.path.isdir(folder) else time.time()
    return stay._replace(until=round(gone * 1000))
