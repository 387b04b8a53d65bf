"""Where spans go, read from the settings."""

import base64
import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from replay.config import Config
from replay.deliver.terms import BACKENDS
from replay.errors import UsageError

HOSTED = "https://api.futureagi.com"
#: Future AGI may never serve a larger trace.
MAX_READABLE_SPANS = 1000
PROTOBUF, JSON = "application/x-protobuf", "application/json"
_PROTOCOLS = {"http/protobuf": PROTOBUF, "http/json": JSON}
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
_HEADER_NAME, _HEADER_VALUE = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII), re.compile("[ -~]*")


class Destination(NamedTuple):
    is_future_agi: bool
    url: str
    #: Where stored traces can be read back.
    read_url: str | None
    project: str | None
    #: `--destination`: names the ledger in place of the address.
    name: str | None
    headers: dict[str, str]
    resource: dict[str, str]
    timeout: float
    content_type: str = PROTOBUF
    gzip: bool = False
    ca_file: str | None = None
    client_files: tuple[str, str] | str | None = None
    #: Settings that are needed for sending, and not set.
    missing: tuple[str, ...] = ()

    def __repr__(self) -> str:
        """Without the headers, which hold the keys."""
        return f"{self.address} ({self.project})" if self.project else self.address

    @property
    def address(self) -> str:
        url = urlsplit(self.url)
        return f"{url.scheme}://{url.netloc}{url.path}" if self.url else "(no address)"

    def ledger_file(self, config: Config) -> Path:
        url = urlsplit(self.url)
        port = url.port or (443 if url.scheme == "https" else 80)
        identity = self.name or f"{url.scheme} {url.hostname} {port} {self.project or ''}"
        label = re.sub(r"[^a-z0-9.]+", "-", identity.lower())[:60]
        digest = hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:12]
        return config.home / "ledgers" / f"{label}-{digest}.sqlite"

    def require_complete(self) -> None:
        if self.missing:
            raise UsageError(f"not set: {', '.join(self.missing)}. Nothing was sent")


def destination_of(config: Config, to: str = "futureagi", name: str | None = None) -> Destination:
    if to not in BACKENDS:
        raise UsageError(f"unknown backend {to!r}. Accepted: {', '.join(BACKENDS)}")
    found = _otlp(config, name) if to == "otlp" else _future_agi(config, name)
    url = urlsplit(found.url)
    if url.username:
        login = f"{unquote(url.username)}:{unquote(url.password or '')}".encode()
        found.headers.setdefault("Authorization", f"Basic {base64.b64encode(login).decode()}")
        found = found._replace(url=url._replace(netloc=url.netloc.rpartition("@")[2]).geturl())
    return found


def project_resource(project: str | None) -> dict[str, str]:
    names = (
        dict.fromkeys(("project_name", "openinference.project.name"), project) if project else {}
    )
    return {**names, "project_type": "observe"}


def _future_agi(config: Config, name: str | None) -> Destination:
    base, endpoint = _url(config, "FI_BASE_URL"), _url(config, "FI_OTLP_ENDPOINT")
    # Keys meant for another host must never reach the hosted service, even to read.
    base = (base or ("" if endpoint else HOSTED)).rstrip("/")
    keys = {"X-Api-Key": "FI_API_KEY", "X-Secret-Key": "FI_SECRET_KEY"}
    for variable in keys.values():
        if not _HEADER_VALUE.fullmatch(config.get(variable) or ""):
            raise UsageError(f"{variable} holds a character that no key has")
    project = config.get("FI_PROJECT_NAME")
    return Destination(
        is_future_agi=True,
        url=endpoint or f"{base}/tracer/v1/traces",
        read_url=f"{base}/tracer/trace" if base else None,
        project=project,
        name=name,
        headers={header: config.get(variable) or "" for header, variable in keys.items()},
        resource=project_resource(project),
        timeout=_seconds(config, "FI_OTLP_TIMEOUT_MS"),
        ca_file=_file(config, *_CA_VARIABLES),
        missing=tuple(v for v in (*keys.values(), "FI_PROJECT_NAME") if not config.get(v)),
    )


def _otlp(config: Config, name: str | None) -> Destination:
    def variable(setting: str) -> str:
        specific = f"OTEL_EXPORTER_OTLP_TRACES_{setting}"
        return specific if config.get(specific) else f"OTEL_EXPORTER_OTLP_{setting}"

    def choice(setting: str, *accepted: str) -> str:
        value = (config.get(variable(setting)) or accepted[0]).lower()
        if value not in accepted:
            raise UsageError(f"{variable(setting)} is {value}. Accepted: {', '.join(accepted)}")
        return value

    url = _url(config, variable("ENDPOINT")) or ""
    if url and "TRACES" not in variable("ENDPOINT"):
        url = f"{url.rstrip('/')}/v1/traces"
    headers = _pairs(config, variable("HEADERS"))
    if not all(
        _HEADER_NAME.fullmatch(k) and _HEADER_VALUE.fullmatch(v) for k, v in headers.items()
    ):
        raise UsageError(f"{variable('HEADERS')} holds a character that no header may have")
    resource = project_resource(config.get("FI_PROJECT_NAME"))
    resource |= _pairs(config, "OTEL_RESOURCE_ATTRIBUTES")
    certificate, key = (_file(config, variable(f"CLIENT_{s}")) for s in ("CERTIFICATE", "KEY"))
    return Destination(
        is_future_agi=False,
        url=url,
        read_url=None,
        project=resource.get("openinference.project.name") or resource.get("project_name"),
        name=name,
        headers=headers,
        resource=resource,
        timeout=_seconds(config, variable("TIMEOUT")),
        content_type=_PROTOCOLS[choice("PROTOCOL", *_PROTOCOLS)],
        gzip=choice("COMPRESSION", "none", "gzip") == "gzip",
        ca_file=_file(config, variable("CERTIFICATE"), *_CA_VARIABLES),
        client_files=(certificate, key) if certificate and key else certificate,
        missing=() if url else ("OTEL_EXPORTER_OTLP_ENDPOINT",),
    )


def _url(config: Config, variable: str) -> str | None:
    if value := config.get(variable):
        try:
            url = urlsplit(value)
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError
        except ValueError:
            raise UsageError(f"{variable} must be an http:// or https:// address") from None
    return value


def _seconds(config: Config, variable: str) -> float:
    value = config.get(variable) or "10000"
    if not re.fullmatch(r"0*[1-9]\d{0,8}", value):
        raise UsageError(f"{variable} must be a whole number of milliseconds, not {value!r}")
    return int(value) / 1000


def _file(config: Config, *variables: str) -> str | None:
    for variable in variables:
        if path := config.path(variable):
            if not os.path.exists(path):
                raise UsageError(f"{variable}: {path} does not exist")
            return str(path)
    return None


def _pairs(config: Config, variable: str) -> dict[str, str]:
    pairs = [pair.split("=", 1) for pair in (config.get(variable) or "").split(",") if pair.strip()]
    if any(len(pair) != 2 for pair in pairs):
        raise UsageError(f"{variable} must be a list such as name=value,name=value")
    return {unquote(name).strip(): unquote(value).strip() for name, value in pairs}
