"""The base class of backends, and its types. The defaults follow the OTLP standard."""

import base64
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol, TypeVar
from urllib.parse import parse_qsl, unquote, urlsplit

from replay.config import Config
from replay.deliver.backends import settings
from replay.deliver.replies import (
    JSON,
    KEYS_REFUSED,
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

if TYPE_CHECKING:
    from replay.otlp.attributes import Attributes

MAX_REASON = 300
#: A page may end when its time is up, so many in a row may be empty.
MAX_EMPTY_PAGES = 1000
#: A part of a URL's path that may be a key. Sumo Logic puts its key there.
_KEY_IN_A_PATH = re.compile(r"(?=[^/]*\d)[^/]{16,}")
Query = Mapping[str, str | int | Sequence[str]]
Document = TypeVar("Document")


class Ask(Protocol):
    """A function that GETs a path below the read address, or POSTs a JSON `document` to it.

    It waits out throttling and outages.
    """

    def __call__(self, path: str, query: Query, document: object = None, /) -> Reply: ...


class Pace(NamedTuple):
    """A rate limit: the spans sent within any `seconds` start on at most `days` UTC days."""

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
    #: For `read`, the id of the spans' own session. For `find_traces`, the `session.id` attribute
    #: that they would have in a prompt's trace.
    session_id: str = ""


class StoredSpan(NamedTuple):
    trace_id: str
    span_id: str
    start: int | None
    tokens: int | None


class Elsewhere(NamedTuple):
    """A trace that another project holds, so that this one cannot take it."""

    trace_id: str
    holder: str


class Backend:
    title: ClassVar[str]
    #: Matches the variables that a nightly job must save.
    variables: ClassVar[str]
    project_variable: ClassVar[str]
    #: The default of `--traces`: one trace a "session", or one a "prompt".
    default_traces: ClassVar[str] = "session"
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
    #: A span that `--to otlp` has sent may take this much longer.
    plain_otlp_seconds: ClassVar[float] = 0
    #: Whether the project must be looked up even where nothing is read back.
    sends_by_project_id: ClassVar[bool] = False
    traces_a_read: ClassVar[int] = 1
    #: Advice in error messages: for a wrong address, and for a missing read address.
    address_advice: ClassVar[str] = "Check the address"
    read_advice: ClassVar[str] = "this kind of backend has none"

    project: str | None
    #: The longest silence in a request, in seconds.
    timeout: float = settings.TIMEOUT_SECONDS
    #: Settings that are needed for sending, and not set.
    missing: tuple[str, ...]
    read_url: str | None = None
    #: When the project was made, as `find_project` has seen it, where ids are given out again.
    project_birth = ""
    #: How many days back the backend lists spans. Older ones may be stored and yet not listed.
    listed_days: int | None = None
    content_type = PROTOBUF
    gzip = False
    client_files: tuple[str, str] | str | None = None

    def __init__(self, config: Config, url: str, headers: dict[str, str]) -> None:
        parts = urlsplit(url)
        if parts.username:
            login = settings.basic(unquote(parts.username), unquote(parts.password or ""))
            headers.setdefault("Authorization", login)
            url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self.url, self.headers = url, headers
        #: Headers sent only with spans, not with reads. Unlike `headers`, they are not credentials.
        self.project_headers: dict[str, str] = {}
        self.resource: dict[str, str] = {}
        self.ca_file = settings.ca_file(config)

    def __str__(self) -> str:
        return f"{self.address} ({self.project})" if self.project else self.address

    @property
    def address(self) -> str:
        """The URL to show in messages, without anything that may be a key."""
        url = urlsplit(self.url)
        path = _KEY_IN_A_PATH.sub("[REDACTED]", url.path)
        return f"{url.scheme}://{url.netloc}{path}" if self.url else "(no address)"

    def require_complete(self) -> None:
        if self.missing:
            raise UsageError(f"not set: {', '.join(self.missing)}. Nothing was sent")

    def judge(self, reply: Reply, is_read_back: bool) -> Rejection:
        """Returns the rejected part of an accepted request, or raises why it was not accepted."""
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
        """Yields notes for the user on how the spans just sent will show in the backend."""
        yield from ()

    def call_attributes(self) -> "Attributes":
        """Extra attributes that this backend needs on LLM spans, such as for their cost."""
        return {}

    def page(self, project_id: str) -> str | None:
        """The URL of the project's web page, or None if it is not known."""
        return None

    def find_project(self, ask: Ask) -> str | None:
        """Looks the project up, and returns its id, or None if it is not listed.

        Only for a backend with a `read_url`. It also sets `project_birth` where ids are reused, and
        `project_headers` where a request names the project by its id.
        """
        raise NotImplementedError

    def make_project(self, ask: Ask) -> bool:
        """Creates the project. Returns False if only sending a first span can create it."""
        return False

    def read(
        self, ask: Ask, project_id: str, traces: Sequence[Wanted]
    ) -> Sequence[StoredSpan | Elsewhere]:
        """Returns the spans that the project has of these traces.

        A wanted span that is not returned is absent. Where it is cheap to tell, it also returns
        wanted spans that stand in another trace. Raises `Busy` for an answer that may be
        incomplete, and `Denied` for one that is not understood.
        """
        raise NotImplementedError

    def find_traces(self, ask: Ask, project_id: str, stray: Wanted) -> set[str]:
        """The traces that may hold these spans of one session, whatever their ids."""
        raise NotImplementedError

    def decoded(self, reply: Reply, kind: type[Document]) -> Document:
        import msgspec

        if reply.status != 200:
            raise self.denial(reply)
        try:
            return msgspec.json.decode(reply.body, type=kind, strict=False)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise self.unknown(reply) from None

    def pages(
        self, page: Callable[[Query], tuple[list[Document], str | None]], parameter: str
    ) -> Iterator[list[Document]]:
        """Yields each page of a list, following its cursors.

        `page` takes the query parameters that select a page, and returns its items and the next
        cursor. `parameter` is the cursor's name in the query.
        """
        items, cursor = page({})
        seen, empty_pages = set(), 0
        yield items
        while cursor:
            if cursor in seen or empty_pages > MAX_EMPTY_PAGES:
                raise Busy("a list did not end")
            seen.add(cursor)
            items, cursor = page({parameter: cursor})
            empty_pages = 0 if items else empty_pages + 1
            yield items

    def unknown(self, reply: Reply) -> Denied:
        """The error for a reply that is not in this backend's format."""
        kind = self.quoted(reply.content_type) or "no content type"
        guess = ". Is it a login page, or a wrong address? " + self.address_advice
        return Denied(
            f"the reply is not {self.title}'s (HTTP {reply.status}, {kind})"
            + guess * reply.is_web_page
        )

    def denial(self, reply: Reply) -> Denied:
        said = self.complaint(reply)
        if 300 <= reply.status < 400:
            return Denied(f"{said}: a redirect is never followed. Check the address")
        if reply.status in (401, 403):
            return (BadKeys if reply.status == 401 else Denied)(f"{KEYS_REFUSED} ({said})")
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
        """Parses an OTLP export response for what it rejects. None if the body is not one."""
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
        """Describes a failed reply in one line: its status, and the message in its body.

        A protobuf `google.rpc.Status` is mostly its message, so its printable part will do.
        """
        text = "" if reply.is_web_page else reply.body[:65536].decode(errors="ignore")
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            document = json.loads(text)
            text = str(document["message" if "message" in document else "detail"])
        return f"HTTP {reply.status} {self.quoted(text)}".rstrip()

    def quoted(self, text: str) -> str:
        """The backend's text as one short line, with our keys redacted in case it echoes them."""
        url = urlsplit(self.url)
        keys = [*self.headers.values(), url.query, *(value for _, value in parse_qsl(url.query))]
        for login in [key.removeprefix("Basic ") for key in keys if key.startswith("Basic ")]:
            with suppress(ValueError):
                keys += base64.b64decode(login).decode().split(":", 1)
        for key in (*keys, *_KEY_IN_A_PATH.findall(url.path)):
            for secret in (key, key.rpartition(" ")[2]):
                text = text.replace(secret, "[REDACTED]") if len(secret) > 3 else text
        printable = "".join(c if c.isprintable() else " " for c in text[: 10 * MAX_REASON])
        return " ".join(printable.split())[:MAX_REASON]


def milliseconds(moment: datetime) -> int:
    """Converts to epoch milliseconds. A time with no zone is a database's, and so in UTC."""
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)


def project_resource(config: Config) -> dict[str, str]:
    """Resource attributes that name the project, under each key that a backend may look for."""
    project = config.get("FI_PROJECT_NAME")
    keys = ("project_name", "openinference.project.name")
    return {**(dict.fromkeys(keys, project) if project else {}), "project_type": "observe"}
