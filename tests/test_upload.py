"""What is sent, and when."""

import time

import pytest

from tests.support.machine import SAMPLES
from tests.support.sessions import DAY, HOUR, MINUTE, START, Session, write_long, write_many


def ago(milliseconds):
    return int(time.time() * 1000) - milliseconds


def test_a_second_run_sends_nothing(machine, backend):
    first = machine.upload(SAMPLES)
    requests = len(backend.posts)
    second = machine.upload(SAMPLES)
    assert (first["sent"], first["already_there"]) == (len(backend.spans), 0)
    assert (second["sent"], second["already_there"]) == (0, first["sent"])
    assert (second["sessions"], len(backend.posts)) == (first["sessions"], requests)
    assert machine.run("upload", SAMPLES, "--settle", "0", "--quiet").stdout == ""
    assert not backend.reads


def test_a_dry_run_needs_no_keys_and_leaves_no_mark(machine, backend):
    write_many(machine.sessions, 2)
    assert machine.upload("--dry-run", FI_API_KEY=None, FI_PROJECT_NAME=None)["sent"] == 14
    assert "gen_ai.usage.total_tokens" in machine.run("upload", "--fields").stdout
    assert not backend.posts
    assert machine.upload()["sent"] == 14


def test_missing_keys_are_named(machine):
    told = machine.run("upload", code=2, FI_SECRET_KEY=None, FI_PROJECT_NAME=" ").stderr
    assert "FI_SECRET_KEY, FI_PROJECT_NAME" in told


@pytest.mark.parametrize(
    ("idle", "finished", "held"),
    [(5 * MINUTE, True, 6), (20 * MINUTE, True, 0), (23 * HOUR, False, 4), (25 * HOUR, False, 0)],
)
def test_the_last_prompt_waits_until_it_is_final(machine, backend, idle, finished, held):
    session = Session(start=ago(idle)).prompt().user().reply(7, ["bash"])
    (session.result().reply(7) if finished else session).write(machine.sessions)
    account = machine.json("upload")
    assert account["held_back"] == held
    assert backend.spans[0]["attributes"]["pi.prompt.count"] == (1 if held else 2)
    assert machine.total()["prompts"] == 2
    assert machine.upload()["sent"] == (held and held + 1)


def test_a_side_call_is_final_at_once(machine, backend):
    usage = {"input": 40, "cost": {"total": 0.5}}
    Session(start=ago(MINUTE)).user().reply(7, ["bash"]).entry(
        "usage", kind="cache_warm", usage=usage
    ).write(machine.sessions)
    machine.json("upload")
    assert [span["name"] for span in backend.spans] == ["pi.session", "chat large"]
    assert backend.spans[1]["attributes"]["replay.call.purpose"] == "cache_warm"


def test_the_root_is_sent_again_with_its_first_start(machine, backend):
    session = Session().prompt()
    session.fork(2).write(machine.sessions)  # shows the parent, but not its header
    machine.upload()
    session.prompt().write(machine.sessions)
    assert machine.upload()["sent"] == 7
    first, second = (span for span in backend.spans if not span["parent"])
    assert first["start"] == second["start"] > START
    assert [root["attributes"]["pi.prompt.count"] for root in (first, second)] == [1, 2]
    assert not [
        key for key in second["attributes"] if key.startswith(("gen_ai.usage", "gen_ai.cost"))
    ]


def test_a_changed_span_is_counted_and_not_sent(machine, backend):
    session = Session().user().reply(5, ["bash"])
    session.write(machine.sessions)
    machine.upload()
    session.result().reply(5).write(machine.sessions)
    account = machine.upload()
    assert (account["sent"], account["changed"]) == (3, 3)
    assert not backend.repeated()


@pytest.mark.slow
def test_each_destination_has_its_own_ledger(machine):
    write_many(machine.sessions, 1)
    assert machine.upload()["sent"] == machine.upload(FI_PROJECT_NAME="other")["sent"] == 7
    assert machine.upload("--destination", "named")["sent"] == 7
    moved = machine.run("upload", "--destination", "named", "--quiet", FI_PROJECT_NAME="moved")
    assert "What went there is not sent to" in moved.stderr and len(machine.backend.spans) == 21
    assert machine.upload(FI_PROJECT_NAME="試験")["sent"] == 7
    assert machine.upload(FI_PROJECT_NAME="本番")["sent"] == 7


def test_sessions_are_picked_whole_by_their_last_activity(machine, backend):
    Session(1).prompt(1).wait(3 * DAY).prompt(1).write(machine.sessions)
    Session(2, START + DAY).prompt(50).write(machine.sessions)
    Session(3, START + 3 * DAY, agent="omp").prompt(700).write(machine.sessions)
    machine.upload("--since", "2026-09-24", "--agent", "pi")
    assert backend.tokens == 4
    machine.upload("--until", "2026-09-22")
    assert backend.tokens == 104
    machine.upload()
    assert backend.tokens == 1504


@pytest.mark.slow
def test_requests_are_bounded_and_hold_one_trace(machine, backend):
    write_long(machine.sessions, 4000)
    write_many(machine.sessions, 3)
    machine.upload()
    sizes = [len(post["body"]) for post in backend.posts[3:]]
    assert 900_000 < sizes[0] < 1_001_000 and max(sizes) < 4_001_000
    assert {len({span["trace"] for span in post["spans"]}) for post in backend.posts} == {1}
    assert backend.posts[0]["spans"][0]["start"] == START - 3 * HOUR


@pytest.mark.slow
def test_no_six_seconds_touch_more_than_25_days(machine, backend):
    lasting = Session(99)
    for _ in range(30):
        lasting.prompt().wait(DAY)
    lasting.write(machine.sessions)
    write_many(machine.sessions, 10, DAY)
    machine.upload()
    for first in backend.posts:
        window = [post for post in backend.posts if 0 <= post["at"] - first["at"] <= 6]
        days = {span["start"] // DAY for post in window for span in post["spans"]}
        assert len(days) <= 25
    assert len(backend.spans) == 70 + 181


def test_the_user_is_never_guessed(machine, backend, tmp_path):
    write_many(machine.sessions, 1)
    theirs = [Session(n, START + n).prompt().write(tmp_path / "theirs") for n in (5, 6)]
    machine.env["REPLAY_USER"] = "me"
    for args in ([], [theirs[0]], [theirs[1], "--user", "them"]):
        machine.upload(*args)
    assert [span["attributes"].get("user.id") for span in backend.spans[::7]] == [
        "me",
        None,
        "them",
    ]


@pytest.mark.slow
def test_the_demo_leaves_the_users_store_alone(machine, backend):
    printed = machine.run("demo", http_proxy=backend.url).stdout
    assert "subagent" in printed and "Sent 0 spans in 0 requests" in printed
    assert not machine.data.exists() and not backend.posts
    assert f"counted {machine.total(SAMPLES)['total_tokens']:,} tokens" in printed


def test_a_misspelt_keyword_sends_nothing(machine, backend):
    with pytest.raises(TypeError, match="dryrun"):
        machine.send(SAMPLES, dryrun=True)
    assert not backend.posts


def test_a_given_config_is_the_only_one_read(machine, tmp_path, monkeypatch):
    (tmp_path / "config.toml").write_text("not toml")
    monkeypatch.setenv("REPLAY_HOME", str(tmp_path))
    write_many(machine.sessions, 1)
    assert machine.send().sent == 7
