"""Install, prompt a real agent, upload, and compare with the model's bill."""

import json
import subprocess
from contextlib import closing, contextmanager

import polars as pl
import psutil
import pytest

from tests.integration.agents import set_up
from tests.integration.model import Model
from tests.integration.tools import eventually, recordings, running


class Agent:
    def __init__(self, name, machine, model):
        self.machine, self.model = machine, model
        self.command, self.env = set_up(name, machine.home, model)
        self.cwd = machine.home / "shop"
        machine.run("install")

    def ask(self, prompt, *flags):
        done = subprocess.run(
            [*self.command, *flags, "-p", prompt],
            env=self.env,
            cwd=self.cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr

    @contextmanager
    def rpc(self, prompt):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with running([*self.command, "--mode", "rpc"], self.env, cwd=self.cwd, **pipes) as process:
            tell(process, type="prompt", message=prompt)
            yield process

    def uploaded(self, *upload):
        """The recordings alone, and then with the agent's files. Nothing may be held back."""
        machine, backend = self.machine, self.machine.backend
        machine.json("upload", machine.data / "recordings", *upload)
        assert backend.tokens == sum(tokens for tokens, in_chat in self.model.bill if in_chat) > 0
        machine.json("upload", *upload)
        assert not backend.repeated()
        assert backend.tokens == machine.total()["total_tokens"]
        return machine.total()


def tell(process, **command):
    print(json.dumps(command), file=process.stdin, flush=True)


def wait_for(process, event):
    next(line for line in process.stdout if json.loads(line)["type"] == event)


@pytest.fixture
def model():
    with closing(Model()) as model:
        yield model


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
