"""Real runs of both agents, and invented faults, against what they must give."""

import json
from collections import Counter

import pytest

from replay import api
from tests.support.backend import by_id, total
from tests.support.live import live_spans, pairs
from tests.support.machine import ROOT, SCENARIOS, scenario, sources_in

FOLDERS = sorted(file.parent for file in (ROOT / "tests").rglob("expected.json"))
TRACED_LIVE = [folder for folder in FOLDERS if SCENARIOS in folder.parents and live_spans(folder)]


def label(folder):
    return f"{folder.parent.name}/{folder.name}"


@pytest.mark.parametrize("folder", FOLDERS, ids=label)
def test_totals_and_tree(machine, backend, folder):
    expected, paths = json.loads((folder / "expected.json").read_text()), sources_in(folder)
    totals = api.rollup(*paths, by="agent", config=machine.config)
    assert {key: totals[key].sum() for key in expected["total"]} == pytest.approx(expected["total"])

    machine.send(*paths)
    spans = by_id(backend.spans)
    assert backend.tokens == totals["total_tokens"].sum()
    assert total(backend.spans, "gen_ai.cost.total") == pytest.approx(totals["cost"].sum())
    assert all(span["parent"] in spans for span in spans.values() if ".session" not in span["name"])
    turns = Counter(span["parent"] for span in spans.values() if span["name"].endswith(".turn"))
    shapes = {}
    for span in sorted(spans.values(), key=lambda span: span["start"]):
        if span["name"].endswith(".prompt"):
            shapes.setdefault(span["trace"], []).append(turns[span["id"]])
    assert sorted(shapes.values()) == expected.get("turns_per_prompt", sorted(shapes.values()))
    assert machine.send(*paths).sent == 0
    assert len(backend.spans) == len(spans)


#: Every deliberate difference from the live extensions.
ADDED = ("replay.", "openinference.", "gen_ai.cost.")  # the last only to Pi's spans
UNKNOWN_TO_A_FILE = {
    "pi.version",
    "pi.mode",
    "pi.session.start_reason",
    "omp.mode",
    "omp.session.open",
}
SESSION_TOTALS = (".count", "pi.usage.", "omp.usage.")
PROMPT_COUNTS = (
    "prompt.index",
    "prompt.bytes",
    "prompt.attempts",
    "prompt.turns",
    "prompt.aborted",
)
OUTCOME = ("incomplete", "error.type", "turn.outcome", "status", "message")
DIFFERENCES = {
    "totals and indexes cover the whole session, not one process": (
        "pi/continued omp/continued omp/sigterm-continued omp/new-session pi/torn-line pi/sigkill",
        (*SESSION_TOTALS, "prompt.index", "turn.seq"),
    ),
    "totals include side calls": (
        "pi/compaction pi/tree-branch pi/cache-warm pi/nested-tools pi/extension-entries"
        " omp/subagents omp/subagents-sync",
        SESSION_TOTALS,
    ),
    "an omp retry stays in its prompt": (
        "omp/provider-error-retried omp/provider-error-http-retried",
        (*SESSION_TOTALS, *PROMPT_COUNTS),
    ),
    "live merges the prompts of a Pi that has no agent_settled": (
        "pi/basic-0.73.1 pi/abort-tool-0.73.1 pi/multi-prompt-0.73.1",
        (*SESSION_TOTALS, *PROMPT_COUNTS, "incomplete"),
    ),
    "old omp tells live no agent identity; 14.9.9 no turn index, and counts the intent as input": (
        "omp/v18.2.3-basic omp/v14.9.9-basic omp/v14.9.9-old-subagent",
        ("omp.agent.", "turn.index", "input.bytes"),
    ),
    "cancelling is no error": ("pi/abort-tool-1.3.0", OUTCOME),
    "the file lacks what was under way at the exit, or has what came after it": (
        "pi/sigterm-1.3.0 pi/sighup-stream-1.3.0 omp/sigterm-continued omp/sigkill",
        (*SESSION_TOTALS, *OUTCOME, "prompt.turns", "output.bytes"),
    ),
    "the file lacks a reply that omp deleted": ("omp/empty-reply", SESSION_TOTALS),
    "the file lacks nested calls' results, and output that omp pruned": (
        "pi/nested-tools omp/reread-same-call-id",
        ("output.bytes",),
    ),
    "the file cannot show steering during a retry wait": (
        "pi/queue-edges",
        (*SESSION_TOTALS, *PROMPT_COUNTS, *OUTCOME),
    ),
    "live loses a span when call ids are empty": (
        "pi/reused-call-ids",
        (*SESSION_TOTALS, ".bytes"),
    ),
    "live merges two sessions that have one chosen id": ("pi/same-session-id", SESSION_TOTALS),
}


def comparable(span):
    fields = {name: span[name] for name in ("kind", "status", "message")}
    fields["service"] = span["resource"]["service.name"]
    return fields | span["attributes"]


@pytest.mark.parametrize("folder", TRACED_LIVE, ids=label)
def test_attributes_match_the_live_extensions(machine, backend, folder):
    machine.send(*sources_in(folder), with_content=folder.name == "content")
    excused = [
        part
        for names, parts in DIFFERENCES.values()
        if label(folder) in names.split()
        for part in parts
    ]
    matched = pairs(backend.spans, live_spans(folder))
    assert matched or not backend.spans
    wrong = []
    for ours, live in ((comparable(a), comparable(b)) for a, b in matched):
        for key in (ours.keys() | live.keys()) - UNKNOWN_TO_A_FILE:
            mine, theirs = ours.get(key), live.get(key)
            if any(part in key for part in excused) or (theirs is None and key.startswith(ADDED)):
                continue
            if key.endswith(".value") and mine and theirs:
                # We redact more, and cut by characters, so only the beginnings must agree.
                mine, theirs = mine[:8], theirs[:8]
            if "cost" in key and None not in (mine, theirs):
                same = mine == pytest.approx(theirs)  # live sends a whole cost as an integer
            else:
                same = mine == theirs and type(mine) is type(theirs)
            if not same:
                wrong.append((live["fi.span.kind"], key, mine, theirs))
    assert not wrong


def test_ids_never_change(machine, backend):
    machine.send(scenario("pi/nested-tools"), scenario("omp/basic"), scenario("pi/same-session-id"))
    found = sorted(f"{span['trace']} {span['id']} {span['name']}" for span in backend.spans)
    assert found == (ROOT / "tests/golden_ids.txt").read_text().splitlines()


def test_a_subagent_links_to_the_call_that_started_it(machine, backend):
    machine.send(scenario("omp/subagents"), scenario("omp/v14.9.9-old-subagent"))
    spans = by_id(backend.spans)
    children = [span for span in spans.values() if "replay.parent.session.id" in span["attributes"]]
    assert len(children) == 3
    for child in children:
        [(trace, call)] = child["links"]
        assert (spans[call]["trace"], spans[call]["name"]) == (trace, "execute_tool task")
        parent = child["attributes"]["replay.parent.session.id"]
        assert spans[call]["attributes"]["session.id"] == parent


def test_parallel_tools_end_when_they_did(machine, backend):
    machine.send(scenario("pi/basic"))
    tools = [
        p
        for p in pairs(backend.spans, live_spans(SCENARIOS / "pi/basic"))
        if "tool" in p[0]["name"]
    ]
    assert [abs(ours["end"] - live["end"]) <= 20 for ours, live in tools] == [True, True]
    assert {ours["attributes"]["replay.timing"] for ours, _ in tools} == {"estimated"}
