"""The nightly job, and what `status` says of it. A real cron daemon runs it in `integration`."""

import json
import os
import plistlib
import pty
import re
import shutil
import signal
import subprocess
import threading
from datetime import datetime, timedelta

import pytest

from replay.schedule import runs
from replay.schedule.schedulers import Cron
from tests.integration.tools import eventually
from tests.support.backend import status
from tests.support.machine import ROOT
from tests.support.sessions import DAY, Session, write_many

SCRIPTS = {
    "crontab": 'if [ "$1" = -l ]; then cat "$HOME/table"; else cat > "$HOME/table"; fi',
    "systemctl": 'echo "$@" >> "$HOME/calls"',
    "launchctl": 'echo "$@" >> "$HOME/calls"',
    "loginctl": "echo Linger=no",
}
NEW_SHELL = dict.fromkeys(
    ["FI_API_KEY", "FI_SECRET_KEY", "FI_PROJECT_NAME", "FI_OTLP_ENDPOINT", "FI_BASE_URL"]
)


@pytest.fixture
def laptop(new_machine):
    """With stand-ins for the schedulers, so that the real ones are never touched."""
    machine = new_machine(name="it's 100% home").reading_back()
    (folder := machine.home / "bin").mkdir()
    for name, script in SCRIPTS.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    (machine.home / "table").write_text("0 1 * * * backup\n")
    machine.env |= {"PATH": f"{folder}:{machine.env['PATH']}", "REPLAY_USER": "erin"}
    write_many(machine.sessions, 1)
    (daemon := folder / "crond").symlink_to(shutil.which("sleep"))
    with subprocess.Popen([daemon, "600"]) as running:
        yield machine
        running.kill()


def cron_lines(machine):
    return [line for line in (machine.home / "table").read_text().splitlines() if "replay" in line]


def as_cron_would(line, start=subprocess.run):
    """A bare % ends the command, and cron takes the backslash off the others."""
    command = re.split(r"(?<!\\)%", line.split(None, 5)[5])[0].replace(r"\%", "%")
    bare = {"PATH": "/usr/bin:/bin", "HOME": "/nonexistent", "SHELL": "/bin/sh"}
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    return start(["/bin/sh", "-c", f"exec {command}"], env=bare, cwd="/", text=True, **pipes)


def let_days_pass(machine, days):
    """By moving all that the job has noted into the past."""
    log = machine.data / runs.NAME
    lines = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    for line in lines:
        line["time"] = str(datetime.fromisoformat(line["time"]) - timedelta(days))
    log.write_text("".join(json.dumps(line) + "\n" for line in lines))
    for file in machine.data.glob("nightly*.json"):
        saved = json.loads(file.read_text())
        file.write_text(json.dumps(saved | {"saved_at": saved["saved_at"] - days * 86_400}))


def night(machine, job=0):
    let_days_pass(machine, 1)
    return as_cron_would(cron_lines(machine)[job])


def problems(machine, **env):
    done = machine.run("status", "--check", "--format", "json", code=None, **env)
    found = json.loads(done.stdout)["problems"]
    assert done.returncode == bool(found)
    return " | ".join(f"{each['problem']}: {each['fix']}" for each in found)


def test_the_printed_line_runs_with_what_the_shell_resolved(laptop):
    laptop.env["PI_CODING_AGENT_SESSION_DIR"] = "relative"
    write_many(laptop.home / "relative", 2)
    [line] = laptop.run("schedule", "--kind", "cron", "--traces", "prompt").stdout.splitlines()
    assert laptop.backend.keys[1] not in line and cron_lines(laptop) == []
    assert (laptop.data / "nightly-printed.json").stat().st_mode & 0o077 == 0
    done = as_cron_would(line)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert [span["attributes"]["user.id"] for span in laptop.backend.spans] == ["erin"] * 12
    assert laptop.json("status")["jobs"][0]["runs"][0]["sent"] == 12
    assert problems(laptop) == ""


@pytest.mark.slow
def test_it_runs_once_a_day_at_whichever_hour_the_laptop_is_awake(laptop):
    laptop.run("schedule", "--install")
    [line] = cron_lines(laptop)
    assert line.split()[1:5] == ["*"] * 4
    for sessions, spans in ((1, 7), (2, 7)):
        write_many(laptop.sessions, sessions)
        assert as_cron_would(line).returncode == 0
        assert len(laptop.backend.spans) == spans
    night(laptop)
    assert len(laptop.backend.spans) == 14


@pytest.mark.slow
def test_a_new_shell_is_shown_the_job_and_its_destination(laptop):
    laptop.run("schedule", "--install")
    night(laptop)
    write_many(laptop.sessions, 2)
    found = laptop.json("status", **NEW_SHELL, REPLAY_HOME=None)
    [job] = found["jobs"]
    assert found["destination"] == job["destination"] == f"{laptop.env['FI_OTLP_ENDPOINT']} (test)"
    assert (job["pending_spans"], job["runs"][0]["sent"], found["problems"]) == (7, 7, [])
    assert "sent 7 spans, exit 0" in laptop.run("status", "--check", **NEW_SHELL).stdout


@pytest.mark.slow
def test_after_a_key_rotation_only_its_own_advice_clears_the_problem(laptop):
    laptop.run("schedule", "--install", "--hour", "5", "--traces", "prompt")
    laptop.backend.keys = "new-api-key", "new-secret-key"
    assert "keys were refused" in night(laptop).stderr
    laptop.env |= dict(zip(("FI_API_KEY", "FI_SECRET_KEY"), laptop.backend.keys, strict=True))
    laptop.upload()
    advice = problems(laptop).partition("and run: replay ")[2]
    assert advice == "schedule --install --hour=5 --to futureagi --traces=prompt"
    laptop.run(*advice.split())
    assert problems(laptop) == "" and night(laptop).returncode == 0
    assert b"new-" not in (laptop.data / runs.NAME).read_bytes()


@pytest.mark.slow
def test_an_outage_is_tried_again_within_the_day_and_mailed_once(laptop):
    laptop.run("schedule", "--install")
    laptop.backend.fault = status(503, Retry_After=3600)
    first, second = night(laptop), as_cron_would(*cron_lines(laptop))
    assert (first.returncode, second.returncode, bool(first.stderr), second.stderr) == (
        75,
        75,
        True,
        "",
    )
    assert "tries again by itself" in problems(laptop)
    laptop.backend.fault = None
    assert "Sent           7 spans" in laptop.run("schedule", "--run", **NEW_SHELL).stdout
    assert problems(laptop) == ""


@pytest.mark.slow
def test_a_request_in_flight_is_no_problem_and_a_kill_is(laptop):
    laptop.run("schedule", "--install")
    release = threading.Event()
    laptop.backend.fault = lambda *_: release.wait(60)
    posts, job = len(laptop.backend.posts), as_cron_would(*cron_lines(laptop), subprocess.Popen)
    eventually(lambda: len(laptop.backend.posts) > posts)
    assert problems(laptop) == ""
    job.send_signal(signal.SIGKILL)
    job.communicate()
    release.set()
    assert "it was killed" in problems(laptop)


@pytest.mark.slow
def test_each_silent_death_is_a_problem(laptop):
    laptop.run("schedule", "--install")
    night(laptop)
    let_days_pass(laptop, 61)
    assert "has not run for 61 days" in problems(laptop)
    laptop.sessions.rename(laptop.home / "unmounted")
    laptop.sessions.mkdir()
    assert "Is it mounted?" in night(laptop).stderr
    assert f"{laptop.sessions}, which the nightly job needs" in problems(laptop)
    table = laptop.home / "table"
    table.write_text(table.read_text().replace("/bin/python", "/moved/python"))
    assert "/moved/python, is missing" in problems(laptop)
    table.write_text("")
    assert "No scheduler has the nightly job" in problems(laptop)


def test_other_commands_tell_of_a_dead_job_on_a_terminal_alone(laptop):
    def on_a_terminal():
        ours, theirs = pty.openpty()
        command = [*laptop.command, "report"]
        subprocess.run(
            command, env=laptop.env, stdout=subprocess.DEVNULL, stderr=theirs, check=True
        )
        os.write(theirs, b".")
        return os.read(ours, 4096).decode()

    laptop.run("schedule", "--install")
    let_days_pass(laptop, 2)
    assert on_a_terminal() == "."
    let_days_pass(laptop, 1)
    assert on_a_terminal().startswith("replay: the nightly job has not run for 3 days.")
    assert laptop.run("report").stderr == ""


@pytest.mark.slow
def test_one_job_exports_and_another_uploads_the_folder(laptop):
    (drop := laptop.home / "drop").mkdir()
    laptop.run("schedule", "--install", "--export", "drop", **NEW_SHELL)
    laptop.run("schedule", "--install", "--name", "collect", "drop")
    assert "FI_" not in (laptop.data / "nightly.json").read_text()
    for _ in range(2):
        assert [night(laptop, job).stderr for job in (0, 1)] == ["", ""]
    exports = [bundle["manifest"]["export"] for bundle in laptop.json("inspect", drop)["bundles"]]
    assert sorted(bool(export["first_day"]) for export in exports) == [False, True]
    assert len(laptop.backend.spans) == 7 and problems(laptop) == ""
    shutil.rmtree(drop)
    drop.mkdir()
    assert night(laptop).returncode == 75 and not any(drop.iterdir())
    assert "drop, which the nightly job needs" in problems(laptop)


@pytest.mark.parametrize("reads", [True, False])
def test_bad_keys_install_nothing_and_no_span_is_sent(laptop, reads):
    env = {} if reads else {"FI_BASE_URL": None}
    said = laptop.run("schedule", "--install", code=1, FI_API_KEY="wrong", **env).stderr
    assert "keys were refused" in said
    assert cron_lines(laptop) == [] == [*laptop.data.glob("nightly*")]
    laptop.run("schedule", "--install", **env)
    assert laptop.backend.spans == []


def test_with_no_scheduler_it_prints_the_command_and_keeps_no_keys(machine):
    done = machine.run("schedule", "--install", code=1, PATH="/nonexistent")
    assert "-m replay upload --to futureagi --quiet" in done.stdout
    assert "no scheduler would run the job" in done.stderr
    assert not [*machine.data.glob("nightly*")]


@pytest.mark.slow
def test_an_export_job_reaches_back_for_what_is_new(laptop):
    (drop := laptop.home / "drop").mkdir()
    laptop.run("schedule", "--install", "--export", "drop")
    laptop.run("schedule", "--run")
    write_many(laptop.sessions, 2)
    laptop.run("schedule", "--run")
    assert laptop.total(drop) == laptop.total()
    for team in ("payments", "web"):
        laptop.configure(f'[labels]\nteam = "{team}"')
        laptop.run("schedule", "--run")
        assert [row["team"] for row in laptop.json("report", drop, "--by", "team")["rows"]] == [
            team
        ]


@pytest.mark.parametrize("restored", ["the parent", "a fork alone"])
@pytest.mark.slow
def test_an_export_job_reaches_back_for_the_old_part_of_a_new_family(laptop, restored):
    (drop := laptop.home / "drop").mkdir()
    now = round(datetime.now().timestamp() * 1000)
    parent = Session(50, now - 60 * DAY).prompt(2500)
    fork = parent.wait(58 * DAY).fork(51).prompt(60)
    parent.wait(-57 * DAY).prompt(7)
    if restored == "the parent":
        fork.write(laptop.sessions)
    laptop.run("schedule", "--install", "--export", "drop")
    laptop.run("schedule", "--run")
    shutil.move(next(drop.glob("*.zip")), drop / "an earlier night.zip")
    (parent if restored == "the parent" else fork).write(laptop.sessions)
    laptop.run("schedule", "--run")
    assert laptop.total(drop)["total_tokens"] == laptop.total()["total_tokens"] > 5120


def test_a_url_with_credentials_is_never_scheduled(laptop):
    for command in (["schedule", "--export"], ["export", "-o"]):
        assert "hunter2" not in laptop.run(*command, "s3://me:a/hunter2@bucket/b", code=2).stderr


def test_a_broken_config_file_is_logged_and_mailed_once(laptop):
    laptop.run("schedule", "--install")
    laptop.configure("exclude = [")
    assert [bool(as_cron_would(*cron_lines(laptop)).stderr) for _ in range(2)] == [True, False]
    assert "config.toml" in runs.load(laptop.data)[-1].cause


def test_cron_needs_its_daemon(laptop, monkeypatch):
    assert Cron(laptop.config).obstacle() is None
    monkeypatch.setattr("replay.schedule.schedulers.CRON_DAEMONS", ["no such daemon"])
    assert Cron(laptop.config).obstacle() == "no cron daemon is running"


def test_installing_keeps_other_jobs_and_removing_undoes_it(laptop):
    for _ in range(2):
        said = laptop.run("schedule", "--install", REPLAY_USER=None).stderr
    assert len(cron_lines(laptop)) == 1 and "No user is set" in said
    laptop.run("schedule", "--remove")
    assert (laptop.home / "table").read_text() == "0 1 * * * backup\n"
    assert not (laptop.data / "nightly.json").exists()


def test_one_scheduler_replaces_another(laptop):
    done = laptop.run("schedule", "--install", "--kind", "systemd", "--destination", '5% "$x"')
    assert "loginctl enable-linger" in done.stderr
    service = laptop.home / ".config/systemd/user/replay-nightly.service"
    assert r'"--destination=5%% \"$$x\""' in service.read_text()
    assert laptop.json("status")["jobs"][0]["command"][-1] == '--destination=5% "$x"'
    laptop.run("schedule", "--install", "--kind", "launchd", "--hour", "5")
    agent = plistlib.loads((laptop.home / "Library/LaunchAgents/replay-nightly.plist").read_bytes())
    assert (agent["StartCalendarInterval"]["Hour"], service.exists()) == (5, False)
    assert re.search(
        "enable --now.*bootstrap.*disable --now", (laptop.home / "calls").read_text(), re.S
    )
    assert [job["scheduler"] for job in laptop.json("status")["jobs"]] == ["launchd"]


@pytest.mark.slow
def test_a_job_of_format_1_is_known_by_its_cron_line(laptop):
    laptop.run("schedule", "--install", "--destination", "team")
    released = json.loads(
        (ROOT / "tests/released/format-1/plain/replay/nightly-printed.json").read_text()
    )
    variables = json.loads((file := laptop.data / "nightly.json").read_text())["variables"]
    file.write_text(json.dumps(released | {"variables": variables}))
    assert as_cron_would(cron_lines(laptop)[0].replace(" --if-due", "")).returncode == 0
    [job] = laptop.json("status", "--check", **NEW_SHELL)["jobs"]
    assert (job["command"][-1], job["pending_spans"], len(job["runs"])) == (
        "--destination=team",
        0,
        1,
    )


def test_someone_who_only_wants_reports_has_no_problem(machine):
    assert problems(machine, **NEW_SHELL) == ""


def test_the_log_is_bounded_and_keeps_the_last_good_run(tmp_path):
    for number in range(100):
        run = runs.Run.beginning("nightly", "there")._replace(
            pid=number, problems=("x" * 9999,) * 99
        )
        runs.save(tmp_path, run._replace(exit_code=int(number > 0)))
    assert [run.pid for run in runs.load(tmp_path)] == [0, *range(70, 100)]
    assert (tmp_path / runs.NAME).stat().st_size < 100_000
