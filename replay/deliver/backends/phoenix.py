"""Arize Phoenix. It queues what it accepts, keeps a span's first copy, and prices calls itself."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, Generic, TypeVar
from urllib.parse import quote

from msgspec import Struct

from replay.config import Config
from replay.deliver.backends import settings
from replay.deliver.backends.base import (
    Ask,
    Backend,
    Elsewhere,
    Query,
    Rejection,
    StoredSpan,
    Wanted,
    milliseconds,
)
from replay.deliver.replies import Busy, Denied, Reply

#: The most that it gives at once.
PAGE_ROWS = 1000
_WHERE = "{traceId project{name}}"
Item = TypeVar("Item")


class _Context(Struct):
    trace_id: str
    span_id: str


class _Span(Struct):
    context: _Context
    start_time: datetime
    attributes: dict[str, Any] = {}


class _Page(Struct):
    data: list[_Span]
    next_cursor: str | None


class _Project(Struct, rename="camel"):
    name: str
    id: str = ""
    created_at: str = ""


class _Projects(Struct):
    data: list[_Project]


class _Trace(Struct, rename="camel"):
    trace_id: str
    project: _Project


class _Placed(Struct):
    trace: _Trace


class _Edge(Struct):
    node: _Trace


class _PageInfo(Struct, rename="camel"):
    has_next_page: bool
    end_cursor: str | None


class _Traces(Struct, rename="camel"):
    edges: list[_Edge]
    page_info: _PageInfo


class _Session(Struct):
    traces: _Traces


class _Answer(Struct, Generic[Item]):
    data: dict[str, Item | None]
    errors: list[object] = []


class Phoenix(Backend):
    title = "Phoenix"
    variables = r"PHOENIX_(COLLECTOR_ENDPOINT|PROJECT(_NAME)?|API_KEY|CLIENT_HEADERS)"
    project_variable = "PHOENIX_PROJECT_NAME"
    default_traces = "prompt"
    #: Its queue holds 20,000 spans, and takes a request whole or not at all.
    max_request_bytes = 1_000_000
    #: As many as one GraphQL request may name.
    traces_a_read = 50
    address_advice = "PHOENIX_COLLECTOR_ENDPOINT is the address of its pages, as http://HOST:6006"

    def __init__(self, config: Config) -> None:
        base = settings.base_url(config, "PHOENIX_COLLECTOR_ENDPOINT", "/v1/traces")
        headers = settings.headers(config, "PHOENIX_CLIENT_HEADERS")
        key = settings.key(config, "PHOENIX_API_KEY")
        if key and "authorization" not in map(str.lower, headers):
            headers["Authorization"] = f"Bearer {key}"
        super().__init__(config, base and f"{base}/v1/traces", headers)
        self.read_url = self.url.removesuffix("/v1/traces")
        name = config.get("PHOENIX_PROJECT") or config.get(self.project_variable) or "default"
        self.project, self.resource = name, {"openinference.project.name": name}
        self.missing = () if base else ("PHOENIX_COLLECTOR_ENDPOINT",)

    def judge(self, reply: Reply, is_read_back: bool) -> Rejection:
        if reply.status == 503:  # its queue is full, and a second copy would do no harm
            raise Busy(self.complaint(reply), reply.retry_after)
        return super().judge(reply, is_read_back)

    def advice(self, oldest_age_days: float, is_first_upload: bool) -> Iterator[str]:
        if is_first_upload:
            yield (
                "Phoenix prices calls by its own table, and shows $0 for a model that it does not"
                " know. `replay report` has the cost that the agent recorded."
            )
        if oldest_age_days > 7:
            yield "Phoenix's pages show the last 7 days, until you widen their date range."

    def page(self, project_id: str) -> str:
        return f"{self.read_url}/projects/{quote(project_id, '=')}/sessions"

    def find_project(self, ask: Ask) -> str | None:
        """Returns the project's id, or None, and notes when the project was made.

        A deleted project's id is given out again, and only GraphQL tells the time.
        """
        self.decoded(ask("/v1/projects", {"limit": 1}), _Projects)  # post nothing to another server
        name = json.dumps(self.project, ensure_ascii=False)
        asked = f"getProjectByName(name:{name}){{id name createdAt}}"
        [project] = self._graphql(ask, [asked], _Answer[_Project])
        self.project_birth = project.created_at if project else ""
        return project.id if project else None

    def make_project(self, ask: Ask) -> bool:
        if (reply := ask("/v1/projects", {}, {"name": self.project})).status not in (200, 409):
            raise self.denial(reply)
        return True

    def read(
        self, ask: Ask, project_id: str, traces: Sequence[Wanted]
    ) -> Sequence[StoredSpan | Elsewhere]:
        """Returns the traces' stored spans, and marks those that another project holds.

        Ids are global in Phoenix: another project's trace reads as empty, and swallows what it is
        sent. So a trace that is not listed is looked up by its id, and by its first span's.
        """
        spans = self._spans(ask, project_id, [trace.trace_id for trace in traces])
        listed = {span.trace_id for span in spans}
        absent = [trace for trace in traces if trace.trace_id not in listed]
        by_trace = [f'getTraceByOtelId(traceId:"{t.trace_id}"){_WHERE}' for t in absent]
        by_span = [f'getSpanByOtelId(spanId:"{t.span_ids[0]}"){{trace{_WHERE}}}' for t in absent]
        same = self._graphql(ask, by_trace, _Answer[_Trace])
        placed = self._graphql(ask, by_span, _Answer[_Placed])
        elsewhere, others = [], set()
        for wanted, trace, span in zip(absent, same, placed, strict=True):
            if holder := trace or (span.trace if span else None):
                if holder.project.name == self.project:
                    others.add(holder.trace_id)
                else:
                    name = self.quoted(holder.project.name)
                    elsewhere.append(Elsewhere(wanted.trace_id, f"project {name}"))
        return [*spans, *self._spans(ask, project_id, sorted(others - listed)), *elsewhere]

    def find_traces(self, ask: Ask, project_id: str, stray: Wanted) -> set[str]:
        def page(more: Query) -> tuple[list[_Edge], str | None]:
            which = f"first:{PAGE_ROWS},after:{json.dumps(more.get('after'))}"
            traces = f"traces({which}){{edges{{node{_WHERE}}} pageInfo{{hasNextPage endCursor}}}}"
            asked = f"getProjectSessionById(sessionId:{json.dumps(stray.session_id)}){{{traces}}}"
            [session] = self._graphql(ask, [asked], _Answer[_Session])
            if not session:
                return [], None
            info = session.traces.page_info
            return session.traces.edges, info.end_cursor if info.has_next_page else None

        found = (edge.node for edges in self.pages(page, "after") for edge in edges)
        return {trace.trace_id for trace in found if trace.project.name == self.project}

    def _spans(self, ask: Ask, project_id: str, traces: list[str]) -> list[StoredSpan]:
        def page(more: Query) -> tuple[list[_Span], str | None]:
            query: Query = {"trace_id": traces, "limit": PAGE_ROWS, **more}
            found = self.decoded(ask(f"/v1/projects/{quote(project_id, '')}/spans", query), _Page)
            if not {span.context.trace_id for span in found.data} <= {*traces}:
                raise Denied("the list of spans ignored its filter. Upgrade Phoenix")
            return found.data, found.next_cursor

        return [_stored(s) for some in self.pages(page, "cursor") for s in some] if traces else []

    def _graphql(self, ask: Ask, fields: list[str], kind: type[_Answer[Item]]) -> list[Item | None]:
        if not fields:
            return []
        query = " ".join(f"n{number}:{field}" for number, field in enumerate(fields))
        answer = self.decoded(ask("/graphql", {}, {"query": f"{{{query}}}"}), kind)
        if answer.errors:
            raise Busy(f"a query failed: {self.quoted(str(answer.errors[0]))}")
        return [answer.data.get(f"n{number}") for number in range(len(fields))]


def _stored(span: _Span) -> StoredSpan:
    where = span.context.trace_id, span.context.span_id, milliseconds(span.start_time)
    return StoredSpan(*where, span.attributes.get("gen_ai.usage.total_tokens"))


BACKEND = Phoenix
