"""The kinds of backend. Each is a module here, whose `BACKEND` is a subclass of `Backend`."""

from importlib import import_module
from typing import TYPE_CHECKING

from replay.config import Config
from replay.errors import UsageError

if TYPE_CHECKING:
    from replay.deliver.backends.base import Backend

#: The values of `--to`. The first is the default.
NAMES = ("futureagi", "phoenix", "mlflow", "langfuse", "otlp")
DEFAULT = NAMES[0]


def configured(name: str, config: Config) -> "Backend":
    if name not in NAMES:
        raise UsageError(f"unknown backend {name!r}. Accepted: {', '.join(NAMES)}")
    backend: Backend = import_module(f"{__name__}.{name}").BACKEND(config)
    return backend
