"""Reads and checks backends' settings. An error names the variable, and never quotes a key."""

import base64
import os
import re
from urllib.parse import unquote, urlsplit

from replay.config import Config
from replay.errors import UsageError

TIMEOUT_SECONDS = 60
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
_HEADER_NAME, _HEADER_VALUE = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII), re.compile("[ -~]*")


def url(config: Config, variable: str) -> str | None:
    if value := config.get(variable):
        try:
            parts = urlsplit(value)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise UsageError(f"{variable} must be an http:// or https:// address") from None
    return value


def base_url(config: Config, variable: str, *endings: str) -> str:
    """Reads a server's base URL, or "" if unset.

    People also give the whole address for traces, so the `endings` are removed.
    """
    base = (url(config, variable) or "").partition("#")[0].rstrip("/")
    for ending in endings:
        base = base.removesuffix(ending)
    return base


def basic(user: str, password: str) -> str:
    login = f"{user}:{password}".encode(errors="surrogateescape")
    return f"Basic {base64.b64encode(login).decode()}"


def key(config: Config, variable: str) -> str:
    if not _HEADER_VALUE.fullmatch(value := config.get(variable) or ""):
        raise UsageError(f"{variable} holds a character that no key has")
    return value


def timeout(config: Config, variable: str) -> float:
    """Reads a timeout that is set in milliseconds, and returns it in seconds.

    Values under 1000 are refused: Python's OpenTelemetry SDK reads the variable as seconds, so
    people write 30.
    """
    value = config.get(variable) or f"{TIMEOUT_SECONDS}000"
    if not re.fullmatch(r"0*[1-9][0-9]{3,8}", value):
        raise UsageError(
            f"{variable} is in milliseconds, and must be a whole number of 1000 or more,"
            f" not {value!r}"
        )
    return int(value) / 1000


def choice(config: Config, variable: str, *accepted: str) -> str:
    value = (config.get(variable) or accepted[0]).lower()
    if value not in accepted:
        raise UsageError(f"{variable} is {value}. Accepted: {', '.join(accepted)}")
    return value


def file(config: Config, variable: str) -> str | None:
    if (path := config.path(variable)) and not os.path.exists(path):
        raise UsageError(f"{variable}: {path} does not exist")
    return str(path) if path else None


def ca_file(config: Config, *own_variables: str) -> str | None:
    named = (file(config, variable) for variable in (*own_variables, *_CA_VARIABLES))
    return next(filter(None, named), None)


def pairs(config: Config, variable: str) -> dict[str, str]:
    found = [pair.split("=", 1) for pair in (config.get(variable) or "").split(",") if pair.strip()]
    if any(len(pair) != 2 for pair in found):
        raise UsageError(f"{variable} must be a list such as name=value,name=value")
    return {unquote(name).strip(): unquote(value).strip() for name, value in found}


def headers(config: Config, variable: str) -> dict[str, str]:
    found = pairs(config, variable)
    if not all(_HEADER_NAME.fullmatch(k) and _HEADER_VALUE.fullmatch(v) for k, v in found.items()):
        raise UsageError(f"{variable} holds a character that no header may have")
    return found
