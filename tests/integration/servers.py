"""Real Phoenix and real MLflow on loopback, and what each says by itself that it holds."""

import json
import os
import signal
import subprocess
from contextlib import suppress

import requests

from tests.integration.tools import TOOLS, eventually, free_port


class Server:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        command, env = self.launch()
        env |= {"PATH": f"{TOOLS / self.to / 'bin'}:{os.defpath}", "HOME": str(self.folder)}
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        self._process = subprocess.Popen(
            command, env=env, cwd=self.folder, process_group=0, **quiet
        )
        eventually(self._answers, 240)

    def stop(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _answers(self):
        assert self._process.poll() is None
        with suppress(requests.ConnectionError):
            return requests.get(self.url + self.health, timeout=60).ok

    def call(self, path, document=None, method=None, **query):
        method = method or ("GET" if document is None else "POST")
        reply = requests.request(method, self.url + path, params=query, json=document, timeout=60)
        reply.raise_for_status()
        return reply.content and reply.json()


class Phoenix(Server):
    to, health = "phoenix", "/healthz"

    def launch(self):
        return ["phoenix", "serve"], {
            "PHOENIX_WORKING_DIR": str(self.folder),
            "PHOENIX_HOST": "127.0.0.1",
            "PHOENIX_PORT": str(self.port),
            "PHOENIX_GRPC_PORT": str(free_port()),
            "PHOENIX_TELEMETRY_ENABLED": "false",
            "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
        }

    def env(self, project):
        return {"PHOENIX_COLLECTOR_ENDPOINT": self.url, "PHOENIX_PROJECT_NAME": project}

    def otlp_env(self, project):
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "FI_PROJECT_NAME": project}

    def totals(self, project):
        """Its traces and tokens."""
        query = "query($name: String!){getProjectByName(name: $name){traceCount tokenCountTotal}}"
        found = self.call("/graphql", {"query": query, "variables": {"name": project}})["data"]
        return tuple((found["getProjectByName"] or {}).values())


class Mlflow(Server):
    to, health = "mlflow", "/health"
    experiments = "/api/2.0/mlflow/experiments"

    def launch(self):
        options = (
            f"--host 127.0.0.1 --port {self.port} --workers 1 --backend-store-uri sqlite:///db"
        )
        return ["mlflow", "server", *options.split()], {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "MLFLOW_MODEL_CATALOG_URI": "",
        }

    def env(self, project):
        return {"MLFLOW_TRACKING_URI": self.url, "MLFLOW_EXPERIMENT_NAME": project}

    def otlp_env(self, project):
        made = self.call(f"{self.experiments}/create", {"name": project})["experiment_id"]
        headers = f"x-mlflow-experiment-id={made}"
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_EXPORTER_OTLP_HEADERS": headers}

    def experiment(self, project):
        found = self.call(f"{self.experiments}/get-by-name", experiment_name=project)
        return {"experiment_id": found["experiment"]["experiment_id"]}

    def traces(self, project):
        location = {"type": "MLFLOW_EXPERIMENT", "mlflow_experiment": self.experiment(project)}
        search, traces = {"locations": [location], "max_results": 500}, []
        while True:
            found = self.call("/api/3.0/mlflow/traces/search", search)
            traces += found.get("traces", [])
            if not found.get("next_page_token"):
                return traces
            search["page_token"] = found["next_page_token"]

    def summed(self, project, key, field):
        stated = (trace["trace_metadata"].get(key, "{}") for trace in self.traces(project))
        return sum(json.loads(text).get(field, 0) for text in stated)

    def totals(self, project):
        tokens = self.summed(project, "mlflow.trace.tokenUsage", "total_tokens")
        return len(self.traces(project)), tokens
