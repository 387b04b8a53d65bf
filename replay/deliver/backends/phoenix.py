"""Arize Phoenix. It queues what it accepts, keeps a span's first copy, and prices calls itself."""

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

PAGE_ROWS = 1000
Item = TypeVar("Item")


class _Page(Struct, Generic[Item]):
    data: list[Item]
    next_cursor: str | None


class _Project(Struct):
    name: str
    id: str = ""


class _Context(Struct):
    trace_id: str
    span_id: str


class _Span(Struct):
    context: _Context
    start_time: datetime
    attributes: dict[str, Any] = {}


class _Trace(Struct):
    project: _Project


class _Holders(Struct):
    data: dict[str, _Trace | None]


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
            yield "Its pages show the last 7 days, until you widen their date range."

    def page(self, project_id: str) -> str:
        return f"{self.read_url}/projects/{quote(project_id, '=')}/sessions"

    def find_project(self, ask: Ask) -> str | None:
        """From the list, as a name with a slash in it cannot be part of a path."""
        projects = self._all(ask, "/v1/projects", {"limit": 100}, _Page[_Project])
        return next((project.id for project in projects if project.name == self.project), None)

    def make_project(self, ask: Ask) -> bool:
        if (reply := ask("/v1/projects", {}, {"name": self.project})).status not in (200, 409):
            raise self.denial(reply)
        return True

    def read(
        self, ask: Ask, project_id: str, traces: Sequence[Wanted]
    ) -> Sequence[StoredSpan | Elsewhere]:
        asked = [trace.trace_id for trace in traces]
        spans = self._spans(ask, project_id, "trace_id", asked)
        absent = sorted(set(asked) - {span.trace_id for span in spans})
        return [*spans, *self._elsewhere(ask, absent)]

    def find_traces(self, ask: Ask, project_id: str, stray: Wanted) -> set[str]:
        ids = stray.span_ids
        parts = (ids[first : first + 100] for first in range(0, len(ids), 100))
        return {s.trace_id for some in parts for s in self._spans(ask, project_id, "span_id", some)}

    def _spans(self, ask: Ask, project_id: str, key: str, ids: list[str]) -> list[StoredSpan]:
        path, spans = f"/v1/projects/{quote(project_id, '')}/spans", []
        for span in self._all(ask, path, {key: ids, "limit": PAGE_ROWS}, _Page[_Span]):
            if getattr(span.context, key) not in ids:
                raise Denied("the list of spans ignored its filter. Upgrade Phoenix")
            where = span.context.trace_id, span.context.span_id, milliseconds(span.start_time)
            spans.append(StoredSpan(*where, span.attributes.get("gen_ai.usage.total_tokens")))
        return spans

    def _elsewhere(self, ask: Ask, traces: list[str]) -> Iterator[Elsewhere]:
        """A trace of another project reads as empty here, and would swallow what it is sent."""
        if not traces:
            return
        asked = (f't{id_}:getTraceByOtelId(traceId:"{id_}"){{project{{name}}}}' for id_ in traces)
        reply = ask("/graphql", {}, {"query": f"{{{' '.join(asked)}}}"})
        for alias, trace in self.decoded(reply, _Holders).data.items():
            if trace and trace.project.name != self.project:
                yield Elsewhere(alias[1:], f"project {self.quoted(trace.project.name)}")

    def _all(self, ask: Ask, path: str, query: Query, kind: type[_Page[Item]]) -> Iterator[Item]:
        def page(more: Query) -> tuple[list[Item], str | None]:
            found = self.decoded(ask(path, {**query, **more}), kind)
            return found.data, found.next_cursor

        return (item for items in self.pages(page, "cursor") for item in items)


BACKEND = Phoenix
