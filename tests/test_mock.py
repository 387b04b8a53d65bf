"""The mock answers as the real server was recorded to."""

import json
from datetime import datetime

import pytest
import requests

from tests.support.views import RECORDINGS

SAMPLES, BULK = "1d41925e-d9f7-4dae-b010-c7fd83d0ade2", "5687d2c9-bad5-41d7-98ff-0021d4784258"


def span_of(row, project):
    return {
        "trace": row["trace_id"].replace("-", ""),
        "id": row["span_id"],
        "name": row["span_name"],
        "start": round(datetime.fromisoformat(row["start_time"]).timestamp() * 1000),
        "resource": {"project_name": project},
        "attributes": {"gen_ai.usage.total_tokens": row["total_tokens"]},
    }


def shown(name):
    recording = RECORDINGS[name]
    project = "bulk" if recording["request"]["query"]["project_id"] == BULK else "samples"
    return [span_of(row, project) for row in recording["body"]["result"]["table"]]


def padded(spans, before, count):
    """A recording keeps the first rows of a page. `before` rows came on earlier pages."""
    newer = [spans[0] | {"id": f"a{n:015x}", "start": spans[0]["start"] + 1} for n in range(before)]
    early = spans[-1] | {"start": 1_780_000_000_000}
    older = [early | {"id": f"{n:016x}"} for n in range(count - before - len(spans))]
    return newer + spans + older


def of_trace_in(name):
    trace = json.loads(RECORDINGS[name]["request"]["query"]["filters"])[-1]["filter_config"]
    span = shown("spans-delivered-twice")[0]
    return [span | {"trace": trace["filter_value"][0].replace("-", "")}]


TWO_TRACES = padded(shown("spans-two-traces"), 0, 16)
#: What the real server held when each reply was recorded.
STORED = {
    "spans-two-traces": TWO_TRACES,
    "spans-past-the-end": TWO_TRACES,
    "spans-undashed-ids": TWO_TRACES,
    "spans-absent-trace": TWO_TRACES,
    "spans-no-date-filter": of_trace_in("spans-no-date-filter"),
    "spans-delivered-twice": shown("spans-delivered-twice") * 2,
    "spans-by-span-id": padded(shown("spans-by-span-id"), 0, 1500) * 3,
    "spans-short-page": padded(shown("spans-short-page"), 500, 1500) * 2,
    "spans-stale-total": shown("spans-stale-total"),
}


@pytest.mark.parametrize("name", sorted(RECORDINGS))
def test_it_gives_the_recorded_reply(backend, name):
    request, real = RECORDINGS[name]["request"], RECORDINGS[name]["body"]
    keys = ("wrong", "wrong") if "bad-keys" in name else backend.keys
    if name != "projects-none":
        backend.projects = {"samples": SAMPLES, "bulk": BULK}
        backend.projects["theirs"] = RECORDINGS["spans-other-workspace"]["request"]["query"][
            "project_id"
        ]
        backend.elsewhere.add("theirs")

    def ask():
        with requests.Session() as session:
            session.trust_env = False
            session.headers.update(zip(("X-Api-Key", "X-Secret-Key"), keys, strict=True))
            url, body = backend.url + request["path"], request.get("body")
            return session.request(request["method"], url, request["query"], json=body)

    if name == "spans-stale-total":
        ask()
    backend.store(STORED.get(name, []))
    reply = ask()
    ours = reply.json()
    if isinstance(real["result"], dict) and (rows := real["result"].get("table")):
        table = ours["result"]["table"]
        assert len(table) == {"spans-short-page": 250, "spans-two-traces": 16}.get(name, len(rows))
        assert table[: len(rows)] == [{key: row[key] for key in table[0]} for row in rows]
        ours["result"]["table"] = rows
    assert (reply.status_code, ours) == (RECORDINGS[name]["status"], real)
