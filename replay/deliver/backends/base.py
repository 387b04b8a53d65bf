"""What every backend has. The defaults are the OTLP standard's."""

import base64
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import ClassVar, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from replay.config import Config
from replay.deliver.replies import (
    JSON,
    PROTOBUF,
    BadKeys,
    Busy,
    Denied,
    InDoubt,
    Refused,
    Reply,
    TooLarge,
)
from replay.errors import UsageError

MAX_REASON = 300
#: As Sumo Logic has it.
_KEY_IN_A_PATH = re.compile(r"(?=[^/]*\d)[^/]{16,}")
#: Asks the read address for a path with a query. It waits out throttling and outages.
Get = Callable[[str, Mapping[str, str | int]], Reply]


class Pace(NamedTuple):
    """The requests of any `seconds` touch at most `days` UTC days."""

    days: int
    seconds: float


class Rejection(NamedTuple):
    """The part of an accepted request that was not taken. With no spans it is a warning."""

    spans: int = 0
    reason: str = ""


class Wanted(NamedTuple):
    """A trace to read: the spans that matter, and the epoch milliseconds that they lie between."""

    trace_id: str
    first: int
    last: int
    span_ids: list[str]


class StoredSpan(NamedTuple):
    trace_id: str
    span_id: str
    start: int | None
    tokens: int | None


class Backend:
    #: Matches the variables that a nightly job must save.
    variables: ClassVar[str]
    project_variable: ClassVar[str]
    max_request_bytes: ClassVar[int] = 4_000_000
    one_trace_a_request: ClassVar[bool] = False
    pace: ClassVar[Pace | None] = None
    #: Whether another project's name is sure to be another place.
    keeps_projects_apart: ClassVar[bool] = True
    #: Whether omp's own export is set up by the same variables.
    shares_omp_variables: ClassVar[bool] = False
    #: Whether an extension of its own may have traced the same sessions live.
    has_live_extension: ClassVar[bool] = False
    #: A span that has arrived, and is not listed after this long, was not stored.
    storing_seconds: ClassVar[float] = 30
    traces_a_read: ClassVar[int] = 1
    #: What to check when nothing is found at an address, and when there is none to read from.
    address_advice: ClassVar[str] = "Check the address"
    read_advice: ClassVar[str] = "this kind of backend has none"

    project: str | None
    resource: dict[str, str]
    #: The longest silence in a request, in seconds.
    timeout: float
    ca_file: str | None
    #: Settings that are needed for sending, and not set.
    missing: tuple[str, ...]
    read_url: str | None = None
    content_type = PROTOBUF
    gzip = False
    client_files: tuple[str, str] | str | None = None

    def __init__(self, url: str, headers: dict[str, str]) -> None:
        parts = urlsplit(url)
        if parts.username:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
            headers.setdefault("Authorization", f"Basic {base64.b64encode(login).decode()}")
            url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self.url, self.headers = url, headers

    def __str__(self) -> str:
        return f"{self.address} ({self.project})" if self.project else self.address

    @property
    def address(self) -> str:
        """Without what may be a key."""
        url = urlsplit(self.url)
        path = _KEY_IN_A_PATH.sub("[REDACTED]", url.path)
        return f"{url.scheme}://{url.netloc}{path}" if self.url else "(no address)"

    def require_complete(self) -> None:
        if self.missing:
            raise UsageError(f"not set: {', '.join(self.missing)}. Nothing was sent")

    def judge(self, reply: Reply, is_read_back: bool) -> Rejection:
        """Returns if the request was accepted, and otherwise raises why not."""
        status = reply.status
        if 200 <= status < 300:
            return self.judge_success(reply)
        said = self.complaint(reply)
        # A gateway may say 503 of a request that it had passed on. Reading back is safer.
        if status == 429 or (status == 503 and (reply.retry_after is not None or not is_read_back)):
            raise Busy(said, reply.retry_after)
        if status == 413:
            raise TooLarge(said)
        if status in (400, 422):
            raise Refused(said)
        if reply.is_passing_failure:
            raise InDoubt(said)
        raise self.denial(reply)

    def judge_success(self, reply: Reply) -> Rejection:
        if reply.is_web_page:
            raise self.not_otlp(reply)
        return self.otlp_answer(reply) or Rejection()

    def advice(self, oldest_age_days: float, is_first_upload: bool) -> Iterator[str]:
        """What someone who sends such spans should know of how they will show."""
        yield from ()

    def find_project(self, get: Get) -> str | None:
        """The project's id, or None if it is not listed. Only for a backend with a `read_url`."""
        raise NotImplementedError

    def read(self, get: Get, project_id: str, traces: Sequence[Wanted]) -> list[StoredSpan]:
        """What this project has of the traces. A wanted span that is not returned is absent.

        Raises `Busy` for an answer that may be incomplete, and `Denied` for one that is not known.
        """
        raise NotImplementedError

    def denial(self, reply: Reply) -> Denied:
        said = self.complaint(reply)
        if 300 <= reply.status < 400:
            return Denied(f"{said}: a redirect is never followed. Check the address")
        if reply.status in (401, 403):
            return (BadKeys if reply.status == 401 else Denied)(f"the keys were refused ({said})")
        if reply.status in (404, 405):
            return Denied(f"there is no such endpoint ({said}). {self.address_advice}")
        return Denied(f"the request was refused ({said}). Check the configuration")

    def not_otlp(self, reply: Reply) -> InDoubt:
        kind = self.quoted(reply.content_type) or "no content type"
        return InDoubt(
            f"the reply was {reply.status} but not OTLP ({kind})."
            " Is it a login page, or a wrong address?",
            lasting=True,
        )

    def otlp_answer(self, reply: Reply) -> Rejection | None:
        """None if the body is no OTLP reply."""
        from google.protobuf import json_format, message
        from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service

        answer, is_empty = service.ExportTraceServiceResponse(), False
        with suppress(message.DecodeError, json_format.ParseError, ValueError, RecursionError):
            if reply.content_type == JSON:
                is_empty = (document := json.loads(reply.body or "{}")) == {}
                if isinstance(document, dict):
                    json_format.ParseDict(document, answer, ignore_unknown_fields=True)
            elif reply.content_type in (PROTOBUF, "application/protobuf", ""):
                is_empty = not reply.body
                answer.ParseFromString(reply.body)
        # Unknown fields may be added to a reply, but one with nothing else is somebody else's.
        if not (is_empty or answer.HasField("partial_success")):
            return None
        partial = answer.partial_success
        return Rejection(max(partial.rejected_spans, 0), self.quoted(partial.error_message))

    def complaint(self, reply: Reply) -> str:
        """A `google.rpc.Status` is mostly its message, so the printable part will do for it."""
        text = "" if reply.is_web_page else reply.body[:65536].decode(errors="ignore")
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            text = str(json.loads(text)["message"])
        return f"HTTP {reply.status} {self.quoted(text)}".rstrip()

    def quoted(self, text: str) -> str:
        """The backend's words as one short line. It may have quoted our keys."""
        url = urlsplit(self.url)
        keys = [*self.headers.values(), url.query, *(value for _, value in parse_qsl(url.query))]
        for key in (*keys, *_KEY_IN_A_PATH.findall(url.path)):
            for secret in (key, key.rpartition(" ")[2]):
                text = text.replace(secret, "[REDACTED]") if len(secret) > 3 else text
        printable = "".join(c if c.isprintable() else " " for c in text[: 10 * MAX_REASON])
        return " ".join(printable.split())[:MAX_REASON]


def project_resource(config: Config) -> dict[str, str]:
    """Under each name by which a backend may look for the project."""
    project = config.get("FI_PROJECT_NAME")
    keys = ("project_name", "openinference.project.name")
    return {**(dict.fromkeys(keys, project) if project else {}), "project_type": "observe"}
