"""MLflow's tracking server. It stores before it answers, and keeps a span's last copy."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from msgspec import Struct

from replay.config import Config
from replay.deliver.backends import settings
from replay.deliver.backends.base import Ask, Backend, Elsewhere, Query, StoredSpan, Wanted
from replay.deliver.replies import Reply
from replay.errors import ReplayError, UsageError
from replay.selection import DAY_MS

if TYPE_CHECKING:
    from replay.otlp.attributes import Attributes

_EXPERIMENTS, _TRACES = "/api/2.0/mlflow/experiments", "/api/3.0/mlflow/traces"


class _Experiment(Struct):
    experiment_id: str
    lifecycle_stage: str = "active"
    creation_time: int = 0


class _Found(Struct):
    experiment: _Experiment


class _Location(Struct):
    mlflow_experiment: _Experiment


class _Info(Struct):
    trace_id: str
    trace_location: _Location


class _Attribute(Struct):
    key: str
    value: dict[str, Any] = {}


class _Span(Struct):
    span_id: bytes
    start_time_unix_nano: int
    attributes: list[_Attribute] = []


class _Trace(Struct):
    trace_info: _Info
    spans: list[_Span] = []


class _Batch(Struct):
    traces: list[_Trace] = []


class _Search(Struct):
    traces: list[_Info] = []
    next_page_token: str | None = None


class Mlflow(Backend):
    title = "MLflow"
    variables = r"MLFLOW_(TRACKING_\w+|EXPERIMENT_(NAME|ID)|WORKSPACE)"
    project_variable = "MLFLOW_EXPERIMENT_NAME"
    default_traces = "prompt"
    #: It stores about 1,000 spans a second, and refuses a request of over 10,000.
    max_request_bytes = 1_000_000
    sends_by_project_id = True
    #: Some of its web servers refuse an address of over 4 kB.
    traces_a_read = 50
    address_advice = "MLFLOW_TRACKING_URI is the address of an MLflow 3 server, as http://HOST:5000"

    def __init__(self, config: Config) -> None:
        base = settings.base_url(config, "MLFLOW_TRACKING_URI", "/v1/traces")
        super().__init__(config, base and f"{base}/v1/traces", _headers(config))
        self.read_url = self.url.removesuffix("/v1/traces")
        self._name, self._id = config.get(self.project_variable), config.get("MLFLOW_EXPERIMENT_ID")
        self.project = self._name or (self._id and f"experiment {self._id}")
        needed = {"MLFLOW_TRACKING_URI": base, self.project_variable: self.project}
        self.missing = tuple(variable for variable, value in needed.items() if not value)
        self.ca_file = settings.ca_file(config, "MLFLOW_TRACKING_SERVER_CERT_PATH")
        self.client_files = settings.file(config, "MLFLOW_TRACKING_CLIENT_CERT_PATH")

    def call_attributes(self) -> "Attributes":
        import polars as pl

        cost, output = pl.col("cost"), pl.col("cost_output").fill_null(0)
        parts = pl.struct(input_cost=(cost - output).clip(0), output_cost=output, total_cost=cost)
        return {"mlflow.llm.cost": pl.when(cost > 0).then(parts.struct.json_encode())}

    def page(self, project_id: str) -> str:
        return f"{self.read_url}/#/experiments/{quote(project_id, '')}/traces"

    def find_project(self, ask: Ask) -> str | None:
        if self._name:
            reply = ask(f"{_EXPERIMENTS}/get-by-name", {"experiment_name": self._name})
        else:
            reply = ask(f"{_EXPERIMENTS}/get", {"experiment_id": self._id or ""})
        if _says(reply, "RESOURCE_DOES_NOT_EXIST"):
            if self._name:
                return None
            raise ReplayError(f"{self}: there is no such experiment. Check MLFLOW_EXPERIMENT_ID")
        experiment = self.decoded(reply, _Found).experiment
        if experiment.lifecycle_stage != "active":  # it would still accept spans
            raise ReplayError(
                f"{self}: the experiment is deleted. Restore it with `mlflow experiments restore"
                f" -x {self.quoted(experiment.experiment_id)}`, or name another. Nothing was sent"
            )
        if self._id not in (None, experiment.experiment_id):
            raise UsageError("MLFLOW_EXPERIMENT_NAME and MLFLOW_EXPERIMENT_ID disagree. Unset one")
        self.project_birth = str(experiment.creation_time)
        self.project_headers = {"x-mlflow-experiment-id": quote(experiment.experiment_id, "")}
        return experiment.experiment_id

    def make_project(self, ask: Ask) -> bool:
        reply = ask(f"{_EXPERIMENTS}/create", {}, {"name": self._name})
        if not _says(reply, "RESOURCE_ALREADY_EXISTS"):
            self.decoded(reply, _Experiment)
        return True

    def read(
        self, ask: Ask, project_id: str, traces: Sequence[Wanted]
    ) -> Sequence[StoredSpan | Elsewhere]:
        """Returns the traces' stored spans, and marks those that another experiment holds.

        MLflow's reads cover all experiments, and one trace of another fails a whole upload request.
        A session that is not found is also looked for as a subagent in other traces.
        """
        found = self._traces(ask, project_id, [trace.trace_id for trace in traces])
        listed = {span.trace_id for span in found}
        absent = [trace for trace in traces if trace.session_id and trace.trace_id not in listed]
        hosts = self._with_subagents(ask, project_id, absent) - listed if absent else ()
        return [*found, *self._traces(ask, project_id, sorted(hosts))]

    def find_traces(self, ask: Ask, project_id: str, stray: Wanted) -> set[str]:
        of_session = f"metadata.`mlflow.trace.session` = {json.dumps(stray.session_id)}"
        return self._search(ask, project_id, of_session)

    def _traces(self, ask: Ask, project_id: str, ids: list[str]) -> list[StoredSpan | Elsewhere]:
        found: list[StoredSpan | Elsewhere] = []
        for first in range(0, len(ids), self.traces_a_read):
            some = [f"tr-{id_}" for id_ in ids[first : first + self.traces_a_read]]
            batch = self.decoded(ask(f"{_TRACES}/batchGet", {"trace_ids": some}), _Batch)
            found += [span for trace in batch.traces for span in _held(trace, project_id)]
        return found

    def _with_subagents(self, ask: Ask, project_id: str, absent: list[Wanted]) -> set[str]:
        """The ids of the traces that hold these sessions as subagents.

        Only a parent's file may show that a session is a subagent, so the backend is asked.
        """
        names = "|".join(sorted({re.sub(r"[^\w-]", ".", trace.session_id) for trace in absent}))
        first, last = min(t.first for t in absent) - DAY_MS, max(t.last for t in absent)
        return self._search(
            ask,
            project_id,
            f"trace.timestamp_ms >= {max(first, 0)} AND trace.timestamp_ms <= {last}"
            f" AND span.attributes.`replay.subagent.session.id` RLIKE '({names})'",
        )

    def _search(self, ask: Ask, project_id: str, condition: str) -> set[str]:
        location = {"type": "MLFLOW_EXPERIMENT", "mlflow_experiment": {"experiment_id": project_id}}

        def page(more: Query) -> tuple[list[_Info], str | None]:
            search = {"locations": [location], "filter": condition, "max_results": 500, **more}
            found = self.decoded(ask(f"{_TRACES}/search", {}, search), _Search)
            return found.traces, found.next_page_token

        pages = self.pages(page, "page_token")
        return {info.trace_id.removeprefix("tr-") for infos in pages for info in infos}


def _headers(config: Config) -> dict[str, str]:
    """Builds the authorization and workspace headers.

    A user name with a password wins over a token, as in MLflow's own client.
    """
    user, password = (config.get(f"MLFLOW_TRACKING_{part}") for part in ("USERNAME", "PASSWORD"))
    token = settings.key(config, "MLFLOW_TRACKING_TOKEN")
    login = settings.basic(user, password) if user and password else token and f"Bearer {token}"
    headers = {
        "Authorization": login,
        "X-MLFLOW-WORKSPACE": settings.key(config, "MLFLOW_WORKSPACE"),
    }
    return {name: value for name, value in headers.items() if value}


def _says(reply: Reply, error_code: str) -> bool:
    return reply.status in (400, 404) and f'"{error_code}"'.encode() in reply.body


def _held(trace: _Trace, experiment_id: str) -> Iterator[StoredSpan | Elsewhere]:
    trace_id = trace.trace_info.trace_id.removeprefix("tr-")
    holder = trace.trace_info.trace_location.mlflow_experiment.experiment_id
    if holder != experiment_id:
        yield Elsewhere(trace_id, f"experiment {quote(holder)}")
        return
    for span in trace.spans:
        usage = (a.value for a in span.attributes if a.key == "gen_ai.usage.total_tokens")
        tokens = str(next(usage, {}).get("int_value"))
        start = span.start_time_unix_nano // 10**6
        yield StoredSpan(
            trace_id, span.span_id.hex(), start, int(tokens) if tokens.isdecimal() else None
        )


BACKEND = Mlflow
