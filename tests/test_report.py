import csv
import io
import json
import sys

import polars as pl
import pytest

from replay import api
from tests.support.machine import SAMPLES, scenario
from tests.support.sessions import DAY, HOUR, MINUTE, START, Session

#: 2026-09-21 18:14 UTC, one minute before midnight in Kathmandu.
EVENING = START + 4 * HOUR + 40_000


def column(report, key, field):
    return {row[key]: row[field] for row in report["rows"]}


def test_days_follow_the_zone_and_sessions_stay_distinct(machine):
    Session(start=EVENING).prompt(1).wait(2 * MINUTE).prompt(10).write(machine.sessions)
    assert column(machine.json("report"), "day", "total_tokens") == {"2026-09-21": 22}
    for report in (
        machine.json("report", "--tz", "Asia/Kathmandu"),
        machine.json("report", TZ="Asia/Kathmandu"),
    ):
        assert column(report, "day", "total_tokens") == {"2026-09-21": 2, "2026-09-22": 20}
        assert (report["total"]["sessions"], report["timezone"]) == (1, "Asia/Kathmandu")
    assert machine.total("--tz", "Asia/Kathmandu", "--until", "2026-09-21")["total_tokens"] == 2


def test_weeks_begin_on_monday(machine):
    Session().prompt().wait(6 * DAY).prompt().wait(4 * DAY).prompt().write(machine.sessions)
    rows = machine.json("report", "--by", "week,month")["rows"]
    found = [(row["week"], row["month"], row["prompts"]) for row in rows]
    assert found == [("2026-09-21", "2026-09", 2), ("2026-09-28", "2026-10", 1)]


def test_purposes_and_unmetered_calls(machine):
    paths = scenario("omp/subagents"), scenario("omp/compaction")
    report = machine.json("report", *paths, "--by", "purpose")
    assert column(report, "purpose", "model_calls") == {
        "main": 9,
        "subagent": 4,
        "auto-thinking": 0,
        "compaction": 0,
    }
    assert column(report, "purpose", "unmetered_calls")["compaction"] == 1
    assert "unmetered" in machine.run("report", *paths, "--by", "purpose").stdout


def test_filters(machine):
    Session(1).user().reply(1, model="small").user().reply(20).write(machine.sessions)
    Session(2, START + 1, "/home/dev/blog").prompt(300).write(machine.sessions)
    assert machine.total("--model", "sm*")["total_tokens"] == 1
    assert machine.total("--project", "shop", "--model", "large")["total_tokens"] == 20
    assert machine.total("--tool", "read")["tool_calls"] == 1
    assert "No calls" in machine.run("report", "--since", "2030-01-01").stderr


def test_unpriced_tokens_are_never_free_and_can_be_estimated(machine, tmp_path):
    usage = {"input": 1000, "cacheRead": 100, "cacheWrite": 10, "output": 1}
    Session().user().reply(usage=usage).user().reply(5, cost=0, model="odd").write(machine.sessions)
    assert "unpriced" in machine.run("report").stdout.splitlines()[2]
    rates = {
        "input_cost_per_token": 1,
        "output_cost_per_token": 4,
        "cache_read_input_token_cost": 0.1,
    }
    (prices := tmp_path / "prices.json").write_text(json.dumps({"acme/large": rates, "spec": "x"}))
    found = machine.total("--prices", prices)
    assert (found["estimated_cost"], found["estimated_tokens"], found["cost"]) == (1024, 1111, 0)
    assert "~$1,024.00+" in machine.run("report", "--prices", prices).stdout


def test_the_error_report(machine):
    session = Session().user().failure("429 slow down").reply(10, ["bash", "bash"])
    session.result(0, isError=True, durationMs=40).result(1, durationMs=90).reply(
        10, durationMs=300
    )
    session.user().failure("401 bad key", usage={"input": 5, "cacheRead": 15, "cost": {"total": 2}})
    session.user().reply(3, stopReason="aborted").write(machine.sessions)
    report = machine.json("report", "--errors")
    expected = {"provider_errors": 2, "recovered": 1, "failed_prompts": 1, "aborts": 1}
    expected |= {
        "lost_seconds": 1.04,
        "lost_cost": 2,
        "aborted_cost": 0.003,
        "cache_hit_rate": 0.75,
    }
    assert {key: report["total"][key] for key in expected} == pytest.approx(expected)
    kinds = {row["error_kind"]: row["recovered"] for row in report["error_kinds"]}
    assert kinds == {"rate_limit": 1, "auth": 0}
    [tool], [model] = report["tools"], report["models"]
    assert (tool["tool_error_rate"], tool["latency_p50_ms"], tool["latency_p95_ms"]) == (
        0.5,
        40,
        90,
    )
    assert (model["latency_p50_ms"], model["latency_p95_ms"]) == (300, 500)
    assert report["sessions"][0]["session"] == session.id


@pytest.mark.parametrize("args", [["--by", "day,model"], ["--errors"]])
def test_every_format_has_the_same_rows(machine, tmp_path, args):
    for ending in ("csv", "parquet"):
        machine.run("report", SAMPLES, *args, "-o", tmp_path / f"report.{ending}")
    frames = pl.read_csv(tmp_path / "report.csv"), pl.read_parquet(tmp_path / "report.parquet")
    assert frames[0].rows() == frames[1].rows() != []


@pytest.mark.parametrize(
    "args", [["--errors"], ["--format", "html"], ["--errors", "--format", "csv"]]
)
def test_every_report_can_be_empty(machine, args):
    assert machine.run("report", *args).stdout


@pytest.mark.parametrize(
    "args",
    [
        "report",
        "report --errors",
        "report --by session,model",
        "report --by user",
        "show last",
        "list --with-content",
        "report --errors --by day",
        "report --compare",
    ],
)
def test_output_fits_80_columns(machine, args):
    printed = machine.run(*args.split(), SAMPLES, COLUMNS=80).stdout
    assert max(map(len, printed.splitlines())) <= 80


def test_names_stay_text_everywhere(machine):
    name = "=1+1;@x\x1b[31m</script><img src=x>\n'\"[bold]"
    Session(cwd=f"/{name}").user().reply(1, [name], model=name).result(isError=True).write(
        machine.sessions
    )
    by = "--by", "model,tool,project"
    review = ["upload", "--fields", "--with-content"]
    for args in (["report", *by], ["report", "--errors"], ["show", "last"], review):
        printed = machine.run(*args).stdout
        assert "\x1b" not in printed and "[bold]" in printed
    rows = list(csv.DictReader(io.StringIO(machine.run("report", *by, "--format", "csv").stdout)))
    assert rows[0]["model"].startswith("'=1+1;'@x\\x1b")
    assert "<img" not in machine.run("report", *by, "--format", "html").stdout
    assert machine.json("report", *by)["rows"][0]["model"] == name


@pytest.mark.parametrize(
    ("args", "accepted"),
    [
        (["--by", "colour"], "provider"),
        (["--tz", "Berlin"], "Europe/Berlin"),
        (["--since", "1/2"], "YYYY"),
    ],
)
def test_a_wrong_value_lists_what_is_accepted(machine, args, accepted):
    assert accepted in machine.run("report", *args, code=2).stderr


def test_a_session_file_is_never_an_output(machine):
    path = Session().prompt().write(machine.sessions)
    before = path.read_bytes()
    for command in ("report", "export"):
        machine.run(command, "-o", path, code=2)
    assert path.read_bytes() == before


def test_an_ambiguous_prefix_lists_the_matches(machine):
    told = machine.run("show", "nightly", scenario("pi/same-session-id"), code=2).stderr
    trace = told.splitlines()[1].split()[2]
    assert "/home/dev/shop" in told and "/home/dev/blog" in told
    assert "nightly" in machine.run("show", trace, scenario("pi/same-session-id")).stdout


def test_the_api_gives_frames(machine):
    sessions, spans = (get(SAMPLES, config=machine.config) for get in (api.sessions, api.spans))
    assert sessions.height == spans["trace_id"].n_unique()
    assert sessions["cost"].sum() == pytest.approx(spans["cost"].sum())
    assert "tool" in api.errors(SAMPLES, config=machine.config)["section"]


@pytest.mark.parametrize("command", ["report", "upload"])
def test_a_repeat_run_imports_nothing_heavy(machine, command):
    Session().prompt().write(machine.sessions)
    machine.run(command)
    machine.command = [sys.executable, "-X", "importtime", "-m", "replay"]
    imported = {line.split("|")[-1].strip() for line in machine.run(command).stderr.splitlines()}
    assert "sqlite3" in imported and not imported & {"polars", "pyarrow", "requests", "rich"}
