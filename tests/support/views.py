"""Future AGI's read views, with their traps. `test_mock.py` holds them to the recorded replies.

`replies/` was recorded from the August version, and leaves out its lists' column settings. The
newer version follows their published source.
"""

import itertools
import json
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path

RECORDINGS = {
    file.stem: json.loads(file.read_text())
    for file in Path(__file__).with_name("replies").glob("*.json")
}
PROJECTS = RECORDINGS["projects"]["request"]["path"]
SPANS = RECORDINGS["spans-two-traces"]["request"]["path"]
DAY_SECONDS = 86_400


def recorded(name):
    return RECORDINGS[name]["status"], RECORDINGS[name]["body"]


def success(result):
    return 200, {"status": True, "result": result}


def refusal(code, **more):
    return 400, recorded("spans-unknown-project")[1] | {"code": code, "message": code, **more}


def row(span):
    start = datetime.fromtimestamp(span["start"] / 1000, UTC).isoformat().replace("+00:00", "Z")
    return {
        "span_id": span["id"],
        "trace_id": str(uuid.UUID(span["trace"])),
        "span_name": span["name"],
        "start_time": start,
        "total_tokens": span["attributes"].get("gen_ai.usage.total_tokens", 0),
    }


def distinct(spans):
    return list({span["id"]: span for span in spans}.values())


class Views:
    def __init__(self, backend, version):
        self.backend, self.version = backend, version
        #: The most rows that each of the newer version's pages finds before its time is up.
        self.budgets = itertools.cycle([500, 0, 137])
        self._totals, self._cursors = {}, {}

    def get(self, path, query):
        if path == PROJECTS:
            listed = [{"id": i, "name": name, "trace_type": "observe"} for name, i in self._ours()]
            return success({"projects": listed})
        if path == SPANS:
            return self._spans(query)
        if path.startswith("/tracer/trace/"):
            return self._trace(path.split("/")[3].replace("-", ""))
        return 404, {"detail": "Not found."}

    def _ours(self):
        projects = sorted(self.backend.projects.items())
        return [(name, id_) for name, id_ in projects if name not in self.backend.elsewhere]

    def _trace(self, trace):
        """Whichever project has it. Only earlier releases ask, and they need no tree."""
        spans = distinct(span for span in self.backend.deliveries() if span["trace"] == trace)
        nodes = [{"observation_span": row(span) | {"id": span["id"]}} for span in spans]
        return success({"observation_spans": nodes}) if nodes else recorded("trace-absent")

    def _spans(self, query):
        size, is_newer = int(query.get("page_size", 30)), self.version == "newer"
        known = {"project_id", "filters", "page_size", "page_number"}
        if unknown := query.keys() - known - ({"cursor_mode", "cursor"} if is_newer else set()):
            status, body = recorded("spans-cursor-mode")
            return status, json.loads(json.dumps(body).replace("cursor_mode", min(unknown)))
        if size > 500:
            return recorded("spans-page-size-501")
        if query["project_id"] not in dict(self._ours()).values():
            return recorded("spans-unknown-project")
        filters = {
            found["column_id"]: found["filter_config"]["filter_value"]
            for found in json.loads(query["filters"])
        }
        if is_newer and max(map(len, filters.values())) > 64:
            return refusal("max_length", attr="filters")
        copies = self._matching(query["project_id"], filters)
        if query.get("cursor_mode") == "true":
            return self._cursor_page(query, distinct(copies), size)
        number = int(query.get("page_number", 0))
        rows = distinct(copies[: (number + 2) * size])[number * size : (number + 1) * size]
        metadata = {"total_rows": self._cached_total(query, len(copies))}
        if is_newer:
            if (number + 2) * size > 5000:
                return 422, {"code": "page_depth_exceeded"}
            metadata = {"total_rows": len(rows), "total_rows_is_lower_bound": True}
            metadata["has_more"] = False
        return success({"metadata": metadata, "table": [*map(row, rows)]})

    def _matching(self, project_id, filters):
        window = [
            datetime.fromisoformat(text[:19]).replace(tzinfo=UTC).timestamp()
            for text in filters.get("created_at", [])
        ]
        first, end = window or (time.time() - 30 * DAY_SECONDS, time.time())
        if first > time.time() + DAY_SECONDS:  # it begins over a day after everything arrived
            return []
        traces = {id_.replace("-", "") for id_ in filters.get("trace_id", ()) if "-" in id_}
        sessions = filters.get("session.id", ())
        found = [
            span
            for span in self.backend.deliveries(project_id)
            if (span["trace"] in traces or span["attributes"].get("session.id") in sessions)
            and first <= span["start"] / 1000 < end
            and span["id"] in filters.get("span_id", [span["id"]])
        ]
        return sorted(found, key=lambda span: (span["start"], span["id"]), reverse=True)

    def _cached_total(self, query, now):
        key = query["project_id"], query["filters"]
        if self._totals.get(key, (0, 0))[0] < time.time() - 60:
            self._totals[key] = time.time(), now
        return self._totals[key][1]

    def _cursor_page(self, query, spans, size):
        asked, total = {name: query[name] for name in query.keys() - {"cursor"}}, len(spans)
        after = None
        if "cursor" in query:
            if query["cursor"] not in self._cursors or "page_number" in query:
                return refusal("invalid_cursor")
            first_asked, after = self._cursors[query["cursor"]]
            if asked != first_asked:
                return refusal("cursor_mismatch")
        spans = [span for span in spans if after is None or (span["start"], span["id"]) < after]
        rows = spans[: min(size, next(self.budgets))]
        cursor = uuid.uuid4().hex if len(rows) < len(spans) else None
        self._cursors[cursor] = asked, (rows[-1]["start"], rows[-1]["id"]) if rows else after
        metadata = {
            "total_rows": len(rows) if cursor else total,
            "total_rows_is_lower_bound": bool(cursor),
            "total_rows_exact": None if cursor else total,
            "has_more": bool(cursor),
            "next_cursor": cursor,
            "query_complete": True,
            "query_status": "complete",
        }
        return success({"metadata": metadata, "table": [*map(row, rows)]})
