"""Langfuse 3 and 4, as their published source has them. No reply of theirs could be recorded."""

import base64
import json
import time
from datetime import datetime
from urllib.parse import parse_qsl, urlsplit

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.backend import Backend, Handler, spans_in
from tests.support.sessions import iso


class Langfuse(Backend):
    def __init__(self, version=4):
        super().__init__(future_agi=False)
        self.RequestHandlerClass, self.version = LangfuseHandler, version
        #: The secret key and the project of each public key.
        self.logins = {"pk-lf-first": ("sk-lf-first-secret", "one")}
        #: Its plan lets no older span be read.
        self.lists_since = 0

    def env(self, public="pk-lf-first"):
        keys = {"LANGFUSE_PUBLIC_KEY": public, "LANGFUSE_SECRET_KEY": self.logins[public][0]}
        return {"LANGFUSE_BASE_URL": self.url, **keys}


class LangfuseHandler(Handler):
    def project(self):
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
        public, _, secret = login.decode().partition(":")
        known, project = self.server.logins.get(public, (None, None))
        if secret == known:
            return project
        self.reply_json(401, {"message": f"Invalid credentials {secret}"})
        return None

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not (project := self.project()):
            return
        if self.path != "/api/public/otel/v1/traces":
            self.reply(404, b"<!DOCTYPE html>", {"Content-Type": "text/html"})
            return
        spans = spans_in(ExportTraceServiceRequest.FromString(body))
        spans = [span | {"resource": {"project_name": project}} for span in spans]
        self.server.posts.append({"at": time.time(), "headers": self.headers, "spans": spans})
        if not (self.server.fault and self.server.fault(self, spans)):
            self.server.store(spans)
            job = {"name": "otel-ingestion-job", "data": {"payload": {}}, "id": "17"}
            self.reply_json(200, job if spans else {})

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if not (project := self.project()):
            return
        if server.is_throttling():
            server.throttled += 1
            self.reply(429, b"", {"Retry-After": 1})
            return
        server.reads.append({"at": time.time(), "path": url.path, "query": query})
        if url.path == "/api/public/projects":
            self.reply_json(200, {"data": [{"id": f"id-{project}", "name": project}]})
        elif (url.path, server.version) == ("/api/public/v2/observations", 4):
            self.reply_json(200, cursor_page(self.observations(project, query), query))
        elif (url.path, server.version) == ("/api/public/observations", 3):
            self.reply_json(200, numbered_page(self.observations(project, query), query))
        else:
            self.reply_json(404, {"message": "Not available", "error": "LangfuseNotFoundError"})

    def observations(self, project, query):
        first, end = (
            datetime.fromisoformat(query.get(name, default)).timestamp() * 1000
            for name, default in (
                ("fromStartTime", "1970-01-01T00Z"),
                ("toStartTime", "2999-01-01"),
            )
        )
        return [
            {
                "id": span["id"],
                "traceId": span["trace"],
                "startTime": iso(span["start"]),
                "usageDetails": {"total": span["attributes"].get("gen_ai.usage.total_tokens", 0)},
            }
            for span in sorted(self.server.spans_of(project), key=lambda span: -span["start"])
            if query.get("traceId", span["trace"]) == span["trace"]
            and max(first, self.server.lists_since) <= span["start"] < end
        ]


def cursor_page(rows, query):
    """A page in the middle may be empty."""
    limit = int(query["limit"])
    assert limit <= 1000
    first, pauses = json.loads(query.get("cursor", "[0, false]"))
    end = first if pauses else first + limit
    meta = {"cursor": json.dumps([end, not pauses])} if end < len(rows) else {}
    return {"data": rows[first:end], "meta": meta}


def numbered_page(rows, query):
    limit, page = int(query["limit"]), int(query["page"])
    assert limit <= 100
    meta = {"page": page, "totalItems": len(rows), "totalPages": -(-len(rows) // limit)}
    return {"data": rows[(page - 1) * limit : page * limit], "meta": meta}
