"""Langfuse 3 and 4, hosted or self-hosted. It counts every copy, and allows few reads."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit

from msgspec import Struct, field

from replay.config import Config
from replay.deliver.backends import settings
from replay.deliver.backends.base import (
    Ask,
    Backend,
    Query,
    Rejection,
    StoredSpan,
    Wanted,
    milliseconds,
)
from replay.deliver.replies import Denied, Reply

if TYPE_CHECKING:
    from replay.otlp.attributes import Attributes

#: More traces than this are looked for by their time: the lowest plan allows 30 reads a minute.
MAX_READS_BY_ID = 8
#: Widens a search by time, as another machine may have dated a span a little differently.
MARGIN_MS = 3_600_000
_KEYS = ("LANGFUSE_PUBLIC_KEY", "LANGFUSE_SECRET_KEY")


class _Project(Struct):
    id: str


class _Projects(Struct):
    data: list[_Project]


class _Observation(Struct, rename="camel"):
    id: str
    trace_id: str | None = None
    start_time: datetime | None = None
    usage_details: dict[str, int | None] | None = None


class _Meta(Struct, rename="camel"):
    cursor: str | None = None
    total_pages: int | None = None


class _Page(Struct):
    data: list[_Observation]
    meta: _Meta = field(default_factory=_Meta)


class _OlderVersion(Denied):
    """The server is an older version, which cannot list spans by cursor."""


class Langfuse(Backend):
    title = "Langfuse"
    variables = r"LANGFUSE_((PUBLIC|SECRET)_KEY|BASE_URL|HOST|TRACING_ENVIRONMENT)"
    project_variable = "LANGFUSE_PUBLIC_KEY"
    default_traces = "prompt"
    storing_seconds = 60
    #: `--to otlp` lacks the header that names the ingestion version, so its spans show later.
    plain_otlp_seconds = 15 * 60
    traces_a_read = 1000
    address_advice = "LANGFUSE_BASE_URL is the address of its pages, as https://cloud.langfuse.com"

    def __init__(self, config: Config) -> None:
        variable = "LANGFUSE_BASE_URL" if config.get("LANGFUSE_BASE_URL") else "LANGFUSE_HOST"
        base = settings.base_url(config, variable, "/v1/traces", "/api/public/otel")
        public, secret = (settings.key(config, name) for name in _KEYS)
        headers = {"Authorization": settings.basic(public, secret)}
        super().__init__(config, base and f"{base}/api/public/otel/v1/traces", headers)
        self.project_headers = {"x-langfuse-ingestion-version": "4"}
        self.read_url = self.url.removesuffix("/otel/v1/traces")
        # Only the keys say which project it is, and no file of ours may hold one.
        self.project = public and f"keys {hashlib.sha256(public.encode()).hexdigest()[:8]}"
        if environment := config.get("LANGFUSE_TRACING_ENVIRONMENT"):
            self.resource = {"langfuse.environment": environment}
        needed = {**dict(zip(_KEYS, (public, secret), strict=True)), "LANGFUSE_BASE_URL": base}
        self.missing = tuple(name for name, value in needed.items() if not value)
        if (urlsplit(base).hostname or "").endswith(".langfuse.com"):
            self.listed_days = 30  # on the lowest plan
        self._has_cursors = True

    def judge_success(self, reply: Reply) -> Rejection:
        """Accepts a reply that describes a queued job, or an OTLP response.

        Langfuse gives the latter if the request had no spans.
        """
        with suppress(ValueError, TypeError, RecursionError):
            if {"name", "data"} <= dict(json.loads(reply.body)).keys():
                return Rejection()
        if (rejection := self.otlp_answer(reply)) is None:
            raise self.not_otlp(reply)
        return rejection

    def call_attributes(self) -> "Attributes":
        import polars as pl

        return {"gen_ai.usage.cost": pl.when(pl.col("cost") > 0).then("cost")}

    def page(self, project_id: str) -> str:
        base = self.url.removesuffix("/api/public/otel/v1/traces")
        return f"{base}/project/{quote(project_id, '')}/sessions"

    def find_project(self, ask: Ask) -> str | None:
        if not (projects := self.decoded(ask("/projects", {}), _Projects).data):
            raise Denied("these keys are of no project")
        return projects[0].id

    def read(self, ask: Ask, project_id: str, traces: Sequence[Wanted]) -> Sequence[StoredSpan]:
        if len(traces) > MAX_READS_BY_ID:
            with suppress(Denied):
                if (spans := self._by_time(ask, traces)) is not None:
                    return spans
        return [span for trace in traces for span in self._by_id(ask, trace.trace_id)]

    def find_traces(self, ask: Ask, project_id: str, stray: Wanted) -> set[str]:
        """Searches the stray's time range for traces that hold its spans or its session's.

        A prompt's trace id ends with the first 16 digits of its session's trace id.
        """
        spans = itertools.chain.from_iterable(self._listing(ask, _during([stray])))
        own, ids = stray.trace_id[:16], set(stray.span_ids)
        return {s.trace_id for s in spans if s.span_id in ids or s.trace_id.endswith(own)}

    def _by_id(self, ask: Ask, trace_id: str) -> list[StoredSpan]:
        pages = self._listing(ask, {"traceId": trace_id})
        return [
            span._replace(trace_id=span.trace_id or trace_id) for page in pages for span in page
        ]

    def _by_time(self, ask: Ask, traces: Sequence[Wanted]) -> list[StoredSpan] | None:
        """Reads many traces with one listing of their time range, or None to read them by id.

        It is None if unrelated spans make reading by id cheaper, or if a spot check finds a trace
        that the listing did not show.
        """
        ids = {id_ for trace in traces for id_ in (trace.trace_id, *trace.span_ids)}
        spans = []
        for number, page in enumerate(self._listing(ask, _during(traces))):
            spans += [span for span in page if span.trace_id in ids or span.span_id in ids]
            if number >= len(traces):
                return None
        listed = {span.trace_id for span in spans}
        unseen = (trace for trace in traces if trace.trace_id not in listed)
        sample = min(
            unseen, key=lambda t: (t.trace_id[:16] not in t.span_ids, t.first), default=None
        )
        return None if sample and self._by_id(ask, sample.trace_id) else spans

    def _listing(self, ask: Ask, query: Query) -> Iterator[list[StoredSpan]]:
        """Yields the matching spans a page at a time, by cursor or else by page number.

        No one request works on both Langfuse 3 and 4.
        """

        def by_cursor(more: Query) -> tuple[list[StoredSpan], str | None]:
            reply = ask(
                "/v2/observations", {**query, "fields": "core,usage", "limit": 1000, **more}
            )
            if reply.status == 404 and not more:
                raise _OlderVersion
            page = self.decoded(reply, _Page)
            return [*map(_stored, page.data)], page.meta.cursor

        def by_number(more: Query) -> tuple[list[StoredSpan], str | None]:
            reply = ask("/observations", asked := {**query, "limit": 100, "page": 1, **more})
            page, number = self.decoded(reply, _Page), int(str(asked["page"]))
            if page.meta.total_pages is None:
                raise Denied("the list of spans did not say how many pages it has")
            following = str(number + 1) if number < page.meta.total_pages else None
            return [*map(_stored, page.data)], following

        try:
            if self._has_cursors:
                yield from self.pages(by_cursor, "cursor")
                return
        except _OlderVersion:
            self._has_cursors = False
        yield from self.pages(by_number, "page")


def _during(traces: Sequence[Wanted]) -> Query:
    first, last = min(trace.first for trace in traces), max(trace.last for trace in traces)
    ends = {"fromStartTime": max(first - MARGIN_MS, 0), "toStartTime": last + MARGIN_MS}
    return {name: f"{datetime.fromtimestamp(ms // 1000, UTC):%FT%TZ}" for name, ms in ends.items()}


def _stored(found: _Observation) -> StoredSpan:
    start = milliseconds(found.start_time) if found.start_time else None
    return StoredSpan(
        found.trace_id or "", found.id, start, (found.usage_details or {}).get("total")
    )


BACKEND = Langfuse
