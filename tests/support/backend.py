"""A receiver that behaves as Future AGI's does, and fails on demand."""

import base64
import gzip
import json
import sys
import threading
import time
import uuid
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from tests.support.views import SPANS, Views, recorded

PROTOBUF = {"Content-Type": "application/x-protobuf"}


def plain(value):
    kind = value.WhichOneof("value")
    return (
        [plain(v) for v in value.array_value.values]
        if kind == "array_value"
        else getattr(value, kind)
    )


def from_json(document):
    """OTLP's JSON has hex ids where protobuf's own has base64."""

    def ids_to_base64(fields):
        for name in fields.keys() & {"traceId", "spanId", "parentSpanId"}:
            fields[name] = base64.b64encode(bytes.fromhex(fields[name])).decode()
        return fields

    text = json.dumps(json.loads(document, object_hook=ids_to_base64), ensure_ascii=False)
    return json_format.Parse(text.encode(errors="replace"), ExportTraceServiceRequest())


def spans_in(request):
    return [
        {
            "trace": span.trace_id.hex(),
            "id": span.span_id.hex(),
            "parent": span.parent_span_id.hex(),
            "name": span.name,
            "kind": span.kind,
            "start": span.start_time_unix_nano // 10**6,
            "end": span.end_time_unix_nano // 10**6,
            "status": span.status.code,
            "message": span.status.message,
            "links": [(link.trace_id.hex(), link.span_id.hex()) for link in span.links],
            "resource": {a.key: plain(a.value) for a in group.resource.attributes},
            "attributes": {a.key: plain(a.value) for a in span.attributes},
        }
        for group in request.resource_spans
        for scope in group.scope_spans
        for span in scope.spans
    ]


def total(spans, attribute):
    return sum(span["attributes"].get(attribute, 0) for span in spans)


def by_id(spans):
    return {span["id"]: span for span in spans}


class Backend(ThreadingHTTPServer):
    """`fault(handler, spans)` may answer a request itself, by returning True.

    So may `read_fault(handler, query)`, for the list of spans.
    """

    daemon_threads = True

    def __init__(self, *, future_agi=True, version="august", tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        self.future_agi, self.views = future_agi, Views(self, version)
        self.keys = ("test-api-key", "test-secret-key")
        self.fault = self.read_fault = None
        #: Accepted spans wait this long in one buffer, which is lost if it touches 100 days.
        self.flush_after = 0
        #: So many reads are answered in so many seconds.
        self.throttle = None
        #: The id of each project, and the names that another workspace has.
        self.projects, self.elsewhere = {}, set()
        self.posts, self.reads, self.throttled = [], [], 0
        self._lock, self._buffer, self._buffered_at, self._stored = threading.Lock(), [], 0, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)

    def fail_next(self, *faults):
        queue = list(faults)
        self.fault = lambda handler, spans: queue and queue.pop(0)(handler, spans)

    def project_id(self, name):
        return self.projects.setdefault(name, str(uuid.uuid4()))

    def delete_project(self, name):
        gone = self.projects.pop(name)
        self.lose(lambda span: span["project"] == gone)

    def store(self, spans):
        with self._lock:
            self._flush_if_due()
            self._buffered_at = self._buffered_at if self._buffer else time.time()
            self._buffer += [
                span | {"project": self.project_id(span["resource"].get("project_name"))}
                for span in spans
            ]

    def _flush_if_due(self):
        if time.time() >= self._buffered_at + self.flush_after:
            if (
                not self.future_agi
                or len({span["start"] // 86_400_000 for span in self._buffer}) <= 100
            ):
                self._stored += self._buffer
            self._buffer = []

    def deliveries(self, project_id=None):
        with self._lock:
            self._flush_if_due()
            return [span for span in self._stored if project_id in (None, span["project"])]

    def spans_of(self, project):
        return self.deliveries(self.projects.get(project, "none"))

    @property
    def spans(self):
        """Every delivery, as the additive rollups see them."""
        return [{k: v for k, v in span.items() if k != "project"} for span in self.deliveries()]

    def lose(self, which):
        self._stored = [span for span in self.deliveries() if not which(span)]

    @property
    def tokens(self):
        return total(self.deliveries(), "gen_ai.usage.total_tokens")

    def copies(self):
        """How often each span came to a project, roots aside."""
        spans = (span for span in self.deliveries() if span["parent"])
        return Counter((span["project"], span["id"], span["name"]) for span in spans)

    def repeated(self):
        return [name for (*_, name), count in self.copies().items() if count > 1]

    def is_throttling(self):
        most, seconds = self.throttle or (None, 0)
        recent = [read for read in self.reads if read["at"] > time.time() - seconds]
        return most is not None and len(recent) >= most


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=PROTOBUF):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)
        return True

    def reply_json(self, status, body):
        return self.reply(status, json.dumps(body).encode(), {"Content-Type": "application/json"})

    def has_bad_keys(self):
        keys = self.headers["X-Api-Key"], self.headers["X-Secret-Key"]
        return self.server.future_agi and keys != self.server.keys

    def do_POST(self):
        size = int(self.headers["Content-Length"])
        self.body = body = self.rfile.read(size)
        if len(body) < size:
            return
        if self.path.startswith(SPANS):
            self.reply_json(*recorded("spans-post"))
            return
        backend, is_json = self.server, self.headers["Content-Type"] == "application/json"
        zipped = self.headers["Content-Encoding"] == "gzip"
        body = gzip.decompress(body) if zipped else body
        spans = spans_in(from_json(body) if is_json else ExportTraceServiceRequest.FromString(body))
        post = {"at": time.time(), "path": self.path, "headers": self.headers}
        backend.posts.append(post | {"body": body, "spans": spans})
        if self.has_bad_keys():
            self.reply(401, f"bad key {self.headers['X-Api-Key']}".encode(), {})
        elif backend.fault and backend.fault(self, spans):
            return
        elif backend.future_agi and size > 16 << 20:
            self.reply(413)
        elif backend.future_agi and (
            zipped or not all("project_name" in s["resource"] for s in spans)
        ):
            self.reply(400, b"cannot decode, or no project_name", {})
        else:
            backend.store(spans)
            self.reply(200, *([b"{}", {"Content-Type": "application/json"}] if is_json else []))

    def do_GET(self):
        backend, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if backend.is_throttling():
            backend.throttled += 1
            self.reply(429, b"", {"Retry-After": 1})
            return
        backend.reads.append({"at": time.time(), "path": url.path, "query": query})
        if self.has_bad_keys():
            self.reply_json(*recorded("projects-bad-keys"))
        elif not (url.path == SPANS and backend.read_fault and backend.read_fault(self, query)):
            self.reply_json(*backend.views.get(url.path, query))


def status(code, body=b"", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda handler, _: handler.reply(code, body, headers)


def stored_then(fault):
    def store_first(handler, spans):
        handler.server.store(spans)
        return fault(handler, spans)

    return store_first


def stored_late(seconds, fault):
    def store_later(handler, spans):
        threading.Timer(seconds, handler.server.store, [spans]).start()
        return fault(handler, spans)

    return store_later


def answers_after(seconds):
    return stored_then(lambda handler, _: time.sleep(seconds) or handler.reply(200))


def hang_up(handler, _):
    handler.close_connection = True
    return True


def cut_off(handler, spans):
    handler.reply(200, b"x", PROTOBUF | {"Content-Length": 100})
    return hang_up(handler, spans)


def drip(handler, spans, start=b"HTTP/1.1 200 OK\r\nX-Slow: "):
    with suppress(OSError):
        handler.wfile.write(start)
        for _ in range(300):
            handler.wfile.write(b".")
            time.sleep(0.1)
    return hang_up(handler, spans)


def drip_body(handler, spans):
    return drip(handler, spans, b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n")


def swallow(handler, spans):
    """Acknowledged, and never stored."""
    for span in spans:
        handler.server.project_id(span["resource"].get("project_name"))
    return handler.reply(200)


def partial(handler, spans):
    handler.server.store(spans[:-1])
    answer = {"rejected_spans": 1, "error_message": "one was odd"}
    return handler.reply(
        200, ExportTraceServiceResponse(partial_success=answer).SerializeToString()
    )


portal = status(200, b"<html>Sign in</html>", Content_Type="text/html")
