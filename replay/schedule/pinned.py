"""Saves what the shell has resolved, since a scheduler starts its jobs with next to nothing."""

import json
import re
from pathlib import Path

from replay.agents import folders
from replay.config import Config
from replay.deliver.backends.base import Backend
from replay.errors import UsageError, cause
from replay.runtime import disk

FORMAT = 1
_FOR_ANY = "|".join(
    [
        *folders.VARIABLES,
        r"REPLAY_\w+|FI_(PROJECT_NAME|CAPTURE_CONTENT|OTLP_DEBUG)",
        r"(?i:\w+_proxy)|\w+_CA_BUNDLE|SSL_CERT_FILE|TZ",
    ]
)
_HOLDS_PATH = re.compile(
    r".*(HOME|AGENT_DIR|SESSION_DIR|_BUNDLE|_FILE|_CERT_PATH|CERTIFICATE|CLIENT_KEY)"
)


def save(config: Config, file: Path, backend: Backend) -> None:
    wanted = re.compile(f"{_FOR_ANY}|{backend.variables}")
    variables = {
        name: str(config.path(name)) if _HOLDS_PATH.fullmatch(name) else value
        for name, value in config.env.items()
        if value and wanted.fullmatch(name)
    }
    variables |= {"REPLAY_HOME": str(config.home), "HOME": str(config.user_home)}
    disk.private_folder(file.parent)
    disk.write(file, json.dumps({"format": FORMAT, "variables": variables}, indent=1).encode())


def restored(file: Path) -> Config:
    """What was unset at the time is unset again."""
    try:
        variables = dict(json.loads(file.read_bytes())["variables"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{file}: {cause(error)}. Run `replay schedule` again") from None
    return Config(variables)
