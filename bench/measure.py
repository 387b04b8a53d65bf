"""Runs whole processes in turn, and reports medians."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import psutil
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

ROOT = Path(__file__).parents[1]
WORK = ROOT / ".bench"
REPLAY = Path(sys.executable).with_name("replay")


class Sink(ThreadingHTTPServer):
    """Accepts everything. It decodes only while `counting`, which timed runs leave off."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.counting, self.counts = f"http://127.0.0.1:{self.server_port}", False, []
        #: Seconds before each answer.
        self.delay = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.counting:
            groups = ExportTraceServiceRequest.FromString(body).resource_spans
            self.server.counts.append(sum(len(s.spans) for g in groups for s in g.scope_spans))
        time.sleep(self.server.delay)
        head = "HTTP/1.1 200 OK", "Content-Type: application/x-protobuf", "Content-Length: 0"
        self.wfile.write("\r\n".join([*head, "", ""]).encode())


SINK = Sink()


class Job(NamedTuple):
    command: list
    home: Path = WORK / "home"
    before: Callable[[], object] = lambda: None
    runs: int | None = None
    env: dict | None = None

    def run(self, watch=lambda process: None):
        """Returns the seconds and the output."""
        self.before()
        env = {
            "PATH": os.defpath,
            "HOME": str(self.home),
            "REPLAY_HOME": str(self.home),
            "TZ": "UTC",
        }
        env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": SINK.url, **(self.env or {})}
        began = time.perf_counter()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with psutil.Popen(list(map(str, self.command)), env=env, cwd=ROOT, **pipes) as process:
            threading.Thread(target=watch, args=[process], daemon=True).start()
            out, err = process.communicate()
        assert process.returncode == 0, f"{self.command}: {err.decode()}"
        return time.perf_counter() - began, out


class Result(NamedTuple):
    seconds: float
    megabytes: float
    output: bytes
    spans: int

    def json(self):
        return json.loads(self.output)


def measure(jobs: dict[str, Job], runs: int) -> dict[str, Result]:
    """A first, untimed run of each job gives its memory, its output and the spans it sent."""
    checked = {name: _checked(job) for name, job in jobs.items()}
    times = {name: [] for name in jobs}
    for turn in range(runs):
        for name, job in jobs.items():
            if turn < (job.runs or runs):
                times[name].append(job.run()[0])
    return {name: Result(statistics.median(times[name]), *checked[name]) for name in jobs}


def _checked(job: Job):
    """Memory is the sum over all the job's processes, so shared pages count more than once."""
    sizes = [0]

    def watch(process):
        while process.returncode is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                sizes.append(sum(member.memory_info().rss for member in family))
            time.sleep(0.01)

    SINK.counting = True
    job.before()
    SINK.counts.clear()
    _, output = job._replace(before=lambda: None).run(watch)
    SINK.counting = False
    return max(sizes) / 1e6, output, sum(SINK.counts)


def removing(*folders):
    return lambda: [shutil.rmtree(folder, ignore_errors=True) for folder in folders]


def print_table(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    print("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines), end="\n\n", flush=True)
