"""`exclude` follows worktrees, descendants and moves."""

import json
import shutil
import subprocess

import pytest

from tests.support.machine import CASES
from tests.support.markers import everything_in, markers
from tests.support.sessions import HOUR, START, Session


def exclude(machine, *folders):
    machine.configure(f"exclude = {json.dumps([*map(str, folders)])}")


def test_excluded_projects_stay_home(machine, backend):
    cwds = ["/work/secret", "/work/secret/api", "/work/secretary", "/x/client-a/app"]
    for number, cwd in enumerate(cwds):
        session = Session(number + 1, START + number, cwd).user().reply(10**number)
        path = session.write(machine.sessions)
    Session(9, START + 9, "/tmp/worktree").user().reply(10**5).write(
        path.with_suffix(""), "Sub.jsonl"
    )
    exclude(machine, "/work/secret/*", "*/client-*")
    assert (machine.upload()["excluded_sessions"], backend.tokens) == (4, 100)
    machine.run("export", "-o", "out.zip")
    assert machine.total("out.zip")["total_tokens"] == 100
    assert machine.total()["sessions"] == 5


def test_a_session_is_excluded_by_any_folder_it_was_in(machine, backend):
    Session(cwd="/work/secret").prompt().write(machine.sessions)
    Session(cwd="/work/open").prompt().prompt().write(machine.sessions, "imported.jsonl")
    exclude(machine, "/work/secret")
    assert (machine.upload()["excluded_sessions"], backend.posts) == (1, [])


def fork_elsewhere(parent, number, parents_folder="/elsewhere"):
    fork = parent.fork(number)
    fork.entries[0] |= {"cwd": "/work/open", "parentSession": f"{parents_folder}/{parent.name}"}
    return fork


def test_forks_of_forks_stay_home_also_past_one_that_did_nothing(machine, backend):
    first = Session(cwd="/work/secret").prompt()
    idle = fork_elsewhere(first, 2)
    for session in (first, idle, fork_elsewhere(idle, 3).prompt(30)):
        session.write(machine.sessions)
    exclude(machine, "/work/secret")
    assert (machine.upload()["excluded_sessions"], backend.posts) == (2, [])


@pytest.mark.parametrize(
    ("folder", "tokens"),
    [("--work-secret--", 0), ("--work-secret-api--", 0), ("--work-secretary--", 60), ("x", 60)],
)
def test_a_missing_parents_path_tells_where_it_worked(machine, backend, folder, tokens):
    fork_elsewhere(Session().prompt(7), 2, f"/sessions/{folder}").prompt(30).write(machine.sessions)
    exclude(machine, "/work/secret")
    machine.upload()
    assert backend.tokens == tokens


def test_a_fork_in_a_folder_with_a_like_name_is_not_held_back(machine, backend):
    parent = Session(cwd="/work/secret-tools").prompt(7)
    fork = parent.fork(2).prompt(30)
    fork.entries[0]["parentSession"] = f"/sessions/--work-secret-tools--/{parent.name}"
    for session in (parent, fork):
        session.write(machine.sessions)
    exclude(machine, "/work/secret")
    machine.upload()
    assert backend.tokens == 74


@pytest.mark.parametrize("case", ["exclude-omp-moved-session", "exclude-worktree-subagent"])
@pytest.mark.parametrize("folder", ["/home/dev/shop", "*/shop", "/home/dev/sho"])
def test_real_moves_and_subagents(machine, backend, case, folder):
    exclude(machine, folder)
    machine.upload(CASES / case / "sessions", "--with-content")
    assert bool(backend.posts) == (folder == "/home/dev/sho")


def test_a_subagent_given_alone_is_known_by_its_parents_folder(machine, backend):
    beside = machine.sessions / "--work-secret--" / Session().name.removesuffix(".jsonl")
    exclude(machine, "/work/secret")
    machine.upload(Session(2, cwd="/tmp/tree").prompt().write(beside, "Sub.jsonl"))
    assert not backend.posts


@pytest.fixture
def git(machine):
    def run(*args):
        who = ["-c", "user.name=dev", "-c", "user.email=dev@example.test"]
        subprocess.run(["git", *who, *args], cwd=machine.home, check=True, capture_output=True)

    for name in ("shop", "open"):
        run("init", name)
        run("-C", name, "commit", "--allow-empty", "-m", "first")
        run("-C", name, "worktree", "add", "--detach", f"../{name[::-1]} [1]")
    for number, tree in enumerate(("pohs [1]", "pohs [1]/api", "nepo [1]"), 1):
        (machine.home / tree).mkdir(exist_ok=True)
        session = Session(number, START + number * HOUR, str(machine.home / tree))
        session.user("MARK_text" if number < 3 else "fine").reply(10**number).write(
            machine.sessions
        )
    return run


@pytest.mark.parametrize("pattern", ["~/shop", "*/shop"])
@pytest.mark.parametrize("is_removed", [False, True])
def test_worktrees_stay_home_also_once_removed(machine, backend, git, pattern, is_removed):
    if is_removed:
        machine.run("report", machine.sessions)
        git("-C", "shop", "worktree", "remove", "--force", "../pohs [1]")
    exclude(machine, pattern)
    assert (machine.upload("--with-content")["excluded_sessions"], backend.tokens) == (2, 1000)
    assert markers(everything_in(machine.data)) == set()


def test_a_worktree_that_was_deleted_unseen_is_known_to_git(machine, backend, git):
    shutil.rmtree(machine.home / "pohs [1]")
    exclude(machine, "~/shop")
    machine.upload()
    assert backend.tokens == 1000


def test_no_content_of_an_excluded_session_is_kept_and_all_other_leaves(machine, backend):
    parent = Session(1, cwd="/work/open").user("shown").reply()
    beside = parent.write(machine.sessions).with_suffix("")
    Session(2, START + 5, "/work/secret").user("MARK_child").reply(7).write(beside, "A.jsonl")
    Session(3, START + 9, "/tmp/a").user("MARK_below").reply(8).write(beside / "A", "A.B.jsonl")
    machine.run("export", "--settle", "0", "--with-content", "-o", "out.zip")
    assert markers(everything_in(machine.data)) == {"child", "below"}
    exclude(machine, "/work/secret")
    for command in (["report"], ["upload", "--with-content"]):
        machine.run(*command)
        assert markers(everything_in(machine.data)) == set()
    assert (backend.tokens, backend.spans[0]["attributes"]["input.value"]) == (100, "shown")
    assert machine.upload("--with-content")["files_read"] == 0


def test_forgetting_a_session_lets_none_of_its_forks_out(machine, backend):
    first = Session(cwd="/work/secret").prompt()
    second = fork_elsewhere(first, 2).prompt(20)
    third = fork_elsewhere(second, 3).prompt(300)
    for session in (first, second, third, fork_elsewhere(third, 4).prompt(4000)):
        session.write(machine.sessions)
    exclude(machine, "/work/secret")
    machine.run("forget", "--where", f"session={second.id}", "--yes")
    for paths in ([], [machine.sessions]):
        assert (machine.upload(*paths)["excluded_sessions"], backend.posts) == (3, [])


def test_forgetting_content_forgets_no_worktree(machine, backend, git):
    theirs = machine.sessions.rename(machine.home / "theirs")
    exclude(machine, "~/shop")
    machine.upload(theirs, "--with-content")
    git("-C", "shop", "worktree", "remove", "--force", "../pohs [1]")
    machine.run("forget", "--content", "--yes")
    assert (machine.upload(theirs)["excluded_sessions"], backend.tokens) == (2, 1000)
