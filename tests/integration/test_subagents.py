"""Real Pi with the real pi-subagents extension, against the scripted model's bill."""

import json
import shutil

import pytest

from tests.integration.agents import Agent
from tests.integration.tools import TOOLS, recordings
from tests.support.backend import by_id, total

EXTENSION = TOOLS / "pi/node_modules/pi-subagents"
PEEK = "---\nname: peek\ndescription: Reads\ntools: read\nmodel: acme/acme-small\n---\nRead it.\n"
TWO_AT_ONCE = """
const task = { agent: "peek", task: "Read the readme" };
return (await runs.all([{ key: "a", ...task }, { key: "b", ...task }])).map((run) => run.output);
"""
ONE = {"agent": "peek", "task": "Read the readme"}
#: The `subagent` tool's arguments, and how many children they start.
RUNS = {
    "foreground": (ONE | {"async": False}, 1),
    "background": (ONE | {"async": True}, 1),
    "forked": (ONE | {"async": False, "options": {"context": "fork"}}, 1),
    "two in the foreground": ({"workflow": "./two.js", "async": False}, 2),
    "two in the background": ({"workflow": "./two.js", "async": True}, 2),
}


def delegate(machine, model, arguments, recorded, *flags):
    pi = Agent("pi", machine, model, recorded)
    pi.env["TMPDIR"] = machine.env["TMPDIR"]
    (agents := machine.home / ".pi/agent/agents").mkdir()
    (agents / "peek.md").write_text(PEEK)
    (pi.cwd / "two.js").write_text(TWO_AT_ONCE)
    pi.ask(f"Call {json.dumps(['subagent', arguments])}", "-e", EXTENSION, *flags)
    if recorded:
        recordings(machine)
    assert pi.billed("acme-small") > 0
    return pi


def assert_report_is_the_bill(pi, *paths):
    rows = pi.machine.json("report", *paths, "--by", "model")["rows"]
    billed = {model: pi.billed(model) for model in ("acme-large", "acme-small")}
    assert {row["model"]: row["total_tokens"] for row in rows} == billed
    assert sum(row["cost"] for row in rows) == pytest.approx(pi.model.cost)


def assert_backend_has_the_bill(pi, backend):
    assert backend.tokens == pi.billed()
    assert total(backend.spans, "gen_ai.cost.total") == pytest.approx(pi.model.cost)
    assert not backend.repeated()


@pytest.mark.parametrize("recorded", [False, True], ids=["files", "recorded"])
@pytest.mark.parametrize("run", RUNS)
def test_the_report_and_the_backend_equal_the_bill(new_machine, model, run, recorded):
    machine, (arguments, children) = new_machine(), RUNS[run]
    pi = delegate(machine, model, arguments, recorded)
    assert_report_is_the_bill(pi)
    assert (machine.upload()["sessions"], machine.total()["side_calls"]) == (1 + children, 0)
    assert_backend_has_the_bill(pi, machine.backend)
    spans = by_id(machine.backend.spans)
    spawners = [spans[call]["name"] for span in spans.values() for _, call in span["links"]]
    assert machine.run("show", "last").stdout.count("subagent peek") == children
    assert spawners == ["execute_tool subagent"] * children

    [parent] = machine.sessions.glob("*/*.jsonl")
    alone = [parent, *([machine.data / "recordings"] if recorded else [])]
    for order in ([*alone, parent.with_suffix("")], [parent.with_suffix(""), *alone]):
        other = new_machine()
        for path in order:
            other.send(path)
        assert_backend_has_the_bill(pi, other.backend)
    shutil.rmtree(parent.with_suffix(""))
    for path in alone:
        assert_report_is_the_bill(pi, path)


def test_a_finished_run_that_is_waited_for_again(machine, model):
    pi = delegate(machine, model, RUNS["background"][0], True)
    [run] = machine.sessions.glob("*/*/*/run-0")
    again = json.dumps(["bg_wait", {"id": run.parent.name}])
    pi.ask(f"Call {again}", "-e", EXTENSION, "--continue")
    [parent] = machine.sessions.glob("*/*.jsonl")
    assert parent.read_text().count('"completions"') == 2
    for paths in ([], [parent], [recordings(machine, 2)]):
        assert_report_is_the_bill(pi, *paths)


def test_a_parent_with_no_file(machine, model):
    pi = delegate(machine, model, RUNS["background"][0], True, "--no-session")
    assert_report_is_the_bill(pi)
    machine.upload()
    assert_backend_has_the_bill(pi, machine.backend)
