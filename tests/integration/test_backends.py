"""Delivered once, on servers that we did not write. They keep a trace in its first project, so
each test has sessions of its own."""

import shutil
import time

import pytest

from replay.deliver.backends import phoenix
from tests.integration.servers import Mlflow, Phoenix
from tests.integration.tools import eventually
from tests.support.machine import CASES, HURRIED, SAMPLES
from tests.support.sessions import Session, write_long


@pytest.fixture(scope="module", params=[Phoenix, Mlflow], ids=lambda kind: kind.to)
def server(request, tmp_path_factory):
    server = request.param(tmp_path_factory.mktemp("server"))
    yield server
    server.stop()


class Project:
    def __init__(self, server, name, new_machine):
        self.server, self.name, self._new_machine = server, name, new_machine
        self.to = "--to", server.to

    def laptop(self):
        machine = self._new_machine()
        machine.env |= self.server.env(self.name)
        return machine

    def holds(self, traces, tokens):
        """By its own count. Phoenix takes a while."""
        deadline = time.monotonic() + 120
        while (found := self.server.totals(self.name)) != (traces, tokens):
            assert time.monotonic() < deadline, found
            time.sleep(0.5)


@pytest.fixture
def project(server, new_machine, request):
    return Project(server, f"team/{request.node.originalname} é?", new_machine)


def test_the_samples_arrive_once_from_a_bundle_and_from_any_laptop(project):
    machine, to = project.laptop(), project.to
    machine.run("export", SAMPLES, "--settle", "0", "-o", bundle := machine.home / "all.zip")
    first, total = machine.upload(bundle, *to), machine.total(SAMPLES)
    subagent_prompts = sum(
        row["prompts"] for row in machine.json("report", SAMPLES, "--purpose", "subagent")["rows"]
    )
    project.holds(total["prompts"] - subagent_prompts, total["total_tokens"])
    assert first["url"].startswith(project.server.url)
    for other in (machine, project.laptop()):
        again = other.upload(SAMPLES, *to)
        assert (again["requests"], again["already_there"]) == (0, first["sent"])
    assert machine.json("verify", SAMPLES, *to)["stored"] == first["sent"]
    if isinstance(server := project.server, Mlflow):
        cost = server.summed(project.name, "mlflow.trace.cost", "total_cost")
        assert cost == pytest.approx(total["cost"])


def test_a_session_is_continued_with_and_without_its_ledger(project):
    machine, session = project.laptop(), Session(101)
    for prompts in (1, 2, 3):
        session.prompt().write(machine.sessions)
        assert machine.upload(*project.to)["sent"] == 6
        project.holds(prompts, 200 * prompts)
        if prompts == 2:
            shutil.rmtree(machine.data / "ledgers")
    status = machine.json("status", *project.to)
    assert (status["pending_spans"], status["problems"]) == (0, [])


def test_a_subagent_alone_is_found_though_only_its_parent_tells_of_it(project):
    folder = CASES / "append-usage-of-a-saved-child/sessions"
    [alone], first = folder.rglob("*dab.jsonl"), project.laptop()
    first.upload(folder, *project.to)
    project.holds(1, tokens := first.total(folder)["total_tokens"])
    assert project.laptop().upload(alone, *project.to)["requests"] == 0
    project.holds(1, tokens)


def test_a_fork_that_went_alone_doubles_nothing(project, tmp_path, monkeypatch):
    monkeypatch.setattr(phoenix, "PAGE_ROWS", 1)
    first = Session(121).prompt()
    second = first.fork(122).prompt(3)
    sessions = first, second, second.fork(123).prompt(6)
    files = [session.write(tmp_path / "all") for session in sessions]
    project.laptop().upload(files[-1], *project.to)
    project.holds(3, 218)
    assert project.laptop().send(*files, to=project.server.to, retry_for=5).exit_code == 0
    project.holds(4, 218)


def test_a_project_that_is_made_again_gets_its_spans_again(project):
    machine, server = project.laptop(), project.server
    if not isinstance(server, Phoenix):
        pytest.skip("MLflow's API only marks an experiment as deleted")
    machine.command = HURRIED
    Session(120).prompt().write(machine.sessions)
    for _ in range(2):
        sent = machine.upload(*project.to)
        project.holds(1, 200)
        assert (sent["sent"], machine.upload(*project.to)["sent"]) == (6, 0)
        server.call(f"/v1/projects/{sent['url'].split('/')[-2]}", method="DELETE")
        time.sleep(1)  # its clock has whole seconds


def test_a_killed_upload_is_finished(project):
    machine = project.laptop()
    machine.command = HURRIED
    tokens = write_long(machine.sessions, 700, number=102)
    upload = machine.start("upload", *project.to, FI_OTLP_DEBUG=1)
    next(line for line in upload.stderr if " bytes: 200" in line)
    upload.kill()
    upload.communicate()
    assert 0 < machine.upload(*project.to)["sent"] < 4200
    project.holds(700, tokens)
    assert project.laptop().upload(machine.sessions, *project.to)["requests"] == 0


def test_a_switch_from_plain_otlp_doubles_nothing(project):
    machine, session = project.laptop(), Session(103).prompt()
    session.write(machine.sessions)
    machine.upload("--to", "otlp", **project.server.otlp_env(project.name))
    session.prompt().write(machine.sessions)
    Session(104).prompt(1).prompt(1).write(machine.sessions)
    assert machine.upload(*project.to)["sent"] == 7 + 12
    project.holds(1 + 2, 404)


@pytest.mark.parametrize("traces", ["prompt", "session"])
def test_a_second_project_is_told_what_the_first_holds(project, traces):
    number = 105 if traces == "prompt" else 107
    machine, project.name = project.laptop(), f"{project.name} {traces}"
    machine.env |= project.server.env(project.name)
    Session(number).prompt().write(machine.sessions)
    machine.upload(*project.to, "--traces", traces)
    project.holds(1, 200)
    Session(number + 1).prompt(1).write(machine.sessions)
    project.name += " again"
    second = machine.upload(*project.to, code=1, **project.server.env(project.name))
    assert (second["sent"], second["elsewhere"]) == (6, 6)
    assert "lets no other take them" in second["problems"][0]
    project.holds(1, 2)


def test_what_the_server_has_lost_is_sent_again(project):
    """Phoenix is stopped with spans in its queue. MLflow has none, so a trace is deleted."""
    machine, server = project.laptop(), project.server
    machine.command = HURRIED
    tokens = write_long(machine.sessions, 500, number=110)
    machine.upload(*project.to)
    if isinstance(server, Phoenix):
        server.stop()
        server.start()
        assert 0 < machine.upload(*project.to)["sent"] <= 3000
    else:
        doomed = {"request_ids": [server.traces(project.name)[0]["trace_id"]]}
        server.call(
            "/api/2.0/mlflow/traces/delete-traces", server.experiment(project.name) | doomed
        )
        assert machine.json("verify", *project.to, "--repair")["repaired"] == 6
    project.holds(500, tokens)
    assert eventually(lambda: machine.upload(*project.to)["requests"] == 0)


def test_a_wrong_address_and_a_deleted_experiment_each_get_a_line(project):
    machine, server = project.laptop(), project.server
    Session(111).prompt().write(machine.sessions)
    wrong = {
        name: value.replace(server.url, f"{server.url}/wrong")
        for name, value in server.env("x").items()
    }
    said = machine.run("upload", *project.to, code=1, **wrong).stderr
    assert said.count("\n") == 1 and " is the address of " in said
    if isinstance(server, Mlflow):
        machine.upload(*project.to, "--no-read-back")
        project.holds(1, 200)
        server.call(f"{server.experiments}/delete", server.experiment(project.name))
        Session(112).prompt().write(machine.sessions)
        said = machine.run("upload", *project.to, code=1).stderr
        assert said.count("\n") == 1 and "the experiment is deleted" in said
