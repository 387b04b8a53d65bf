"""`report --waste`, `--compare`, `--budget`, prices, and the flat table."""

import json
import random
import re
import time
from datetime import UTC, datetime

import polars as pl
import pytest

from replay import api
from replay.rollup.prices import Prices
from tests.support.machine import ROOT, SAMPLES
from tests.support.sessions import DAY, MINUTE, START, Session

#: Dollars for a thousand tokens.
RATES = {"input": 0.010, "cacheRead": 0.001, "cacheWrite": 0.020, "output": 0.050}
HEADS = ("cache_miss", "loop", "recovery")


def call(session, fresh=0, read=0, written=0, tools=(), priced=True, **fields):
    """It has 100 tokens of output, which cost $0.005."""
    usage = {"input": fresh, "cacheRead": read, "cacheWrite": written, "output": 100}
    cost = {kind: count * RATES[kind] / 1000 * priced for kind, count in usage.items()}
    return session.reply(
        tools=tools, usage=usage | {"cost": cost | {"total": sum(cost.values())}}, **fields
    )


def waste(machine, *args):
    return machine.total("--waste", *args)


def only(fields, found):
    return {name: found[name] for name in fields}


def test_cache_misses_by_cause(machine):
    session = call(call(Session().user(), written=10_000), read=10_000, written=2_000)
    call(session.wait(6 * MINUTE).user(), written=13_000)  # 12,000 * (0.020 - 0.001)
    call(session.user(), fresh=5_000, read=4_000, written=5_000)  # 9,000 * (0.015 - 0.001)
    call(session.wait(6 * MINUTE).user(), fresh=14_000, model="other")  # 14,000 * (0.010 - 0.001)
    session.write(machine.sessions)
    call(Session(2, START - DAY).user(), read=50, model="other").write(machine.sessions)
    expected = {"cache_miss_calls": 3, "cache_miss_cost": 0.48, "waste_cost": 0.48}
    expected |= {"cache_miss_idle_cost": 0.228, "cache_miss_other_cost": 0.126}
    expected |= {"cache_miss_model_change_cost": 0.126}
    for flags in ([], ["--since", "2026-09-21"]):
        assert only(expected, waste(machine, *flags)) == pytest.approx(expected)
    shown = machine.run("show", "last").stdout
    assert all(f"[cache miss: {cause}]" in shown for cause in ("idle", "other", "model change"))


@pytest.mark.parametrize(
    ("before", "after", "misses"),
    [
        ({"written": 4096}, {"fresh": 4096}, 1),
        ({"written": 4095}, {"fresh": 5000}, 0),
        ({"written": 8000}, {"fresh": 7999}, 0),
        ({"written": 8000}, {"fresh": 4001, "read": 3999}, 1),
        ({"written": 8000}, {"fresh": 4000, "read": 4000}, 0),
        ({"fresh": 8000, "model": "plain"}, {"fresh": 9000, "model": "plain"}, 0),
    ],
)
def test_where_a_cache_miss_begins(machine, before, after, misses):
    call(call(Session().user(), **before).user().failure().user(), **after).write(machine.sessions)
    call(Session(2).user(), read=1).write(machine.sessions)
    assert api.waste(config=machine.config)["cache_miss_calls"].item() == misses


@pytest.mark.parametrize(("turns", "calls"), [(4, 0), (5, 4), (300, 299)])
def test_a_loop_counts_all_its_calls_but_the_first(machine, turns, calls):
    session = Session().user().reply(10, ["edit"]).result(text="other size", isError=True)
    for _ in range(turns):
        session.reply(100, ["edit", "read"]).result(0, "no match", isError=True).result(1)
    session.reply(1).write(machine.sessions)
    found = waste(machine)
    assert (found["loop_calls"], found["loop_cost"]) == (calls, pytest.approx(calls / 10))
    assert found["recovery_cost"] == found["waste_cost"] == pytest.approx(turns / 10 + 0.001)
    assert found["waste_share"] == pytest.approx(found["waste_cost"] / found["cost"])


def test_recovery_stays_in_its_prompt_and_leads_the_error_report(machine):
    session = (
        Session().user().failure(usage={"input": 1, "cost": {"total": 1}}).reply(2000, ["bash"])
    )
    session.result(isError=True).reply(4000, ["bash"]).result().reply(8000)
    session.user().failure().user().reply(16_000).write(machine.sessions)
    assert only(["recovery_calls", "recovery_cost"], waste(machine)) == {
        "recovery_calls": 2,
        "recovery_cost": 6,
    }
    report = machine.json("report", "--errors", "--by", "repo")
    expected = {"repo": "shop", "lost_cost": 1, "recovery_cost": 6, "error_cost": 7}
    assert only(expected, report["rows"][0]) == expected
    assert "and $7.00; $6.00 of it to recover" in machine.run("report", "--errors").stdout


def test_unpriced_waste_is_never_free_and_can_be_estimated(machine, tmp_path):
    session = call(Session().user(), read=1, written=9_999, priced=False)
    call(session.user(), written=10_000, tools=["bash"], priced=False).result(isError=True)
    call(session, read=10_000, priced=False).write(machine.sessions)
    for flag in ("--waste", "--errors"):
        rows = machine.run("report", flag).stdout.splitlines()
        assert all(
            "unpriced" in row
            for row in rows
            if row.startswith(("Cache m", "Reco", "Waste,", "Lost"))
        )
    (prices := tmp_path / "prices.json").write_text(json.dumps({"large": litellm(RATES)}))
    expected = {"cache_miss_cost": 0.19, "recovery_cost": 0.015, "waste_unpriced_tokens": 0}
    assert only(expected, waste(machine, "--prices", prices)) == pytest.approx(expected)


def litellm(rates):
    names = "input_cost_per_token", "cache_read_input_token_cost", "cache_creation_input_token_cost"
    return dict(
        zip((*names, "output_cost_per_token"), (r / 1000 for r in rates.values()), strict=True)
    )


def random_sessions(folder, seed):
    chance = random.Random(seed)
    for number in range(1, 7):
        session, size = (
            Session(number, START + number * DAY // 3, f"/src/{number % 2}").user(),
            3000,
        )
        for _ in range(chance.randint(5, 40)):
            size, how = size + chance.randint(0, 900), chance.random()
            read = chance.choice([0, size // 3, size - 100, size - 100])
            model, priced = chance.choice([("a", True), ("a", True), ("b", True), ("c", False)])
            for _ in range(chance.choice([1, 1, 1, 6])):
                call(session, size - read, read, tools=["bash"], model=model, priced=priced)
                session.result(text="x" * round(how * 50), isError=how < 0.2)
            if how > 0.8:
                (session.failure() if how > 0.9 else session.reply(0)).wait(9 * MINUTE).user()
        session.write(folder)


@pytest.mark.parametrize("seed", range(5))
def test_rows_add_up_no_finding_exceeds_the_spend_and_a_bundle_agrees(machine, seed):
    random_sessions(machine.sessions, seed)
    api.export(output=(bundle := machine.home / "all.zip"), settle=0, config=machine.config)
    total = api.waste(config=machine.config).drop("^.*_share$")
    assert all(total[f"{head}_cost"].item() > 0 for head in HEADS)
    for by in ("day", "model,repo", "session,tool"):
        rows = api.waste(by=by, config=machine.config)
        assert rows.select(total.columns).sum().row(0) == pytest.approx(total.row(0))
        for row in rows.to_dicts():
            heads = [row[f"{head}_cost"] for head in HEADS]
            assert 0 <= min(heads) <= max(heads) <= row["waste_cost"] <= row["cost"]
            assert row["waste_cost"] <= sum(heads) + 1e-9
    for ask in (api.waste, api.errors):
        own, bundled = (
            ask(*paths, by="model,session", config=machine.config) for paths in ([], [bundle])
        )
        assert own.equals(bundled)


def test_each_of_the_worst_comes_with_the_command_that_opens_it(machine):
    random_sessions(folder := machine.home / "my sessions", 1)
    report = machine.json("report", folder, "--waste")
    worst = report["prompts"][0]
    assert worst["waste_cost"] == max(row["waste_cost"] for row in report["prompts"])
    assert (
        worst["command"]
        == f"replay show {worst['session']} '{folder}' --prompt {worst['prompt_index']}"
    )
    assert report["sessions"][0]["command"] in machine.run("report", folder, "--waste").stdout


def test_compare_sort_and_top(machine):
    days = {"2026-08-31": ("old", 1000), "2026-09-01": ("big", 2000), "2026-09-30": ("small", 300)}
    days |= {"2026-08-01": ("big", 500), "2026-07-31": ("big", 7), "2026-08-29": ("small", 40)}
    for number, (day, (model, tokens)) in enumerate(days.items(), 1):
        start = round(datetime.fromisoformat(f"{day}T12:00Z").timestamp() * 1000)
        Session(number, start).user().reply(tokens, model=model).write(machine.sessions)

    def compared(*flags, by="model"):
        rows = machine.json("report", "--compare", "--by", by, *flags)["rows"]
        return [(row[by], row["cost"], row["previous_cost"]) for row in rows]

    month = "--since", "2026-09", "--until", "2026-09"
    assert compared(*month) == [("big", 2, 0.5), ("small", 0.3, 0.04), ("old", 0, 1)]
    assert compared(*month, "--sort", "previous_cost", "--top", "1") == [("old", 0, 1)]
    assert compared("--since", "2026-08-31", "--until", "2026-09-01", by="day") == [
        ("2026-08-31", 1, 0.04),
        ("2026-09-01", 2, 0),
    ]
    top = machine.json("report", "--top", "2")
    assert [row["day"] for row in top["rows"]] == ["2026-09-01", "2026-08-31"]
    assert (top["total"]["cost"], top["total"]["cost_per_prompt"]) == pytest.approx(
        (3.847, 3.847 / 6)
    )
    assert "+300%" in machine.run("report", "--compare", "--by", "model", *month).stdout
    assert "cost_per_prompt" in machine.run("report", "--sort", "colour", code=2).stderr


def test_the_budget_is_for_this_month(machine, monkeypatch):
    now = round(time.time() * 1000)
    Session(1, now - 5000).user().reply(10_000).write(machine.sessions)
    Session(2, now - 32 * DAY).user().reply(99_000).write(machine.sessions)
    assert "$10.00 of $10.01. Forecast" in machine.run("report", "--budget", "10.01").stdout
    assert machine.json("report", "--budget", "10", "--until", "9d", code=1)["budget"]["is_spent"]
    Session(3).user().reply(7000).write(machine.sessions)
    monkeypatch.setattr("time.time", lambda: datetime(2026, 9, 22, tzinfo=UTC).timestamp())
    with api.reporting(config=machine.config) as reporter:
        assert reporter.budget(50)[:4] == ("2026-09", 50, 7, pytest.approx(10))


@pytest.mark.parametrize(
    ("provider", "served", "asked", "found"),
    [
        ("github-copilot", None, "claude-opus-4.6", "claude-opus-4-6"),
        ("google-ai-ultra", None, "pro-3", "gemini/pro-3"),
        ("zai-coding", None, "GLM-5", "zai/glm-5"),
        ("router", "pro-3", "auto", "pro-3"),
        ("router", "unheard-of", "auto", "auto"),
        ("google", None, "pro", None),
    ],
)
def test_a_model_is_matched_by_alias_version_and_who_served_it(
    tmp_path, provider, served, asked, found
):
    names = [
        "github_copilot/claude-opus-4.6",
        "claude-opus-4-6",
        "gemini/pro-3",
        "pro-3",
        "zai/glm-5",
        "auto",
    ]
    table = {
        name: {"input_cost_per_token": n, "output_cost_per_token": n}
        for n, name in enumerate(names)
    }
    (file := tmp_path / "prices.json").write_text(json.dumps(table), "utf-8-sig")
    rates = Prices(file).rates(provider, served, asked)
    assert (rates and names[int(rates[0])]) == found


@pytest.mark.parametrize("hour", [{"cacheWrite1h": 400}, {"cttl": {"ephemeral1h": 400}}])
def test_one_hour_writes_repricing_and_sorting_by_what_is_shown(machine, tmp_path, hour):
    session = Session().user().reply(usage={"cacheWrite": 1000, **hour}, model="free")
    session.user().reply(100, cost=9).user().reply(1, cost=0.5, model="odd").write(machine.sessions)
    rates = litellm(RATES) | {"cache_creation_input_token_cost_above_1hr": 0.03}
    (prices := tmp_path / "prices.json").write_text(json.dumps({"free": rates, "large": rates}))
    api.export(output=(bundle := machine.home / "all.zip"), config=machine.config)
    rows = api.rollup(bundle, by="model", prices=prices, config=machine.config)
    assert rows["model"].to_list() == ["free", "large", "odd"]
    assert rows["estimated_cost"][0] == pytest.approx(600 * 0.00002 + 400 * 0.03)
    total = machine.total("--prices", prices, "--reprice")
    assert (total["cost"], total["recorded_cost"]) == pytest.approx((12.012 + 0.005 + 0.5, 9.5))
    machine.run("report", "--reprice", code=2)


def test_tables_have_no_empty_column_no_bare_dash_and_one_precision(machine):
    call(Session().user(), written=200_000, tools=["read"]).result().write(machine.sessions)
    call(Session(2).user(), fresh=30, model="small").write(machine.sessions)
    head, _, *rows = machine.run("report", "--by", "model,branch").stdout.splitlines()[:4]
    assert [" | ".join(re.split("  +", line)[1:]) for line in (head, *rows)] == [
        "Branch | Sessions | Calls | Input | Cache write | Output | Tokens | Cost | Per prompt",
        "(no branch) | 1 | 1 | 200.0k | 200.0k | 100 | 200.1k | $4.01 | $4.01",
        "(no branch) | 1 | 1 | <0.1k | 0 | 100 | 0.1k | $0.01 | $0.01",
    ]


def test_the_flat_table_has_each_span_once_under_the_reports_keys(machine):
    machine.configure('[labels]\nteam = "web"\nkind = "staff"')
    for copy in ("a", "b"):
        Session().prompt().write(machine.sessions / copy)
    machine.run("export", "-o", own := machine.home / "own.parquet")
    assert (
        pl.read_parquet(own).select("team", "label_kind", "repo").rows()
        == [("web", "staff", None)] * 7
    )
    machine.run("export", SAMPLES, "--settle", "0", "-o", file := machine.home / "spans.parquet")
    flat, keys = pl.read_parquet(file), ["day", "agent", "session", "model", "purpose"]
    summed = flat.filter(kind="chat").group_by(keys).agg(pl.sum("total_tokens"))
    report = api.rollup(SAMPLES, by=keys, config=machine.config).filter(pl.col("total_tokens") > 0)
    assert set(report.select(summed.columns).rows()) == {row for row in summed.rows() if row[-1]}
    assert flat["span_id"].is_unique().all() and not flat["input"].count()
    manual = (ROOT / "docs/reports.md").read_text()
    assert [name for name in flat.columns if f"`{name}`" not in manual] == []
    machine.run("export", "--since", "2030-01-01", "-o", file)
    assert pl.read_parquet(file).schema == flat.schema


def failing(number, start, **fields):
    session = call(Session(number, start).user(), fresh=number, tools=["bash"], **fields)
    return call(session.result(isError=True), fresh=1000 * number, **fields)


@pytest.mark.parametrize("kind", ["--waste", "--errors"])
def test_the_worst_are_of_the_compared_period_and_heed_top(machine, kind):
    now = int(time.time() * 1000) - 5000
    sessions = [failing(1, now), failing(2, now), failing(3, now - 100 * DAY)]
    for session in sessions:
        session.write(machine.sessions)
    found = machine.json("report", kind, "--compare")
    assert {row["session"] for row in found["sessions"]} == {s.id for s in sessions[:2]}
    assert sum(row["recovery_cost"] for row in found["sessions"]) == pytest.approx(0.04)
    assert len(machine.json("report", kind, "--top", "1")["sessions"]) == 1
    assert "--by" in machine.run("report", kind, "--sort", "cost", code=2).stderr


def test_what_is_unpriced_or_estimated_never_looks_known(machine, tmp_path):
    failing(1, int(time.time() * 1000) - 5000, priced=False).write(machine.sessions)
    failing(2, int(time.time() * 1000) - 2 * DAY).write(machine.sessions)
    compared = machine.run("report", "--since", "1d", "--by", "model", "--compare").stdout
    assert "unpriced" in compared
    assert "%" not in compared
    rates = {"input_cost_per_token": 1e-3, "output_cost_per_token": 1e-3}
    (prices := tmp_path / "prices.json").write_text(json.dumps({"large": rates}))
    for kind in ("--waste", "--errors"):
        told = machine.run("report", kind, "--by", "model", "--since", "1d", "--prices", prices)
        assert "~$1.10" in told.stdout
        assert " $1.10" not in told.stdout
