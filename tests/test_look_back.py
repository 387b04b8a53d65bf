"""`list` and `show`: text comes from the files, redacted, to a terminal, and is never stored."""

import gzip
import json
import os
import pty
import re
import shutil
import subprocess
from contextlib import suppress

import pytest
from rich.cells import cell_len

from replay import api
from tests.support.machine import ROOT, scenario
from tests.support.markers import everything_in
from tests.support.sessions import DAY, START, Session, iso

TOKEN = "ghp_" + "aB3dE5fG7h" * 3 + "J9kL1m"
TEXT = "--with-content"


def ran(session, command, output, cost=100, **result):
    session.reply(cost, ["bash"], text="")
    session.replies[-1]["content"][1]["arguments"] = {"timeout": 5, "command": command}
    return session.result(text=output, **result)


@pytest.fixture
def cart(machine):
    session = Session(1).user("Why is the cart off by a cent?\nSince Tuesday. 合計が違います。")
    ran(
        session,
        'grep -rn "round(" shop',
        f"ok\n\x1b[31mError: Überlauf\x1b[0m\x1b]0;x\x07 {TOKEN}",
        isError=True,
    )
    session.reply(text="It rounds each line.").user("Fix it.").reply(text="Fixed.")
    return session.write(machine.sessions)


def on_a_terminal(machine, *args, **env):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout"), theirs)
    env = machine.env | {"TERM": "xterm", "COLUMNS": "80", "LINES": "50"} | env
    with subprocess.Popen([*machine.command, *args], env=env, **streams):
        os.close(theirs)
        printed = b""
        with suppress(OSError):
            while piece := os.read(ours, 4096):
                printed += piece
    return printed.decode()


def test_show_reads_like_the_session(machine, cart):
    lines = machine.run("show", "last", TEXT, COLUMNS=80).stdout.splitlines()
    assert [re.sub(r"(?<=\w) {3,}", " | ", line) for line in lines[7:13]] == [
        "prompt 1  14:13 | 1.1s | $0.2000",
        "│ > Why is the cart off by a cent? Since Tuesday. 合計が違います。",
        "├ turn 1  chat large | 600ms | $0.1000",
        '│ └ bash [failed]  grep -rn "round(" shop | 100ms',
        r"│     ! Error: Überlauf\x1b]0;x\x07 [REDACTED]",
        "└ turn 2 | 500ms | $0.1000",
    ]
    assert lines[13] == "  = It rounds each line."
    assert b"cart off" not in everything_in(machine.data)


@pytest.mark.parametrize("args", [["list"], ["show", "last"], ["list", "--grep", "cart"]])
@pytest.mark.parametrize("form", [[], ["--format", "json"]])
def test_text_is_for_a_terminal_unless_it_is_asked_for(machine, cart, args, form):
    assert "cart off" not in machine.run(*args, *form, FI_CAPTURE_CONTENT=1).stdout
    assert "cart off" in machine.run(*args, *form, TEXT).stdout
    printed = on_a_terminal(machine, *args, *form)
    assert "cart off" in printed and TOKEN not in printed
    assert not re.search("[\x00-\x09\x0b\x0c\x0e-\x1f]", printed)


@pytest.mark.slow
def test_a_long_session_goes_through_the_pager(machine, cart):
    assert "paged" not in on_a_terminal(machine, "show", "last", PAGER="sed s/^/paged/")
    assert "paged" in on_a_terminal(machine, "show", "last", PAGER="sed s/^/paged/", LINES="5")


def test_with_the_source_gone_the_rest_is_shown(machine, cart):
    machine.upload(TEXT)
    cart.unlink()
    done = machine.run("show", "last", TEXT)
    assert "bash [failed]" in done.stdout and "cart" not in done.stdout
    assert "files are gone" in done.stderr
    assert "files are gone" in machine.run("list", "--grep", "cart").stderr


@pytest.mark.slow
def test_text_comes_from_a_bundle_or_a_recording_that_has_it(machine, cart):
    for name, flags in (("plain.zip", []), ("content.zip", [TEXT])):
        machine.run("export", "-o", name, *flags)
    assert "without content" in machine.run("show", "last", "plain.zip", TEXT).stderr
    assert "= It rounds each line." in machine.run("show", "last", "content.zip", TEXT).stdout
    [row] = machine.json("list", "content.zip", "--grep", '"ROUND("', TEXT)["rows"]
    assert (row["title"][:10], row["match"]) == ("Why is the", 'grep -rn "round(" shop')
    recordings = ROOT / "tests/released/format-1/plain/replay/recordings"
    [row] = [row for row in machine.json("list", recordings, TEXT)["rows"] if row["title"]][:1]
    assert row["title"][:20] in machine.run("show", row["id"], recordings, TEXT).stdout
    assert machine.json("list", recordings, "--grep", row["title"][:20].upper())["rows"]


@pytest.mark.parametrize(
    ("needle", "line"),
    [
        ("TUESDAY", "Since Tuesday. 合計が違います。"),
        ("合計", "Since Tuesday. 合計が違います。"),
        ("each LINE.", "It rounds each line."),
        ('"round("', 'grep -rn "round(" shop'),
        ("üBERLAUF", "\x1b[31mError: Überlauf\x1b[0m\x1b]0;x\x07 [REDACTED]"),
        (TOKEN[:12], None),
        ("toolResult", None),
        ("c.rt", None),
    ],
)
@pytest.mark.parametrize("saved", ["escaped", "raw and zipped"])
def test_grep_finds_what_was_said_and_no_secret(machine, cart, needle, line, saved):
    if saved != "escaped":
        entries = (
            json.dumps(json.loads(row), ensure_ascii=False) for row in cart.read_text().splitlines()
        )
        cart.with_suffix(".jsonl.gz").write_bytes(
            gzip.compress("\r\n".join(entries).encode("utf-8-sig"))
        )
        cart.unlink()
    found = api.list_sessions(grep=needle, with_content=True, config=machine.config)
    assert [row["match"] for row in found.to_dicts()] == [line] * bool(line)


def test_grep_reaches_the_end_of_a_long_result(machine):
    ran(Session().user(), "make", "line\n" * 300_000 + "the needle\nmore").write(machine.sessions)
    assert machine.json("list", "--grep", "needle", TEXT)["rows"][0]["match"] == "the needle"


def test_list_folds_subagents_in_and_gives_ids_that_show_takes(machine, cart):
    shutil.copytree(scenario("omp/subagents"), machine.sessions / "omp")
    shutil.copytree(scenario("pi/same-session-id"), machine.sessions / "same")
    named = Session(0x21, START + DAY).prompt().entry("session_info", name="Old name")
    named.entry("session_info", name="New name").write(machine.sessions)
    rows = machine.json("list", TEXT)["rows"]
    assert [row["last_activity"] for row in rows] == sorted(
        (row["last_activity"] for row in rows), reverse=True
    )
    assert [row["title"] for row in rows][-2:] == [
        "New name",
        "Why is the cart off by a cent? Since Tuesday. 合計が違います。",
    ]
    assert sum(row["cost"] for row in rows) == pytest.approx(machine.total()["cost"])
    assert [(row["prompts"], row["subagents"]) for row in rows if row["agent"] == "omp"] == [(3, 2)]
    for row in rows:
        assert api.show(row["id"], config=machine.config).trace_id == row["trace_id"]
    assert rows[-1]["id"] == Session(1).id[:-1]
    dearest = machine.json("list", "--sort", "cost", "--top", "1")
    assert (dearest["rows"][0]["session"], dearest["rows_left_out"]) == (Session(1).id, 5)
    assert len(machine.json("list", "--until", "2026-09-21", "--where", "repo=shop")["rows"]) == 1


@pytest.mark.slow
def test_show_takes_a_file_with_its_subagents(machine):
    [file] = scenario("omp/subagents").glob("*/*.jsonl")
    lines = machine.run("show", file).stdout.splitlines()
    task = next(index for index, line in enumerate(lines) if " task " in line)
    assert "subagent CartCheck" in lines[task + 1]
    assert f"${machine.total(file.parent)['cost']:.4f}" in lines[2]
    assert machine.json("show", file, "--prompt", "2")["root"]["number"] == 2
    assert "has 3" in machine.run("show", file, "--prompt", "4", code=2).stderr


@pytest.mark.parametrize("width", [80, 160])
@pytest.mark.slow
def test_folding_keeps_what_cost_most(machine, width):
    session = Session().user("合計 " * 200)
    for turn in range(1, 501):
        if turn == 400:
            session.entry("compaction", usage={"output": 5})
        is_loop = 100 <= turn < 200
        ran(session, "make " * (9 if is_loop else turn), "x", 20_000 if turn == 333 else 100 + turn)
    session.failure().reply().write(machine.sessions)
    lines = machine.run("show", "last", TEXT, COLUMNS=width).stdout.splitlines()
    assert len(lines) < 90 and max(map(cell_len, lines)) <= width
    for wanted in (
        "turn 333 ",
        "turns 101-199 [loop]",
        "compaction",
        "turn 501 [failed: overload]",
    ):
        assert any(wanted in line for line in lines), wanted
    folds = [
        float(line.rpartition("$")[2]) for line in lines if "… turns" in line and "loop" not in line
    ]
    assert max(folds) < machine.total()["cost"] / 20
    whole = machine.run("show", "last", "--prompt", "1", TEXT, COLUMNS=width).stdout
    assert whole.count("bash") == 500 and whole.partition("Time")[2].count("合計") == 200
    assert max(map(cell_len, whole.splitlines())) <= width


def test_many_prompts_fold_but_not_a_failure(machine):
    session = Session()
    for number in range(300):
        session.user().failure() if number == 150 else session.prompt()
    session.write(machine.sessions)
    lines = machine.run("show", session.id[:5]).stdout.splitlines()
    assert len(lines) < 80 and any("chat large" in line and "failed" in line for line in lines)
    assert len(machine.run("show", "last", "--all").stdout.splitlines()) == 5 + 299 * 4 + 2


def test_a_session_is_found_by_its_name(machine):
    Session(1).prompt().entry("session_info", name="Cart rounding").write(machine.sessions)
    omp = Session(2, START + DAY, agent="omp").prompt(7)
    omp.entries[0]["title"] = "More rounding"
    omp.write(machine.sessions)
    machine.run("export", "-o", "all.zip", TEXT)
    # Only Pi's spans carry a name.
    for paths, names in (([], ["More rounding"]), (["all.zip"], [])):
        rows = machine.json("list", *paths, "--grep", "ROUNDING", TEXT)["rows"]
        assert [row["match"] for row in rows] == [*names, "Cart rounding"]


def test_a_search_with_no_match_has_the_columns_of_one_with(machine, cart):
    none, some = (api.list_sessions(grep=word, config=machine.config) for word in ("zz", "cart"))
    assert (none.height, some.height) == (0, 1)
    assert dict(none.schema) == dict(some.schema)


@pytest.mark.parametrize("passed", [170, 300, 5000])
@pytest.mark.parametrize("flags", [(), ("--prompt", "1")])
def test_a_long_result_keeps_the_reason_at_its_end(machine, passed, flags):
    output = "tests/test_a.py::ok PASSED\n" * passed + f"FAILED test_tax {TOKEN}\n    assert 1 == 2"
    ran(Session().user(), "pytest", output, isError=True).reply().write(machine.sessions)
    shown = machine.run("show", "last", TEXT, *flags).stdout
    assert "FAILED test_tax [REDACTED]" in shown
    assert ("[…]" in shown) == (bool(flags) and passed > 170)
    assert ("      assert 1 == 2" in shown) == bool(flags)


def test_a_page_has_the_whole_session_and_no_excluded_text(machine):
    Session().prompt(1000).wait(3 * DAY).prompt(2000).write(machine.sessions)
    machine.run("show", "last", "-o", "all.html", TEXT)
    machine.run("show", "last", "-o", "late.html", TEXT, "--since", iso(START + DAY)[:10])
    assert (machine.home / "late.html").read_text() == (machine.home / "all.html").read_text()
    machine.configure('exclude = ["/home/dev/shop"]')
    assert "exclude" in machine.run("show", "last", "-o", "no.html", TEXT, code=2).stderr
    assert not (machine.home / "no.html").exists()
    machine.run("show", "last", "-o", "no.html")


def test_a_models_path_stays_out_of_the_page(machine):
    Session().user().reply(model=(path := "/home/dev/private/q.gguf")).write(machine.sessions)
    page = machine.run("report", "--model", path, "--format", "html").stdout
    assert "only model q.gguf" in page
    assert "private" not in page
