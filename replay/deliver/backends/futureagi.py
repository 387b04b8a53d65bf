"""Future AGI, hosted or self-hosted. Its totals add up every delivery, and it can be read back."""

import itertools
import json
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import quote

from replay.config import Config
from replay.deliver.backends import settings
from replay.deliver.backends.base import (
    MAX_EMPTY_PAGES,
    Ask,
    Backend,
    Pace,
    Rejection,
    StoredSpan,
    Wanted,
    milliseconds,
    project_resource,
)
from replay.deliver.replies import Busy, Denied, Reply
from replay.selection import DAY_MS

HOSTED = "https://api.futureagi.com"
HOSTED_PAGES = "https://app.futureagi.com/dashboard/observe"
PAGE_ROWS = 500
#: A filter takes 64 values, and one is for defeating a cache.
FILTER_VALUES = 63
_KEYS = {"X-Api-Key": "FI_API_KEY", "X-Secret-Key": "FI_SECRET_KEY"}
_ABOUT_THE_PROJECT = re.compile(r"project[_ ](name|lookup)|(resolv|creat)\w* project", re.I)


class FutureAgi(Backend):
    title = "Future AGI"
    variables = r"FI_\w+"
    project_variable = "FI_PROJECT_NAME"
    #: It bills a trace once only if no request mixes it with another.
    one_trace_a_request = True
    #: It buffers all clients' spans for 5 seconds, and its store drops a whole buffer, already
    #: acknowledged, that touches more than 100 days. We stay within a quarter of that.
    pace = Pace(days=25, seconds=6.1)
    has_live_extension = True
    traces_a_read = FILTER_VALUES
    address_advice = (
        "Self-hosted Future AGI needs both FI_BASE_URL=http://HOST:8000 and"
        " FI_OTLP_ENDPOINT=http://HOST:4318/v1/traces"
    )
    read_advice = "set FI_BASE_URL"

    def __init__(self, config: Config) -> None:
        endpoint = settings.url(config, "FI_OTLP_ENDPOINT")
        # Keys meant for another host must never reach the hosted service, even to read.
        base = (settings.url(config, "FI_BASE_URL") or ("" if endpoint else HOSTED)).rstrip("/")
        headers = {header: settings.key(config, variable) for header, variable in _KEYS.items()}
        super().__init__(config, endpoint or f"{base}/tracer/v1/traces", headers)
        self.read_url = f"{base}/tracer" if base else None
        self.project, self.resource = config.get(self.project_variable), project_resource(config)
        self.missing = tuple(v for v in (*_KEYS.values(), "FI_PROJECT_NAME") if not config.get(v))
        self.timeout = settings.timeout(config, "FI_OTLP_TIMEOUT_MS")
        #: Until the server says that it knows of none.
        self._has_cursors = True

    def judge(self, reply: Reply, is_read_back: bool) -> Rejection:
        if reply.status == 429 and reply.retry_after is None:
            raise Denied(f"the quota is used up, or usage is paused ({self.complaint(reply)})")
        if reply.status == 400 and _ABOUT_THE_PROJECT.search(self.complaint(reply)):
            raise self.denial(reply)
        return super().judge(reply, is_read_back)

    def judge_success(self, reply: Reply) -> Rejection:
        if reply.status != 200 or (rejection := self.otlp_answer(reply)) is None:
            raise self.not_otlp(reply)
        return rejection

    def advice(self, oldest_age_days: float, is_first_upload: bool) -> Iterator[str]:
        if is_first_upload:
            yield (
                "Future AGI's trace and session lists will show 0 tokens, as they read roots alone."
                " Open a trace, a session or a user for its totals."
            )
        if oldest_age_days > 30:
            yield "Future AGI's lists hide what is over 30 days old, until you widen their dates."

    def page(self, project_id: str) -> str | None:
        """The URL of the project's web page, for the hosted service only.

        A self-hosted server has its pages at a third address, which no variable names.
        """
        is_hosted = self.read_url == f"{HOSTED}/tracer"
        return f"{HOSTED_PAGES}/{quote(project_id, '')}" if is_hosted else None

    def find_project(self, ask: Ask) -> str | None:
        reply = ask("/project/list_project_ids/", {})
        try:
            ids = [
                str(project["id"])
                for project in self._result(reply)["projects"]
                if project["name"] == self.project
                and project.get("trace_type", "observe") == "observe"
            ]
        except (KeyError, TypeError):
            raise self.unknown(reply) from None
        return min(ids, default=None)

    def read(self, ask: Ask, project_id: str, traces: Sequence[Wanted]) -> list[StoredSpan]:
        spans, is_whole = self._list(ask, query := _Query(project_id, traces))
        if is_whole:
            return spans
        if half := len(traces) // 2:
            halves = traces[:half], traces[half:]
            return [span for some in halves for span in self.read(ask, project_id, some)]
        return self._with_hidden_spans(ask, query, spans)

    def find_traces(self, ask: Ask, project_id: str, stray: Wanted) -> set[str]:
        spans, _ = self._list(ask, _Query(project_id, [stray], session_id=stray.session_id))
        return {span.trace_id for span in spans}

    def _list(self, ask: Ask, query: "_Query") -> tuple[list[StoredSpan], bool]:
        """Lists the spans that match the query, and says whether the list is surely complete."""
        if self._has_cursors:
            try:
                if (spans := self._by_cursor(ask, query)) is not None:
                    return spans, True
            except _NoCursors:
                self._has_cursors = False
        return self._by_page_number(ask, query)

    def _by_cursor(self, ask: Ask, query: "_Query") -> list[StoredSpan] | None:
        """Lists spans by following cursors. None if the server answers with a numbered page.

        A page may be short or empty anywhere, and only `has_more` marks the last.
        """
        first = query.parameters() | {"cursor_mode": "true"}
        parameters, spans, empty_pages = first, [], 0
        while empty_pages < MAX_EMPTY_PAGES:
            rows, metadata = self._page(ask, query, parameters)
            if parameters is first and not metadata.keys() & {"has_more", "next_cursor"}:
                return None
            has_more, cursor = metadata.get("has_more"), metadata.get("next_cursor", False)
            spans += rows
            if has_more is False and cursor is None:
                return spans
            if not (has_more and isinstance(cursor, str)) or cursor == parameters.get("cursor"):
                raise Busy("the list of spans did not say where it goes on")
            parameters, empty_pages = first | {"cursor": cursor}, 0 if rows else empty_pages + 1
        raise Busy("the list of spans did not end")

    def _by_page_number(self, ask: Ask, query: "_Query") -> tuple[list[StoredSpan], bool]:
        """Lists spans by page number, and says whether the list is surely complete.

        The server cuts page n from the first n + 2 pages of stored copies, so duplicates can hide
        spans.
        """
        spans: dict[str, StoredSpan] = {}
        for number in itertools.count():
            rows, metadata = self._page(ask, query, query.parameters() | {"page_number": number})
            known = len(spans)
            spans |= {span.span_id: span for span in rows}
            if len(rows) < PAGE_ROWS or len(spans) == known:
                break
        copies = metadata.get("total_rows")
        if not isinstance(copies, int) or metadata.get("total_rows_is_lower_bound"):
            raise Denied("the list of spans has neither a cursor nor a total")
        if len(rows) == PAGE_ROWS or copies < len(spans):
            raise Busy("the list of spans did not agree with its total")
        return [*spans.values()], copies <= (number + 2) * PAGE_ROWS

    def _with_hidden_spans(
        self, ask: Ask, query: "_Query", listed: list[StoredSpan]
    ) -> list[StoredSpan]:
        """Completes one trace's list by asking by id for the spans that it did not show.

        This ends, as each answer is either complete or shows at least one of them.
        """
        spans = {span.span_id: span for span in listed}
        unseen = [span_id for span_id in query.traces[0].span_ids if span_id not in spans]
        while unseen:
            asked, unseen = unseen[:FILTER_VALUES], unseen[FILTER_VALUES:]
            rows, is_whole = self._by_page_number(ask, query._replace(span_ids=asked))
            spans |= {span.span_id: span for span in rows}
            if not is_whole:
                if spans.keys().isdisjoint(asked):
                    raise Busy("the list of spans counted some that it did not show")
                unseen += [span_id for span_id in asked if span_id not in spans]
        return [*spans.values()]

    def _page(
        self, ask: Ask, query: "_Query", parameters: Mapping[str, str | int]
    ) -> tuple[list[StoredSpan], dict[str, Any]]:
        reply = ask("/observation-span/list_spans_observe/", parameters)
        try:
            result = self._result(reply)
            rows, metadata = [_stored(row) for row in result["table"]], dict(result["metadata"])
        except (KeyError, TypeError, ValueError, AttributeError):
            raise self.unknown(reply) from None
        asked = {trace.trace_id for trace in query.traces}
        if not (query.session_id or {span.trace_id for span in rows} <= asked):
            raise Denied("the list of spans ignored its filter")
        if _is_degraded(result | metadata):
            raise Busy("the list of spans was incomplete")
        return rows, metadata

    def _result(self, reply: Reply) -> Any:
        if reply.status not in (200, 400):
            raise self.denial(reply)
        try:
            document = dict(json.loads(reply.body))
        except (ValueError, TypeError, RecursionError):
            raise self.unknown(reply) from None
        if reply.status == 200:
            return document["result"]
        if document.get("code") == "cursor_unsupported" or document.get("attr") == "cursor_mode":
            raise _NoCursors(f"cursors were refused ({self.complaint(reply)})")
        if document.get("attr") not in (None, "cursor") or not document.keys() & {"code", "status"}:
            raise self.denial(reply)
        raise Busy(self.complaint(reply))  # it has no other status for its own failures


class _NoCursors(Denied):
    """The server is an older version, which numbers its pages and has no cursors."""


class _Query(NamedTuple):
    project_id: str
    traces: Sequence[Wanted]
    span_ids: Sequence[str] = ()
    #: Takes the place of the traces' ids.
    session_id: str = ""

    def parameters(self) -> dict[str, str | int]:
        """Builds the query parameters for listing these spans.

        The filter includes a new random id each time, so that the total never comes from a cache.
        """
        column, kind = "trace_id", "SYSTEM_METRIC"
        ids = [str(uuid.UUID(trace.trace_id)) for trace in self.traces]
        if self.session_id:
            column, kind, ids = "session.id", "SPAN_ATTRIBUTE", [self.session_id]
        filters = [
            _filter("created_at", "datetime", "between", self._window()),
            _filter(column, "text", "in", [*ids, str(uuid.uuid4())], col_type=kind),
        ]
        if self.span_ids:
            filters.append(_filter("span_id", "text", "in", self.span_ids, col_type=kind))
        text = json.dumps(filters, separators=(",", ":"))
        return {"project_id": self.project_id, "page_size": PAGE_ROWS, "filters": text}

    def _window(self) -> list[str]:
        """The start and end of the query's time filter, as ISO timestamps.

        It leaves room for a root that another machine dated differently. A window that begins over
        a day after a span arrived misses it, so for spans that a wrong clock dated in the future it
        begins at the epoch.
        """
        first = min(trace.first for trace in self.traces)
        first = max(first - 7 * DAY_MS, 0) if first < time.time() * 1000 else 0
        last = max(trace.last for trace in self.traces) + DAY_MS
        return [f"{datetime.fromtimestamp(ms // 1000, UTC):%FT%T}.000Z" for ms in (first, last)]


def _filter(column: str, kind: str, op: str, values: Sequence[str], **more: str) -> object:
    settings = {"filter_type": kind, "filter_op": op, "filter_value": values, **more}
    return {"column_id": column, "filter_config": settings}


def _is_degraded(metadata: Mapping[str, Any]) -> bool:
    return bool(
        metadata.get("query_error_code")
        or metadata.get("query_status") == "degraded"
        or False in map(metadata.get, ("query_complete", "query_exact", "ordering_exact"))
    )


def _stored(row: Mapping[str, Any]) -> StoredSpan:
    moment, tokens = datetime.fromisoformat(row["start_time"]), row.get("total_tokens")
    return StoredSpan(
        row["trace_id"].replace("-", "").lower(),
        row["span_id"].lower(),
        milliseconds(moment),
        tokens if isinstance(tokens, int) else None,
    )


BACKEND = FutureAgi
