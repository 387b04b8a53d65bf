"""A `Config` that a caller passes decides everything, whatever the process's variables are."""

import pytest

from replay import api
from tests.support.machine import ROOT
from tests.support.sessions import START, Session


@pytest.fixture
def theirs(machine, monkeypatch, tmp_path):
    """Another person's variables, with no REPLAY_HOME, in a process that is the caller's."""
    monkeypatch.setenv("HOME", str(tmp_path / "caller"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "caller/data"))
    monkeypatch.setenv("http_proxy", "not a proxy")
    del machine.env["REPLAY_HOME"]
    return machine


def test_another_persons_sessions_stay_out_of_the_callers_store(theirs, tmp_path):
    Session().prompt(1).write(theirs.sessions)
    assert theirs.send().sent == 7
    assert api.sessions("~/.pi", config=theirs.config).height == 1
    assert not (tmp_path / "caller").exists()
    assert theirs.config.home.is_relative_to(theirs.home)


def test_the_callers_project_stays_out_of_another_persons_store(theirs, tmp_path, monkeypatch):
    Session(cwd=str(tmp_path)).prompt(1).write(tmp_path / ".pi/kept")
    (tmp_path / ".pi/settings.json").write_text('{"sessionDir": ".pi/kept"}')
    monkeypatch.chdir(tmp_path)
    assert [api.sessions(config=c).height for c in (theirs.config, api.Config())] == [0, 1]


def test_the_caller_keeps_one_store_when_passing_some_variables(theirs, tmp_path):
    homes = {api.Config().home, api.Config({"FI_PROJECT_NAME": "shop"}).home}
    assert homes == {tmp_path / "caller/data/replay"}


def test_a_tilde_is_the_home_of_the_config(theirs):
    Session(cwd=str(theirs.home / "secret/api")).prompt().write(theirs.sessions)
    theirs.config.home.mkdir(parents=True)
    theirs.config.file.write_text('exclude = ["~/secret"]')
    assert (theirs.send().excluded_sessions, theirs.backend.posts) == (1, [])
    assert api.rollup(where={"project": "~/secret/api"}, config=theirs.config).height == 1


def test_local_days_are_those_of_the_config(theirs):
    Session(start=START).prompt().write(theirs.sessions)
    theirs.env["TZ"] = "Pacific/Auckland"
    assert api.rollup(config=theirs.config)["day"].to_list() == ["2026-09-22"]


@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_variable_leaves_the_files_setting(machine, blank):
    machine.configure('user = "dev"')
    machine.env["REPLAY_USER"] = blank
    assert machine.config.get("REPLAY_USER") == "dev"


def test_an_output_never_replaces_a_recording(machine):
    released = next((ROOT / "tests/released").glob("*/*/replay/recordings/*.parquet"))
    (recording := machine.home / "run.parquet").write_bytes(released.read_bytes())
    assert "is a recording" in machine.run("report", "-o", recording, code=2).stderr
    assert recording.read_bytes() == released.read_bytes()
    for _ in range(2):
        machine.run("report", "-o", "report.parquet")
