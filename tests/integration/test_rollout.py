"""The manual's rollout: the nightly job under a real cron daemon, and a team's bundles."""

import os
import shutil
import signal
import subprocess
import sysconfig
import time
import venv

import pytest

from replay.schedule import runs
from tests.integration.tools import eventually
from tests.support.backend import status
from tests.support.machine import ROOT
from tests.support.sessions import DAY, write_many
from tests.test_nightly import NEW_SHELL, let_days_pass, problems
from tests.test_teams import checkout, exported_on, work

#: With tables of its own, so that the machine's are never touched or run. An hour takes 4 seconds.
PRIVATE_CRON = """
    for folder in /var/spool/cron/crontabs /etc/cron.d /run; do mount -t tmpfs none $folder; done
    mount --bind /dev/null /etc/crontab
    # cron reloads when this time changes, and would miss a table saved in the same second.
    touch -d yesterday /var/spool/cron/crontabs
    touch "$0"
    NO_FAKE_STAT=1 exec faketime -f '+0 x900' cron -f
"""


@pytest.fixture
def cron(machine):
    if os.geteuid():
        pytest.skip("a cron daemon needs root")
    ready, folder = machine.home / "ready", machine.home / "bin"
    command = ["unshare", "--mount", "sh", "-ec", PRIVATE_CRON, ready]
    with subprocess.Popen(command, process_group=0) as daemon:
        try:
            eventually(ready.exists)
            folder.mkdir()
            real = (
                f"{shutil.which('nsenter')} --mount --target {daemon.pid} {shutil.which('crontab')}"
            )
            (folder / "crontab").write_text(f'#!/bin/sh\nexec {real} "$@"\n')
            (folder / "crontab").chmod(0o755)
            machine.env["PATH"] = f"{folder}:{machine.env['PATH']}"
            yield
        finally:
            os.killpg(daemon.pid, signal.SIGKILL)


def python_in(folder):
    """Another Python with replay in it, which can be moved."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "replay.pth").write_text(f"{ROOT}\n{sysconfig.get_path('purelib')}\n")
    return [str(folder / "bin/python"), "-m", "replay"]


def test_the_job_under_cron(machine, backend, cron):
    def ends_with(code):
        def has_ended():
            latest = runs.load(machine.data)[len(before) :]
            return any(run.job and run.exit_code == code for run in latest)

        before = [run for run in runs.load(machine.data) if not run.is_running]
        eventually(has_ended, 90)

    def next_night(sessions):
        write_many(machine.sessions, sessions)
        let_days_pass(machine, 1)

    machine.reading_back().command = python_in(machine.home / "venv")
    machine.env["REPLAY_USER"] = "erin"
    write_many(machine.sessions, 1)
    machine.run("schedule", "--install")
    ends_with(0)
    time.sleep(9)
    assert (len(runs.load(machine.data)), len(backend.spans)) == (1, 7)
    assert problems(machine, **NEW_SHELL) == ""

    backend.fault = status(503, Retry_After=3600)
    next_night(2)
    ends_with(75)
    assert "tries again by itself" in problems(machine, **NEW_SHELL)
    backend.fault = None
    ends_with(0)
    assert (problems(machine, **NEW_SHELL), len(backend.spans)) == ("", 14)

    backend.keys = "new-api-key", "new-secret-key"
    machine.env |= dict(zip(("FI_API_KEY", "FI_SECRET_KEY"), backend.keys, strict=True))
    next_night(3)
    ends_with(1)
    machine.upload()
    advice = problems(machine)
    assert "its own copy of the keys" in advice
    machine.run(*advice.partition("and run: replay ")[2].split())
    ends_with(0)
    assert problems(machine, **NEW_SHELL) == ""

    (machine.home / "venv").rename(machine.home / "moved")
    machine.command = [str(machine.home / "moved/bin/python"), "-m", "replay"]
    next_night(4)
    advice = problems(machine)
    assert "venv/bin/python, is missing" in advice
    machine.run(*advice.partition("run: replay ")[2].split())
    ends_with(0)
    assert (problems(machine, **NEW_SHELL), len(backend.spans), backend.repeated()) == ("", 28, [])


def test_five_developers_bundles_give_cost_by_team_and_repo(new_machine, tmp_path, monkeypatch):
    (drop := tmp_path / "drop").mkdir()
    now, developers = (
        round(time.time() * 1000),
        {"ana": "shop", "ben": "shop", "cy": "pay", "dee": "pay"},
    )
    for number, (user, repo) in enumerate(developers.items(), 1):
        machine = new_machine()
        machine.configure(f'user = "{user}"\nshare = ["repo"]\n[labels]\nteam = "{repo}-team"')
        folder = checkout(machine.home / f"clone-{user}", f"git@example.com:acme/{repo}.git")
        for age in (15, 12, 9) if user == "dee" else (6, 3, 0):
            work(machine, 100 * number + age, folder / "api", 1000 * number, now - (age + 1) * DAY)
            exported_on(machine, age, drop, monkeypatch)
    lead, old = new_machine(), ROOT / "tests/released/format-1/plain/bundle.zip"
    shutil.copy(old, drop)
    [fifth] = lead.json("report", old, "--by", "user")["rows"]
    (people := tmp_path / "people.csv").write_text("User;Team\r\nben;platform\r\n", "utf-8-sig")

    rows = lead.json("report", drop, "--by", "team,repo", "--people", people)["rows"]
    assert {(row["team"], row["repo"]): row["cost"] for row in rows} == {
        ("shop-team", "acme/shop"): 3,
        ("platform", "acme/shop"): 6,
        ("pay-team", "acme/pay"): 21,
        (None, None): fifth["cost"],
    }
    senders = lead.json("inspect", drop, "--silent-for", "7d", code=1)["senders"]
    assert [sender["bundles"] for sender in senders if sender["version"]] == [3] * 4
    assert [sender["user"] for sender in senders if sender["overdue"] and sender["version"]] == [
        "dee"
    ]
    lead.upload(drop)
    assert lead.backend.tokens == 30_000 + fifth["total_tokens"]
