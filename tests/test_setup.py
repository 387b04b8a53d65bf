"""install, uninstall and status."""

import json

import pytest

from replay.cli import COMMANDS, parser_for
from tests.support.machine import ROOT
from tests.support.sessions import write_many

RECORDERS = ".pi/agent/extensions/replay-recorder.ts", ".omp/agent/hooks/post/replay-recorder.ts"


def problems(machine, **env):
    return " ".join(found["problem"] for found in machine.json("status", **env)["problems"])


def test_install_finds_the_agents_and_can_be_repeated(machine):
    assert "--agent" in machine.run("install", code=2).stderr
    (machine.home / ".pi/agent").mkdir(parents=True)
    pi, omp = (machine.home / path for path in RECORDERS)
    for _ in range(2):
        machine.run("install")
        assert (pi.exists(), omp.exists()) == (True, False)
    machine.run("install", "--agent", "omp", "--project")
    assert len(machine.json("status")["recorder"]["installed"]) == 2
    assert problems(machine) == ""
    for _ in range(2):
        machine.run("uninstall")
        assert not pi.exists()
    assert (machine.home / ".omp/hooks/post/replay-recorder.ts").exists()


@pytest.mark.parametrize(
    ("env", "folder"),
    [
        ({"OMP_PROFILE": "default"}, ".omp"),
        ({"OMP_PROFILE": " default ", "PI_PROFILE": "work"}, ".omp"),
        ({"OMP_PROFILE": "", "PI_PROFILE": "work"}, ".omp"),
        ({"PI_PROFILE": "work"}, ".omp/profiles/work"),
        ({"OMP_PROFILE": "work", "PI_CONFIG_DIR": "/etc/omp"}, "etc/omp/profiles/work"),
    ],
    ids=str,
)
def test_install_goes_where_omp_looks(machine, env, folder):
    machine.run("install", "--agent", "omp", **env)
    assert (machine.home / folder / "agent/hooks/post/replay-recorder.ts").exists()


@pytest.mark.parametrize(
    ("decisions", "default", "loads"),
    [
        ({}, "ask", False),
        ({}, "always", True),
        ({".": True, "shop": None}, "ask", True),
        ({".": True, "shop": False}, "always", False),
    ],
    ids=str,
)
def test_install_and_status_tell_of_an_untrusted_project(machine, decisions, default, loads):
    (project := machine.home / "shop").mkdir()
    (agent := machine.home / ".pi/agent").mkdir(parents=True)
    trust = {str(machine.home / folder): decision for folder, decision in decisions.items()}
    (agent / "trust.json").write_text(json.dumps(trust))
    (agent / "settings.json").write_text(json.dumps({"defaultProjectTrust": default}))
    done = machine.run("install", "--project", cwd=project)
    assert ("are recorded" in done.stdout, "/trust" in done.stderr) == (loads, not loads)
    assert ("will not load" in problems(machine, cwd=project)) == (not loads)


def test_anothers_file_is_left_alone(machine):
    (theirs := machine.home / RECORDERS[0]).parent.mkdir(parents=True)
    theirs.write_text("// mine")
    for command in ("install", "uninstall"):
        assert str(theirs) in machine.run(command, code=1).stderr
    assert theirs.read_text() == "// mine"


@pytest.mark.slow
def test_status_tells_what_is_pending_and_what_went_wrong(machine, backend):
    write_many(machine.sessions, 2)
    before = machine.json("status")
    assert (before["pending_spans"], before["last_run"], backend.posts) == (14, None, [])
    machine.upload(code=1, FI_API_KEY="wrong")
    assert "keys were refused" in problems(machine)
    machine.upload()
    assert "sent 14 spans, exit 0" in machine.run("status").stdout
    assert "FI_API_KEY" in problems(machine, FI_API_KEY=None)
    assert "built-in OpenTelemetry" in problems(machine, OTEL_EXPORTER_OTLP_ENDPOINT=backend.url)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_has_help_and_is_in_the_manual(command):
    manual = (ROOT / "docs/commands.md").read_text()
    assert f"`replay {command}" in manual
    for action in parser_for(command)._actions[1:]:
        assert action.help and all(flag in manual for flag in action.option_strings)


def test_an_upload_that_lacked_settings_is_superseded_by_the_next(machine):
    unset = dict.fromkeys(("FI_API_KEY", "FI_SECRET_KEY", "FI_PROJECT_NAME"))
    machine.run("upload", code=2, **unset)
    assert "not set" in machine.run("status", **unset).stdout
    machine.upload()
    assert [run["exit_code"] for run in machine.json("status")["uploads_by_hand"]] == [0]
    assert "upload failed" not in machine.run("status", **unset).stdout


def test_a_missing_recordings_folder_is_called_missing(machine):
    machine.run("install", "--agent", "pi")
    (machine.data / "recordings").rmdir()
    assert "recordings is missing" in machine.run("status").stdout
    machine.run("install", "--agent", "pi")
    assert machine.json("status")["problems"] == []
