"""Content does not linger, and `forget` erases for good."""

import json
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.support.markers import everything_in, markers
from tests.support.sessions import DAY, START, Session, iso, write_many


def held(machine):
    """In every byte of `REPLAY_HOME`, free pages and logs too, and in its Parquet decoded."""
    return markers(everything_in(machine.data))


def record(machine, session, text, pid=2**22 + 1, **header):
    """A journal as the recorder writes it, of a process that has ended unless `pid` says so."""
    first = {"format": 2, "agent": "pi", "content": True, "header": session.entries[0] | header}
    user = session.entries[-2]["message"] | {"content": [{"type": "text", "text": text}]}
    events = [("recording", first), ("message_end", {"message": user})]
    events.append(("message_end", {"message": session.entries[-1]["message"]}))
    lines = [
        json.dumps({"type": type_, "seq": seq, "time": session.now + seq, "data": data}) + "\n"
        for seq, (type_, data) in enumerate(events)
    ]
    (folder := machine.data / "recordings").mkdir(parents=True, exist_ok=True)
    name = f"{int(time.time() * 1000)}-{pid}-{len(text)}{session.id[-1]}.journal"
    (folder / name).write_text("".join(lines))


@pytest.fixture
def secret():
    return Session(0xABCDEF, cwd="/work/MARK_folder2").user("MARK_old").reply(5)


@pytest.fixture
def filled(machine, secret):
    """The secret session is in a recording, two stores and their caches, beside one that stays."""
    kept = Session(2, START + 9 * DAY).user("MARK_kept").reply(700)
    kept.write(machine.sessions)
    secret.write(machine.sessions / "--work-MARK_folder2--")
    machine.upload("--with-content")
    secret.user("MARK_new").reply(30).write(machine.sessions / "--work-MARK_folder2--")
    record(machine, secret, "MARK_recorded")
    for paths in ([], [machine.sessions]):
        machine.upload(*paths, "--with-content")
        machine.total(*paths)
    assert held(machine) == {"kept", "old", "new", "recorded", "folder"}
    return machine


@pytest.mark.slow
def test_content_goes_and_the_totals_stay(filled):
    before, files = filled.total(), everything_in(filled.sessions)
    assert filled.json("status")["content"]["sessions"] == 2
    assert (
        "content of 2 sessions, with 1 recording"
        in filled.run("forget", "--content", "--yes").stdout
    )
    assert held(filled) == {"folder"}
    assert (filled.total(), filled.upload()["sent"]) == (before, 0)
    assert (held(filled), everything_in(filled.sessions)) == ({"folder"}, files)
    assert "none held" in filled.run("status").stdout


@pytest.mark.slow
def test_one_projects_content_goes_alone(filled):
    filled.run("forget", "--content", "--where", "project=MARK_folder2", "--yes")
    assert held(filled) == {"folder", "kept"}


def test_forget_picks_whom_a_report_picks(machine, secret):
    secret.write(machine.sessions)
    machine.env["REPLAY_USER"] = "erin"
    assert machine.total("--where", "user=Erin")["sessions"] == 1
    assert len(machine.json("forget", "--where", "user=Erin", "--yes")["sessions"]) == 1


def test_the_live_extensions_record_loses_a_forgotten_project(machine):
    (extensions := machine.home / "MARK_folder2/.pi/extensions").mkdir(parents=True)
    (extensions / "futureagi-otlp.ts").touch()
    Session(cwd=str(extensions.parents[1])).prompt().write(machine.sessions)
    machine.upload()
    assert b"MARK_folder2" in (machine.data / "live-extension.json").read_bytes()
    machine.run("forget", "--where", "agent=pi", "--yes")
    assert held(machine) == set()


@pytest.mark.slow
def test_a_damaged_part_is_named_before_it_goes(filled):
    (damaged := filled.data / "store/usual/0123456789ab-01234567.damaged").write_text("MARK_old")
    assert "1 damaged file" in filled.run("forget", "--where", "project=/work", "--yes").stdout
    assert not damaged.exists()


def test_a_sealed_recording_keeps_no_path_as_a_tools_name(machine):
    record(machine, Session().user().reply(tools=["/srv/MARK_tool"]), "text")
    machine.total()
    assert held(machine) == set()


PICKS = [
    ["--where", "project=/work"],
    ["--where", "session=00000000-0000-0000-0000-000000abc"],
    ["--until", iso(START + DAY)[:10]],
    ["--where", "agent=pi", "--where", "project=*folder2", "--where", "project=other"],
]


@pytest.mark.parametrize("pick", PICKS)
def test_a_session_goes_whole_and_never_comes_back(filled, secret, pick):
    shutil.copytree(filled.data / "store", backup := filled.home / "backup")
    [erased] = filled.json("forget", *pick, "--yes")["sessions"]
    assert (erased["session"], held(filled)) == (secret.id, {"kept"})
    assert secret.id.encode() not in everything_in(filled.data)

    secret.user("MARK_later").reply(1).write(filled.sessions / "--work-MARK_folder2--")
    secret.write(filled.sessions, "a copy.jsonl")
    record(filled, secret, "MARK_late")
    for paths in ([], [filled.sessions]):
        assert filled.upload(*paths, "--with-content")["sent"] == 0
        assert filled.total(*paths)["total_tokens"] == 700
    assert filled.upload()["files_read"] == 0
    assert held(filled) == {"kept"} and secret.id.encode() not in everything_in(filled.data)

    shutil.rmtree(filled.data / "store")
    backup.rename(filled.data / "store")
    assert filled.total()["total_tokens"] == 700


def test_forks_keep_only_their_own_and_subagents_go_along(machine, backend, secret):
    secret.cwd = secret.entries[0]["cwd"] = "/work/shop"
    child = Session(7, START + 1200).user("MARK_child").reply(9)
    child.write(secret.write(machine.sessions).with_suffix(""), "Sub.jsonl")
    fork = secret.fork(2).user("own").reply(60)
    for session in (fork, fork.fork(3).user("own").reply(700)):
        session.write(machine.sessions)
    record(machine, fork, "own")
    machine.upload("--with-content")
    spans = len(backend.spans)
    assert len(machine.json("forget", "--where", f"session={child.id}", "--yes")["sessions"]) == 2
    assert held(machine) == set() and secret.id.encode() not in everything_in(machine.data)
    for number, parent in enumerate((secret, fork), 4):
        parent.wait(DAY).fork(number).write(machine.sessions)
    for paths in ([], [machine.sessions]):
        machine.upload(*paths, "--with-content")
        assert (machine.total(*paths)["total_tokens"], len(backend.spans)) == (760, spans)
    assert held(machine) == set()


def test_a_person_goes_from_the_bundles_of_a_team(machine, new_machine):
    (folder := machine.home / "bundles").mkdir()
    for number, user in enumerate(("erin", "omar"), 1):
        laptop = new_machine()
        Session(number, START + number).user(f"MARK_{user}").reply(10**number).write(
            laptop.sessions
        )
        laptop.run("export", "--with-content", "-o", folder / f"{number}.zip", REPLAY_USER=user)
    machine.upload(folder, "--with-content")
    machine.run("forget", "--where", "user=erin", "--yes")
    assert b"erin" not in everything_in(machine.data)
    assert machine.upload(folder, "--with-content")["sent"] == 0
    assert machine.total(folder)["total_tokens"] == 100
    assert b"erin" not in everything_in(machine.data)


@pytest.mark.parametrize(("answer", "tokens"), [("", 2), ("no\n", 2), ("y\n", 0)])
def test_it_asks_first(machine, answer, tokens):
    write_many(machine.sessions, 1)
    command = [*machine.command, "forget", "--where", "project=shop"]
    done = subprocess.run(command, env=machine.env, input=answer, capture_output=True, text=True)
    assert "Erase 1 session" in done.stderr and done.returncode == tokens
    assert machine.total()["total_tokens"] == tokens


@pytest.mark.parametrize("args", [[], ["--where", "team=a"], ["--where", "project="]])
def test_it_never_guesses_what_is_meant(machine, args):
    write_many(machine.sessions, 1)
    machine.run("forget", "--yes", *args, code=2)
    assert "none matches" in machine.run("forget", "--where", "user=nobody").stdout


def test_a_session_that_is_still_being_recorded_is_told(machine, secret):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as agent:
        record(machine, secret, "MARK_recorded", agent.pid)
        told = machine.run("forget", "--where", "project=/work", "--yes", code=75).stderr
        agent.communicate(b"\n")
    assert "still being recorded" in told
    assert (machine.total()["sessions"], held(machine)) == (0, set())


@pytest.mark.parametrize(
    "command", [["upload", "--dry-run"], ["upload", "--fields"], ["report"], ["status"]]
)
def test_a_run_that_sends_nothing_stores_no_content(machine, command):
    (session := Session().user("MARK_text").reply()).write(machine.sessions)
    record(machine, session, "MARK_recorded")
    flags = ["--with-content", "--settle", "0"] if command[0] == "upload" else []
    printed = machine.run(*command, *flags, FI_CAPTURE_CONTENT="1").stdout
    assert markers(everything_in(machine.data / "store")) == set()
    assert ("MARK_recorded" in printed) == ("--fields" in command)


def test_an_excluded_sessions_recording_is_sealed_without_content(machine, secret):
    record(machine, secret, "MARK_recorded")
    machine.configure('exclude = ["/work"]')
    assert (machine.total()["total_tokens"], held(machine)) == (5, {"folder"})


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_content_goes_with_its_file(machine, backend, is_rewritten):
    write_many(machine.sessions, 3)
    file = Session(9).user("MARK_text").reply(1000).write(machine.sessions)
    machine.run("export", "--with-content", "-o", "out.zip")
    file.write_text(
        file.read_text().replace("MARK_text", "gone")
    ) if is_rewritten else file.unlink()
    machine.upload("--with-content")
    assert markers(b"".join(post["body"] for post in backend.posts)) == held(machine) == set()
    assert backend.tokens == 1012


def test_a_file_that_comes_back_brings_its_content_again(machine, backend):
    Session().user("question").reply().write(machine.sessions)
    machine.run("export", "--with-content", "-o", "out.zip")
    machine.sessions.rename(machine.home / "away")
    machine.total()
    (machine.home / "away").rename(machine.sessions)
    machine.upload("--with-content")
    assert backend.spans[0]["attributes"]["input.value"] == "question"


def test_the_store_of_a_path_that_is_gone_is_removed(machine):
    file = Session().user("MARK_text").reply().write(machine.home / "theirs")
    machine.upload(file, "--with-content")
    file.unlink()
    machine.total()
    assert not held(machine) and not list(machine.data.glob("store/paths-*"))


KILLED_AT_A_RENAME = """import os, sys, pathlib
from replay.cli import main
rename = pathlib.Path.replace
pathlib.Path.replace = lambda draft, path: (
    os.kill(os.getpid(), 9) if path.stem in ("out", "nightly-printed") else rename(draft, path)
)
main()"""


@pytest.mark.parametrize(
    "args", [["export", "--with-content", "-o", "out.zip"], ["schedule", "--kind", "cron"]]
)
def test_what_a_killed_run_left_is_swept_by_the_next(machine, args):
    write_many(machine.sessions, 2)
    whole, machine.command = machine.command, [sys.executable, "-c", KILLED_AT_A_RENAME]
    machine.run(*args, code=-signal.SIGKILL)
    assert list(machine.home.rglob("*.tmp"))
    machine.command = whole
    machine.total()
    assert not list(machine.home.rglob("*.tmp"))


def test_uninstalling_tells_what_remains(machine):
    assert machine.run("uninstall").stderr == ""
    machine.run("schedule", "--kind", "cron")
    assert "schedule --remove" in machine.run("uninstall").stderr


@pytest.mark.parametrize("names_a_parent", [True, False])
def test_a_copy_of_it_is_known_with_no_link(machine, backend, secret, names_a_parent):
    secret.entry("session_info", name="MARK_name").write(machine.sessions)
    copy = secret.fork(2).fork(3).user("own").reply(60)
    copy.entries[0] |= {"cwd": "/work/open"} | ({} if names_a_parent else {"parentSession": None})
    copy.write(machine.sessions)
    machine.upload("--with-content")
    machine.run("forget", "--where", f"session={secret.id}", "--yes")
    assert (machine.upload("--with-content")["sent"], held(machine)) == (0, set())
    assert machine.total()["total_tokens"] == 60


def test_content_goes_from_forks_in_other_projects_too(machine, secret):
    fork = secret.fork(2).user("own").reply(60)
    fork.entries[0]["cwd"] = "/elsewhere"
    for session in (secret, fork):
        session.write(machine.sessions)
    machine.upload("--with-content")
    machine.run("forget", "--content", "--where", "project=/work", "--yes")
    assert held(machine) == {"folder"}


def test_it_picks_what_is_named_and_no_more(machine):
    places = {"build": "/w/a", "build-prod": "/w/b", "x": "/w/shop/api", "y": "/w/shopping"}
    for number, (name, cwd) in enumerate(places.items(), 1):
        Session(number, START + number, cwd, id=name).prompt(number).write(machine.sessions)
    assert "2 sessions begin" in machine.run("forget", "--where", "session=b", code=2).stderr
    picks = {"session=build": "build", "project=shop": "x", "session=bu*": "build-prod"}
    for pick, name in picks.items():
        erased = machine.json("forget", "--where", pick, "--yes")["sessions"]
        assert [session["session"] for session in erased] == [name]
