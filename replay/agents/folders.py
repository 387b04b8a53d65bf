"""Where the agents keep their files."""

import json
import os
from contextlib import suppress
from pathlib import Path

from replay.config import Config

#: Every variable that is read here, for the nightly job to pin.
VARIABLES = (
    "HOME",
    "XDG_DATA_HOME",
    "PI_CODING_AGENT_DIR",
    "PI_CODING_AGENT_SESSION_DIR",
    "PI_CONFIG_DIR",
    "OMP_PROFILE",
    "PI_PROFILE",
)


def agent_folders(config: Config, agent: str) -> list[Path]:
    """The agent's own folders. The first is the one that it would use in this shell."""
    override = [folder] if (folder := config.path("PI_CODING_AGENT_DIR")) else []
    if agent == "pi":
        return [*override, config.user_home / ".pi/agent"]
    root = config.user_home / (config.get("PI_CONFIG_DIR") or ".omp")
    profile = config.get("OMP_PROFILE") or config.get("PI_PROFILE")
    active = [root / "profiles" / profile / "agent"] if profile else []
    return [*active, *override, root / "agent", *sorted(root.glob("profiles/*/agent"))]


def usual_folders(config: Config) -> list[Path]:
    """All that is searched when no PATH is given, whether it exists or not."""
    pi, omp = agent_folders(config, "pi"), agent_folders(config, "omp")
    xdg = (config.path("XDG_DATA_HOME") or config.user_home / ".local/share") / "omp"
    if os.path.exists(xdg):
        omp += [xdg, *sorted(xdg.glob("profiles/*"))]
    folders = [folder / "sessions" for folder in pi + omp]
    folders += [folder / "archive/sessions" for folder in omp]
    if flat := config.path("PI_CODING_AGENT_SESSION_DIR"):
        folders += [flat, flat.parent / "archive/sessions"]
    for settings in (folder / "settings.json" for folder in pi):
        with suppress(OSError, ValueError, TypeError, KeyError):
            chosen = Path(config.expanded(json.loads(settings.read_bytes())["sessionDir"]))
            if chosen.is_absolute():  # a relative one differs in each project
                folders.append(chosen)
    return list(dict.fromkeys([*folders, config.recordings]))
