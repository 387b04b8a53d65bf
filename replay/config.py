"""Settings: variables first, then `config.toml`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from replay.errors import UsageError

#: The config file's name for each variable. Keys have none: they stay out of that file.
FILE_KEYS = {
    "FI_PROJECT_NAME": "project",
    "FI_BASE_URL": "base_url",
    "FI_OTLP_ENDPOINT": "endpoint",
    "FI_OTLP_TIMEOUT_MS": "timeout_ms",
    "REPLAY_USER": "user",
}
LIST_KEYS = ("exclude", "redact")


class Config:
    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        self.env = dict(os.environ if env is None else env)
        self.home = self.path("REPLAY_HOME") or _data_folder()
        self.recordings = self.home / "recordings"
        self.file = self.home / "config.toml"
        self._settings = _read(self.file) if self.file.exists() else {}
        self.exclude: list[str] = self._settings.get("exclude", [])
        self.redact: list[str] = self._settings.get("redact", [])

    def get(self, variable: str) -> str | None:
        """A setting, trimmed. An empty one is unset."""
        value = self.env.get(variable) or self._settings.get(FILE_KEYS.get(variable, ""), "")
        return str(value).strip() or None

    def flag(self, variable: str) -> bool:
        return (self.get(variable) or "").lower() in ("1", "true", "yes", "on")

    def path(self, variable: str) -> Path | None:
        value = self.env.get(variable)
        return Path(os.path.abspath(os.path.expanduser(value))) if value else None

    @property
    def user_home(self) -> Path:
        return self.path("HOME") or Path.home()

    @property
    def keys(self) -> list[str]:
        return [key for name in ("FI_API_KEY", "FI_SECRET_KEY") if (key := self.get(name))]


def _data_folder() -> Path:
    import platformdirs

    return platformdirs.user_data_path("replay", appauthor=False)


def _read(file: Path) -> dict[str, Any]:
    """Strict, since a misspelt `exclude` would send what was meant to stay home."""
    import tomllib

    try:
        settings = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"{file}: {error}") from None
    known = [*FILE_KEYS.values(), *LIST_KEYS]
    for key, value in settings.items():
        if key not in known:
            raise UsageError(f"{file}: unknown setting {key!r}. Accepted: {', '.join(known)}")
        if key not in LIST_KEYS and not isinstance(value, str | int):
            raise UsageError(f"{file}: {key} must be a string or a number")
        if key in LIST_KEYS and not (
            isinstance(value, list) and all(isinstance(item, str) and item for item in value)
        ):
            raise UsageError(f'{file}: {key} must be a list of strings, as in {key} = ["..."]')
    for folder in settings.get("exclude", []):
        if not (folder.startswith(("/", "~", "*")) or os.path.isabs(folder)):
            raise UsageError(f"{file}: exclude {folder!r} must start with /, ~ or *")
    return settings
