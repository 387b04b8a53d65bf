"""Where the agents keep their files."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from replay.agents import PI
from replay.config import Config

#: Every variable that is read here, for the nightly job to pin.
VARIABLES = (
    *("HOME", "USERPROFILE", "XDG_DATA_HOME", "XDG_STATE_HOME"),
    *("PI_CODING_AGENT_DIR", "PI_CODING_AGENT_SESSION_DIR", "PI_CONFIG_DIR"),
    *("OMP_PROFILE", "PI_PROFILE"),
)
_PROFILE_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")


class Places(NamedTuple):
    """Where to look for sessions. None of these need exist."""

    #: Files, and folders to search to any depth.
    roots: list[str]
    #: Folders that a project names. Only sessions at their top, and of this machine, count.
    flat: tuple[str, ...] = ()
    #: Sessions that omp has noted, each with the folder of its subagents beside it.
    noted: tuple[str, ...] = ()


def agent_folders(config: Config, agent: str) -> list[Path]:
    """The agent's own folders. The first is the one that it would use in this shell."""
    override = [folder] if (folder := config.path("PI_CODING_AGENT_DIR")) else []
    if agent == "pi":
        return [*override, config.user_home / ".pi/agent"]
    root, profile = _omp_root(config), _omp_profile(config)
    active = [root / "profiles" / profile / "agent"] if profile else []
    return [*active, *override, *(folder / "agent" for folder in _with_profiles(root))]


def usual_places(config: Config, projects: Iterable[str]) -> Places:
    """All that is searched when no PATH is given. `projects` are known working directories."""
    pi, omp = agent_folders(config, "pi"), agent_folders(config, "omp")
    data = omp + _omp_xdg_folders(config, "XDG_DATA_HOME", ".local/share")
    state = _omp_xdg_folders(config, "XDG_STATE_HOME", ".local/state")
    folders = [folder / "sessions" for folder in pi + data]
    folders += [folder / "archive/sessions" for folder in data]
    for root in (*_with_profiles(_omp_root(config)), *state):
        folders += sorted(root.glob("security/*/sessions"))
    if flat := config.path("PI_CODING_AGENT_SESSION_DIR"):
        folders += [flat, flat.parent / "archive/sessions"]
    chosen = [named for folder in pi if (named := _session_dir(config, folder))]
    folders += [Path(named) for named in chosen if os.path.isabs(named)]
    relative = [named for named in chosen if not os.path.isabs(named)]
    return Places(
        list(dict.fromkeys(map(str, [*folders, config.recordings]))),
        tuple(sorted(set(_project_session_dirs(config, projects, relative)))),
        tuple(sorted(set(_noted_files(omp + state)))),
    )


def pi_trusts(config: Config, project: Path) -> bool:
    """Whether Pi trusts a project: by the nearest saved decision, or else by its default.

    Pi's print, JSON and RPC modes never ask for a decision.
    """
    folder = agent_folders(config, "pi")[0]
    decisions = {os.path.normcase(k): v for k, v in _object_in(folder / "trust.json").items()}
    for place in (real := project.resolve(), *real.parents):
        if isinstance(decision := decisions.get(os.path.normcase(place)), bool):
            return decision
    return _object_in(folder / "settings.json").get("defaultProjectTrust") == "always"


def _omp_root(config: Config) -> Path:
    """omp's configuration folder: `PI_CONFIG_DIR`, or `.omp`, in the home folder.

    omp appends the name to the home folder, even an absolute one.
    """
    return config.user_home / (config.get("PI_CONFIG_DIR") or ".omp").lstrip("/\\")


def _omp_profile(config: Config) -> str | None:
    """The name of omp's active profile, or None for the default one.

    `OMP_PROFILE` wins over `PI_PROFILE` even when it is empty.
    """
    name = config.get("OMP_PROFILE" if "OMP_PROFILE" in config.env else "PI_PROFILE")
    return name if name != "default" and _PROFILE_NAME.fullmatch(name or "") else None


def _omp_xdg_folders(config: Config, variable: str, default: str) -> list[Path]:
    root = (config.path(variable) or config.user_home / default) / "omp"
    return _with_profiles(root) if os.path.exists(root) else []


def _with_profiles(root: Path) -> list[Path]:
    return [root, *sorted(filter(os.path.isdir, root.glob("profiles/*")))]


def _noted_files(folders: list[Path]) -> Iterator[str]:
    """Yields the paths of the sessions that omp keeps outside its own folders.

    omp leaves a note with the path of each.
    """
    for folder in folders:
        for note in folder.glob("custom-session-files/*"):
            with suppress(OSError):
                if os.path.isabs(path := os.fsdecode(note.read_bytes()).strip()):
                    yield path


def _project_session_dirs(
    config: Config, known: Iterable[str], relative: list[str]
) -> Iterator[str]:
    """Yields the session folders that Pi's `sessionDir` setting gives each known project.

    Pi lists no projects. We know those of other sessions, the trusted ones, and the current one.
    """
    projects = set(known)
    for folder in agent_folders(config, "pi"):
        projects.update(k for k, trusted in _object_in(folder / "trust.json").items() if trusted)
    with suppress(OSError):
        projects.update([os.getcwd()] if config.is_own else [])
    for project in filter(os.path.isabs, projects):
        own = _session_dir(config, os.path.join(project, PI.project_folder))
        for named in [own] if own else relative:
            if os.path.isdir(found := os.path.normpath(os.path.join(project, named))):
                yield found


def _session_dir(config: Config, folder: str | Path) -> str | None:
    named = _object_in(os.path.join(folder, "settings.json")).get("sessionDir")
    return config.expanded(named) if isinstance(named, str) and named.isprintable() else None


def _object_in(file: str | Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if the file cannot be read.

    Pi itself goes on without a file that it cannot read.
    """
    with suppress(OSError, ValueError, TypeError, RecursionError), open(file, "rb") as stream:
        return dict(json.load(stream))
    return {}
