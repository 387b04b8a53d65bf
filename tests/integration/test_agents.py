"""Install, prompt a real agent, upload, and compare with the model's bill."""

import json
import shutil
import subprocess

import polars as pl
import psutil
import pytest

from tests.integration.agents import BUN, Agent, tell, wait_for
from tests.integration.tools import TOOLS, eventually, recordings
from tests.support.markers import everything_in
from tests.test_teams import checkout, git


@pytest.fixture
def pi(machine, model):
    return Agent("pi", machine, model)


@pytest.fixture
def omp(machine, model):
    return Agent("omp", machine, model)


def test_pi_with_parallel_tools_then_continued_with_a_retry(pi, machine, backend):
    pi.ask("Look in parallel")
    pi.ask("Fail once", "--continue")
    raw = pl.read_parquet(recordings(machine, 2) / "*.parquet")
    assert raw["session_id"].n_unique() == 1 and "turn_end" not in raw["type"]
    assert not raw["data"].str.contains("web shop|README|in parallel").any()
    total = pi.uploaded()
    assert [total[key] for key in ("sessions", "prompts", "tool_calls", "provider_errors")] == [
        1,
        2,
        2,
        1,
    ]
    spans = {span["name"]: span for span in backend.spans}
    assert spans["execute_tool read"]["end"] < spans["execute_tool bash"]["end"] - 100
    assert spans["pi.session"]["attributes"]["pi.version"] == "1.11.0"
    assert machine.json("report", "--errors")["error_kinds"][0]["error_kind"] == "overload"


def test_pi_without_a_session_file(pi, machine):
    pi.ask("Look in parallel", "--no-session")
    recordings(machine)
    assert not any(machine.sessions.rglob("*.jsonl"))
    assert pi.uploaded()["model_calls"] == 2


def test_pi_cancelled_and_read_while_it_still_runs(pi, machine, model):
    with pi.rpc("Hello") as process:
        wait_for(process, "agent_settled")
        tell(process, type="prompt", message="Stall")
        assert model.stalling.wait(30)
        tell(process, type="abort")
        wait_for(process, "agent_settled")
        total = pi.uploaded()
        assert any((machine.data / "recordings").glob("*.journal"))
    assert (total["prompts"], total["aborts"], total["provider_errors"]) == (2, 1, 0)


def test_pi_killed_in_mid_turn_loses_no_event(pi, machine, backend):
    with pi.rpc("Look in parallel, slowly") as process:
        wait_for(process, "tool_execution_end")
        tools = psutil.Process(process.pid).children(recursive=True)
    for tool in tools:
        tool.kill()
    assert machine.json("upload")["held_back"] == 5
    recordings(machine)
    pi.uploaded("--settle", "0")
    spans = {span["name"]: span["attributes"] for span in backend.spans}
    assert spans["execute_tool bash"]["pi.incomplete"]
    assert spans["execute_tool read"]["pi.tool.output.bytes"] == 7


def test_omp(omp, machine, backend):
    omp.ask("Look in parallel")
    recordings(machine)
    total = omp.uploaded()
    assert (total["prompts"], total["tool_calls"], total["tool_errors"]) == (1, 2, 0)
    assert {span["resource"]["service.name"] for span in backend.spans} == {"oh-my-pi"}


def test_omp_with_subagents(omp, machine, backend):
    omp.ask("Delegate two checks")
    eventually(lambda: machine.total()["sessions"] == 3)
    recordings(machine, 3)
    assert omp.uploaded()["tool_errors"] == 0
    assert len({span["id"] for span in backend.spans if span["links"]}) == 2


def test_pi_records_the_usage_entries_of_a_run_with_no_file(pi, machine):
    (extension := machine.home / "usage.ts").write_text(
        """export default (pi) => pi.on("agent_start", (_, ctx) => {
          const cost = { input: 0, output: 0, cacheRead: 0, cacheWrite: 0, total: 2 };
          const usage = { input: 70000, output: 0, cacheRead: 0, cacheWrite: 0, cost };
          ctx.sessionManager.appendUsage("review", "acme", "acme-small", usage, "a private note");
        });"""
    )
    pi.ask("Hello", "--no-session", "-e", extension)
    pi.ask("Hello", "-e", extension)
    pi.ask("Again", "--continue")
    assert b"private note" not in everything_in(recordings(machine, 3))
    for paths in ([recordings(machine)], []):
        total = machine.total(*paths)
        assert (total["side_calls"], total["total_tokens"]) == (2, pi.billed() + 140_000)


def test_a_compiled_pi_tells_its_version(pi, machine, backend):
    package, binary = (
        TOOLS / "pi/node_modules/@earendil-works/pi-coding-agent",
        machine.home / "bin/pi",
    )
    build = [BUN, "build", "--compile", package / "dist/bun/cli.js", "--outfile", binary]
    subprocess.run(build, env=pi.env, cwd=machine.home, check=True, capture_output=True)
    pi.command, pi.env["PI_PACKAGE_DIR"] = [binary], str(package)
    pi.ask("Hello")
    binary.unlink()
    recordings(machine)
    pi.uploaded()
    assert {span["attributes"].get("pi.version") for span in backend.spans} == {None, "1.11.0"}


@pytest.mark.parametrize("trusted", [False, True])
def test_install_knows_whether_pi_loads_a_projects_recorder(machine, model, trusted):
    pi = Agent("pi", machine, model, recorded=False)
    (machine.home / ".pi/agent/trust.json").write_text(json.dumps({str(machine.home): trusted}))
    told = machine.run("install", "--agent", "pi", "--project", cwd=pi.cwd).stderr
    pi.ask("Hello")
    assert any((machine.data / "recordings").iterdir()) == trusted == ("not load" not in told)
    recordings(machine, trusted)


@pytest.mark.parametrize("name", ["pi", "omp"])
def test_each_prompt_has_its_branch_also_in_a_worktree(name, machine, model, backend):
    agent, main = Agent(name, machine, model), checkout(machine.home / "main", "gh:acme/shop")
    git(main, "worktree", "add", "-b", "fix/cart", tree := machine.home / "tree")
    (folder := tree / "api").mkdir()
    agent.cwd = folder
    agent.ask("Look in parallel")
    git(tree, "switch", "-c", "fix/tax")
    agent.ask("Hello", "--continue")
    recordings(machine, 2)
    shutil.rmtree(tree)
    rows = machine.json("report", "--by", "repo,branch")["rows"]
    found = {(row["repo"], row["branch"]): row["prompts"] for row in rows}
    assert found == {("acme/shop", "fix/cart"): 1, ("acme/shop", "fix/tax"): 1}
    assert machine.upload("--dry-run", "--where", "branch=main")["sent"] == 0
    assert "fix/" not in machine.run("upload", "--fields").stdout
    machine.configure('share = ["branch"]')
    machine.run("export", "-o", bundle := machine.home / "all.zip", "--where", "branch=*tax")
    assert machine.total(bundle, "--where", "branch=fix/cart")["tool_calls"] == 2
    machine.upload()
    assert {span["attributes"]["vcs.ref.head.name"] for span in backend.spans} == {
        "fix/cart",
        "fix/tax",
    }
