"""A real backend that we did not write."""

import os
import subprocess
from collections import Counter

import requests

from replay import api
from tests.integration.tools import TOOLS, eventually, free_port, running
from tests.support.machine import SAMPLES

KINDS = {"session": "AGENT", "prompt": "CHAIN", "turn": "CHAIN", "chat": "LLM", "tool": "TOOL"}


def test_phoenix_shows_the_same_tree_kinds_and_tokens(machine, tmp_path):
    port = free_port()
    env = {
        "PATH": os.defpath,
        "HOME": str(tmp_path),
        "PHOENIX_WORKING_DIR": str(tmp_path / "phoenix"),
        "PHOENIX_HOST": "127.0.0.1",
        "PHOENIX_PORT": str(port),
        "PHOENIX_GRPC_PORT": str(free_port()),
        "PHOENIX_TELEMETRY_ENABLED": "false",
        "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
    }
    url = machine.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{port}"
    ours = api.spans(SAMPLES, config=machine.config)

    def stored():
        reply = requests.get(f"{url}/v1/projects/test/spans?limit=1000", timeout=30)
        spans = reply.json()["data"] if reply.ok else []
        return len(spans) >= ours.height and sorted(spans, key=lambda span: span["id"])

    with running([TOOLS / "phoenix/bin/phoenix", "serve"], env, port, stdout=subprocess.DEVNULL):
        machine.upload(SAMPLES, "--to", "otlp")
        spans = eventually(stored)
        assert machine.upload(SAMPLES, "--to", "otlp")["requests"] == 0
        assert stored() == spans

    tree = Counter(
        (*map(s["context"].get, ("trace_id", "span_id")), s["parent_id"], s["span_kind"])
        for s in spans
    )
    rows = ours.select("trace_id", "span_id", "parent_span_id", "kind").rows()
    assert tree == Counter((*ids, KINDS[kind]) for *ids, kind in rows)
    tokens = sum(span["attributes"].get("llm.token_count.total", 0) for span in spans)
    assert tokens == machine.total(SAMPLES)["total_tokens"]
