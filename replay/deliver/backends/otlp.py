"""Any OTLP/HTTP backend, set by the standard variables. It cannot be read back."""

from collections.abc import Iterator

from replay.config import Config
from replay.deliver.backends import settings
from replay.deliver.backends.base import Backend, project_resource
from replay.deliver.replies import JSON, PROTOBUF

_PROTOCOLS = {"http/protobuf": PROTOBUF, "http/json": JSON}


class Otlp(Backend):
    title = "OTLP"
    variables = r"OTEL_EXPORTER_OTLP_\w+|OTEL_RESOURCE_ATTRIBUTES"
    project_variable = "FI_PROJECT_NAME"
    keeps_projects_apart = False
    shares_omp_variables = True

    def __init__(self, config: Config) -> None:
        def variable(setting: str) -> str:
            specific = f"OTEL_EXPORTER_OTLP_TRACES_{setting}"
            return specific if config.get(specific) else f"OTEL_EXPORTER_OTLP_{setting}"

        url = settings.url(config, variable("ENDPOINT")) or ""
        if url and "TRACES" not in variable("ENDPOINT"):
            url = f"{url.rstrip('/')}/v1/traces"
        super().__init__(config, url, settings.headers(config, variable("HEADERS")))
        self.missing = () if url else ("OTEL_EXPORTER_OTLP_ENDPOINT",)
        resource = project_resource(config) | settings.pairs(config, "OTEL_RESOURCE_ATTRIBUTES")
        self.resource = resource
        self.project = resource.get("openinference.project.name") or resource.get("project_name")
        self.timeout = settings.timeout(config, variable("TIMEOUT"))
        self.content_type = _PROTOCOLS[settings.choice(config, variable("PROTOCOL"), *_PROTOCOLS)]
        self.gzip = settings.choice(config, variable("COMPRESSION"), "none", "gzip") == "gzip"
        self.ca_file = settings.ca_file(config, variable("CERTIFICATE"))
        certificate = settings.file(config, variable("CLIENT_CERTIFICATE"))
        key = settings.file(config, variable("CLIENT_KEY"))
        self.client_files = (certificate, key) if certificate and key else certificate

    def advice(self, oldest_age_days: float, is_first_upload: bool) -> Iterator[str]:
        if oldest_age_days > 1:
            yield (
                "Some of these spans are over a day old. Datadog, Logfire, Sumo Logic and hosted"
                " LangSmith drop such spans, and may still answer with a success."
            )


BACKEND = Otlp
