"""Settings: variables first, then `config.toml`. Nothing else reads the environment."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from replay.errors import UsageError
from replay.keys import LABEL_NAME, MAX_LABEL, MAX_LABELS, RESERVED, label_name

#: The config file's name for each variable. Keys have none: they stay out of that file.
FILE_KEYS = {
    "FI_PROJECT_NAME": "project",
    "FI_BASE_URL": "base_url",
    "FI_OTLP_ENDPOINT": "endpoint",
    "FI_OTLP_TIMEOUT_MS": "timeout_ms",
    "REPLAY_USER": "user",
}
KEY_VARIABLES = (
    *("FI_API_KEY", "FI_SECRET_KEY", "PHOENIX_API_KEY", "LANGFUSE_SECRET_KEY"),
    *("MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_PASSWORD"),
)
HEADER_VARIABLES = (
    "PHOENIX_CLIENT_HEADERS",
    "OTEL_EXPORTER_OTLP_HEADERS",
    "OTEL_EXPORTER_OTLP_TRACES_HEADERS",
)
LIST_KEYS = ("exclude", "redact", "share")
SHAREABLE = ("repo", "branch")
_HOME = "USERPROFILE" if sys.platform == "win32" else "HOME"
#: For each platform, the variable that names the data folder, and its place in the home folder.
_DATA_FOLDERS = {
    "linux": ("XDG_DATA_HOME", ".local/share"),
    "darwin": ("XDG_DATA_HOME", "Library/Application Support"),
    "win32": ("LOCALAPPDATA", "AppData/Local"),
}


class Config:
    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        self.env = dict(os.environ if env is None else env)
        self.user_home = Path(os.path.abspath(self.env.get(_HOME) or Path.home()))
        #: The user is this process's, and not another whose home a caller has named.
        self.is_own = self.user_home == Path.home()
        self.home = self.path("REPLAY_HOME") or self._data_folder() / "replay"
        self.recordings = self.home / "recordings"
        self.file = self.home / "config.toml"
        self._settings = _read(self.file) if self.file.exists() else {}
        self.exclude: list[str] = self._settings.get("exclude", [])
        self.redact: list[str] = self._settings.get("redact", [])
        self.share: list[str] = self._settings.get("share", [])
        self.labels = _labels(self.file, self._settings.get("labels", {}))

    def get(self, variable: str) -> str | None:
        """A setting, trimmed. An empty one is unset."""
        stated = self.env.get(variable) or "", self._settings.get(FILE_KEYS.get(variable, ""), "")
        return str(stated[0]).strip() or str(stated[1]).strip() or None

    def flag(self, variable: str) -> bool:
        return (self.get(variable) or "").lower() in ("1", "true", "yes", "on")

    def path(self, variable: str) -> Path | None:
        value = self.env.get(variable)
        return Path(os.path.abspath(self.expanded(value))) if value else None

    def expanded(self, path: str) -> str:
        """Expands `~` to the home of this configuration's user, who need not be the process's."""
        if path[:2] in ("~", "~/", f"~{os.sep}"):
            return f"{self.user_home}{path[1:]}"
        return os.path.expanduser(path)

    def program(self, name: str) -> str | None:
        import shutil

        return shutil.which(name, path=self.env.get("PATH", os.defpath))

    @property
    def temporary_folder(self) -> Path:
        named = map(self.path, ("TMPDIR", "TEMP", "TMP"))
        return next(filter(None, named), Path("/tmp"))

    @property
    def other_zone(self) -> str | None:
        """`TZ`, where it is not the zone that the process's clock has already."""
        return self.get("TZ") if self.env.get("TZ") != os.environ.get("TZ") else None

    @property
    def keys(self) -> list[str]:
        """The backends' secret keys: from their variables, and the last word of each header."""
        headers = ",".join(self.get(name) or "" for name in HEADER_VARIABLES)
        in_headers = re.findall(r"(?:=|%20| )((?:(?!%20)[^ ,=]){12,}=*) *(?=,|$)", headers)
        return [key for name in KEY_VARIABLES if (key := self.get(name))] + in_headers

    def _data_folder(self) -> Path:
        """The platform's folder for a user's application data.

        For the process's own user, the process's variable counts also where a caller passes only
        some variables.
        """
        variable, default = _DATA_FOLDERS.get(sys.platform, _DATA_FOLDERS["linux"])
        own = os.environ if self.is_own else {}
        named = (self.env.get(variable) or own.get(variable, "")).strip()
        return Path(named) if os.path.isabs(named) else self.user_home / default


def _read(file: Path) -> dict[str, Any]:
    """Reads and validates `config.toml`.

    It is strict, since a misspelt `exclude` would send what was meant to stay home.
    """
    import tomllib

    try:
        settings = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"{file}: {error}") from None
    known = [*FILE_KEYS.values(), *LIST_KEYS, "labels"]
    for key, value in settings.items():
        if key not in known:
            raise UsageError(f"{file}: unknown setting {key!r}. Accepted: {', '.join(known)}")
        if key in FILE_KEYS.values() and not isinstance(value, str | int):
            raise UsageError(f"{file}: {key} must be a string or a number")
        if key in LIST_KEYS and not (
            isinstance(value, list) and all(isinstance(item, str) and item for item in value)
        ):
            raise UsageError(f'{file}: {key} must be a list of strings, as in {key} = ["..."]')
    for folder in settings.get("exclude", []):
        if not (folder.startswith(("/", "~", "*")) or os.path.isabs(folder)):
            raise UsageError(f"{file}: exclude {folder!r} must start with /, ~ or *")
    if unknown := set(settings.get("share", [])) - set(SHAREABLE):
        raise UsageError(f"{file}: cannot share {min(unknown)!r}. Accepted: {', '.join(SHAREABLE)}")
    return settings


def _labels(file: Path, table: object) -> dict[str, str]:
    """Validates the `[labels]` table, and returns it with normalized names.

    A setting that is written below `[labels]` lands in it and would silently not hold, so it is
    refused.
    """
    if not isinstance(table, dict):
        raise UsageError(f'{file}: labels must be a table, as in [labels] and then team = "web"')
    if len(table) > MAX_LABELS:
        raise UsageError(f"{file}: there are over {MAX_LABELS} labels")
    for name, value in table.items():
        if name in (*FILE_KEYS.values(), *LIST_KEYS):
            raise UsageError(f"{file}: {name} is a setting, and must stand above [labels]")
        if not re.fullmatch(LABEL_NAME, name.replace("-", "_")) or label_name(name) in {
            "",
            *RESERVED,
        }:
            raise UsageError(f"{file}: a label cannot be named {name!r}")
        if not (isinstance(value, str | int) and 0 < len(str(value).strip()) <= MAX_LABEL):
            raise UsageError(f"{file}: label {name} must be a text of 1 to {MAX_LABEL} characters")
    return {label_name(name): str(value).strip() for name, value in table.items()}
