"""Files as they are found: where, in what state, and what is said about them."""

import gzip
import json
import os

import pytest

from replay import api
from replay.formats import jsonl
from replay.sources import inflating
from tests.support.sessions import START, Session, write_many


def three_prompts():
    return Session().user().reply(1).user().reply(10).user().reply(100)


def test_all_usual_folders_are_searched(machine):
    folders = [
        ".pi/agent/sessions/--shop--",
        "agent-dir/sessions/--shop--",
        "flat",
        "from-settings",
        ".omp/agent/sessions/-shop/deep/er",
        ".omp/agent/archive/sessions/-shop",
        ".omp/profiles/work/agent/sessions/-shop",
        "xdg/omp/sessions/-shop",
        "xdg/omp/profiles/work/sessions/-shop",
    ]
    for number, folder in enumerate(folders, 1):
        Session(number, START + number).prompt().write(machine.home / folder)
    settings = {"sessionDir": str(machine.home / "from-settings")}
    (machine.home / ".pi/agent/settings.json").write_text(json.dumps(settings))
    machine.env |= {
        "PI_CODING_AGENT_DIR": machine.home / "agent-dir",
        "PI_CODING_AGENT_SESSION_DIR": machine.home / "flat",
        "XDG_DATA_HOME": machine.home / "xdg",
    }
    assert machine.total()["sessions"] == len(folders)


def test_omps_odd_folders_are_searched(machine):
    folders = [
        "absolute/agent/sessions/-shop",
        "absolute/security/shop/sessions",
        "absolute/profiles/work/security/shop/sessions",
        "state/omp/security/shop/sessions",
    ]
    for number, folder in enumerate(folders, 1):
        Session(number, START + number).prompt().write(machine.home / folder)
    for number, agent in enumerate(["absolute/agent", "state/omp", "state/omp/profiles/work"], 10):
        path = Session(number, START + number).prompt().write(machine.home / "anywhere")
        Session(number + 10, START - number).prompt().write(path.with_suffix(""), "Child.jsonl")
        (notes := machine.home / agent / "custom-session-files").mkdir(parents=True)
        (notes / "1a2b").write_text(str(path))
        (notes / "3c4d").write_text(str(machine.home / "deleted.jsonl"))
    Session(99).prompt().write(machine.home / "anywhere")
    machine.env |= {"PI_CONFIG_DIR": "/absolute", "XDG_STATE_HOME": machine.home / "state"}
    assert machine.total()["sessions"] == len(folders) + 6


def choose_session_dir(settings_folder, named):
    settings_folder.mkdir(parents=True, exist_ok=True)
    (settings_folder / "settings.json").write_text("\ufeff" + json.dumps({"sessionDir": named}))


@pytest.mark.parametrize("known_by", ["a session", "trust", "being in it"])
@pytest.mark.parametrize("setting", [".pi/sessions", "~/kept", "the user's own"])
def test_a_projects_session_folder_is_searched(machine, known_by, setting):
    project, agent = machine.home / "shop", machine.home / ".pi/agent"
    choose_session_dir(project / ".pi", None if setting == "the user's own" else setting)
    choose_session_dir(agent, "the user's own")
    folder = machine.home / "kept" if "~" in setting else project / setting
    path = Session(cwd=str(project)).prompt(1).write(folder)
    Session(2, START + 2).prompt(10).write(path.with_suffix("") / "run", "session.jsonl")
    Session(3, START + 3, str(project)).prompt(100).write(folder / "node_modules/fixtures")
    Session(6, START + 6, "/home/of/whoever/committed/it").prompt(100).write(folder)
    if known_by == "a session":
        Session(4, cwd=str(project)).user().write(machine.sessions)
    if known_by == "trust":
        (agent / "trust.json").write_text(json.dumps({str(project): True}))
    assert machine.total(cwd=project if known_by == "being in it" else None)["total_tokens"] == 22
    packed = Session(5, START + 5, str(project)).prompt(1000)
    (folder / f"{packed.name}.gz").write_bytes(gzip.compress(b"".join(packed.lines())))
    assert machine.total()["total_tokens"] == 2022


SAVED = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "blank lines": lambda data: b"\n \n" + data.replace(b"\n", b"\n\n"),
    "no last newline": bytes.rstrip,
    "two entries a line": lambda data: data.replace(b"\n", b"", 3),
    "zeros after a crash": lambda data: data.replace(b"\n", b"\n\0\0\0", 2),
    "appended to itself": lambda data: data + data,
    "a line twice": lambda data: data + data.splitlines(True)[-1],
    "gzip": gzip.compress,
}


@pytest.mark.parametrize("change", SAVED.values(), ids=SAVED)
def test_a_saved_copy_gives_the_same_spans(machine, tmp_path, change):
    clean = three_prompts().write(tmp_path / "clean")
    (tmp_path / "odd").mkdir()
    odd = os.fsdecode(bytes(tmp_path) + b"/odd/caf\xe9 [1] 100%.JSONL")
    with open(odd, "wb") as file:
        file.write(change(clean.read_bytes()))
    spans = [api.spans(path, config=machine.config) for path in (clean, tmp_path / "odd")]
    assert spans[0].equals(spans[1])
    assert machine.send(tmp_path / "odd").intake.torn == {}


def test_a_torn_line_is_named_and_its_whole_entry_kept(machine):
    session = three_prompts()
    lines = session.lines()
    lines[2] = lines[2][:60]  # fused to the next
    lines.insert(4, b"junk \xff\n")
    (path := session.write(machine.sessions)).write_bytes(b"".join(lines))
    for _ in range(2):
        done = machine.run("report", "--format", "json")
        assert [line.split(": ")[0] for line in done.stderr.splitlines()] == [
            f"{path}:3",
            f"{path}:4",
        ]
        found = json.loads(done.stdout)["total"]
        assert (found["prompts"], found["total_tokens"]) == (3, 110)


def test_line_numbers_hold_across_blocks(machine, monkeypatch):
    monkeypatch.setattr(jsonl, "BLOCK_BYTES", 300)
    session = three_prompts()
    session.write(machine.sessions).write_bytes(b"".join([*session.lines(), b"{torn\n"]))
    assert list(machine.send().intake.torn.values()) == [[8]]


def test_an_entry_quoted_inside_a_torn_one_is_not_counted(machine):
    quoted = Session(2, START + 5).user().reply(5000).entries
    session = three_prompts().result(details={"transcript": quoted, "after": "x" * 50})
    path = session.write(machine.sessions)
    path.write_bytes(path.read_bytes()[:-40])
    assert machine.total()["total_tokens"] == 111


@pytest.mark.parametrize(
    "odd",
    [
        {"model": 7},
        {"timestamp": "noon"},
        {"timestamp": 1e30},
        {"durationMs": float("nan")},
        {"content": [None, 3, {"type": "text", "text": {}}]},
        {"content": "half \ud83d a pair"},
        {"usage": {"input": -1, "cacheRead": "x", "cacheWrite": 1e99, "output": "9", "cost": []}},
    ],
    ids=str,
)
def test_an_odd_field_loses_no_other(machine, backend, odd):
    Session().user().reply(9, **odd).write(machine.sessions)
    assert machine.send().intake.torn == {}
    assert backend.tokens == 9


def test_a_torn_header_is_made_up_for_by_the_files_name(machine, backend):
    session = three_prompts()
    path = session.write(machine.sessions)
    path.write_bytes(path.read_bytes()[30:])
    machine.send()
    assert backend.tokens == 111
    assert {span["attributes"]["session.id"] for span in backend.spans} == {session.id}


def test_nesting_past_the_limit_loses_one_line(machine):
    path = three_prompts().write(machine.sessions)
    path.write_bytes(path.read_bytes() + b'{"type":"custom","data":' + b"[" * 10**5 + b"\n")
    account = machine.upload()
    assert (account["lines_skipped"], machine.backend.tokens) == (1, 111)


def test_a_line_past_the_limit_is_refused(machine, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_LINE_BYTES", 1 << 20)
    Session().user("x" * 3_000_000).write(machine.sessions)
    with pytest.raises(api.ReplayError, match="line 2 is longer than 1 MiB"):
        api.sessions(config=machine.config)


UNREADABLE = {
    "format 4 is newer": b'{"type":"session","version":4,"id":"x"}\n',
    "format 5 is newer": b'{"kind":"header","v":5}\n',
    "UTF-16": b"".join(Session(9).lines()).decode().encode("utf-16"),
    "ended before": gzip.compress(os.urandom(999))[:-20],
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_an_unreadable_file_is_named_each_time_and_the_rest_goes_on(machine, cause):
    three_prompts().write(machine.sessions)
    (bad := machine.sessions / "bad.jsonl").write_bytes(UNREADABLE[cause])
    (machine.sessions / "notes.jsonl").write_text('{"a": 1}\nplain text\n')
    for _ in range(2):
        account = machine.upload(code=1)
        [problem] = account["problems"]
        assert problem.startswith(f"{bad}: ") and cause in problem
        assert (account["files_skipped"], account["lines_skipped"]) == (1, 0)
    assert machine.backend.tokens == 111


def test_a_folder_that_links_to_itself_is_read_once(machine):
    three_prompts().write(machine.sessions)
    (machine.sessions / "loop").symlink_to(machine.sessions)
    assert machine.upload()["files"] == 1


def test_no_sessions_says_where_it_looked(machine):
    done = machine.run("report", "--format", "json")
    assert str(machine.sessions) in done.stderr
    assert not any(json.loads(done.stdout)["total"].values())
    assert "no such file" in machine.run("report", "nowhere", code=2).stderr


def test_a_gzip_file_that_is_cut_short_keeps_its_entries(machine):
    path = three_prompts().write(machine.sessions, "cut.jsonl.gz")
    path.write_bytes(gzip.compress(path.read_bytes())[:-8])
    assert machine.total(code=1)["total_tokens"] == 111


def test_a_gzip_file_may_not_inflate_without_end(machine, monkeypatch):
    monkeypatch.setattr(inflating, "FLOOR_BYTES", 1 << 20)
    path = three_prompts().write(machine.sessions, "bomb.jsonl.gz")
    path.write_bytes(gzip.compress(path.read_bytes() + b"\n" * 5_000_000))
    with pytest.raises(api.ReplayError, match="inflates to over 1 MiB"):
        api.sessions(config=machine.config)


def test_one_bad_entry_hides_nothing_else_in_its_folder(machine):
    tokens = write_many(machine.sessions, 20)
    (machine.sessions / "loop").symlink_to("loop")
    (machine.sessions / "vars").write_text("PKG_NAME=shop")
    account = machine.upload(machine.sessions, code=1)
    assert (len(account["problems"]), machine.backend.tokens) == (1, tokens)
