"""The HTML report in real Chromium, on a desktop and on a phone."""

import json
import random
import shutil
from datetime import date, timedelta
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from replay import api
from replay.render import page as page_module
from tests.support.backend import Backend
from tests.support.machine import Machine, scenario
from tests.support.sessions import DAY, HOUR, MINUTE, START, Session
from tests.test_waste import call

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
HOSTILE = "</script><!--<img src=x onerror=alert(1)>&'\"#"
TEAMS = {"ana": "payments", "ben": "payments", "cy": "platform"}
REPOS = ("checkout-service-europe-west", "checkout-service-europe-east", "docs")
LAST_DAY, DEAR_DAY = date(2026, 9, 21), "2026-09-11"


def write_year(folder, seed):
    """A session on most days, with cache misses, failures and loops."""
    chance = random.Random(seed)
    for age in chance.sample(range(365), 200):
        start, cwd = START - age * DAY - chance.randrange(6 * HOUR), f"/src/{chance.choice(REPOS)}"
        session, size = Session(chance.getrandbits(128), start, cwd), 6000
        model = chance.choice(["large", "large", "small"] + ["next"] * 3 * (age < 90))
        for _ in range(chance.randint(1, 4)):
            session.wait(chance.choice([1, 1, 9]) * MINUTE).user()
            for _ in range(chance.randint(1, 6)):
                read, size = size * (chance.random() > 0.08), size + chance.randint(100, 4000)
                tool, fails = chance.choice(["read", "edit", "bash"]), chance.random() < 0.1
                for _ in range(7 if chance.random() < 0.01 else 1):
                    call(session, 0, read, size - read, [tool], model=model)
                    session.result(text="x" * (size % 97), isError=fails)
            if chance.random() < 0.05:
                session.failure(chance.choice(["429 slow down", "529 overloaded"]), model=model)
            call(session, 0, size, 50, model=model)
        session.write(folder)


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """The lead's machine, with a folder of a year's bundles."""
    root, backend = tmp_path_factory.mktemp("team"), Backend()
    lead = Machine(root / "lead", backend)
    (bundles := lead.home / "bundles").mkdir()
    for seed, (user, name) in enumerate(TEAMS.items()):
        machine = Machine(root / user, backend)
        machine.configure(f'user = "{user}"\nshare = ["repo"]\n[labels]\nteam = "{name}"')
        write_year(machine.sessions, seed)
        if user == "ana":
            Session(0xDEA2 << 112, START - 10 * DAY, "/src/docs").user().reply(250_000).write(
                machine.sessions
            )
        machine.run("export", "-o", bundles)
    lead.run("report", "bundles", "-o", "year.html")
    yield lead
    backend.close()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture(params=[1280, 390])
def page(browser, request):
    """It may ask for nothing, log nothing and raise nothing."""
    page, events = browser.new_page(viewport={"width": request.param, "height": 800}), []
    for event in ("request", "console", "pageerror", "dialog"):
        page.on(event, lambda detail: events.append(getattr(detail, "url", detail)))
    yield page
    assert [event for event in events if not str(event).startswith("file:")] == []
    assert page.evaluate("document.documentElement.scrollWidth") <= request.param
    page.close()


def drawn(page):
    page.wait_for_function("() => main.dataset.view === location.hash", timeout=10_000)
    return page


def visit(page, file, **settings):
    page.goto(file.as_uri() + (f"#{urlencode(settings)}" if settings else ""))
    return drawn(page)


def click(place, name):
    place.get_by_role("link", name=name, exact=True).first.click()
    drawn(getattr(place, "page", place))


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def rows(page, title, part="tbody"):
    """The first cell and the last of each."""
    cells = "row => [row.firstChild.textContent, row.lastChild.textContent]"
    return [tuple(row.evaluate(cells)) for row in card(page, title).locator(f"{part} tr").all()]


def figure(page, title):
    entry = page.locator(".figures div").filter(has=page.get_by_text(title, exact=True))
    return entry.locator("dd").evaluate("entry => entry.firstChild.textContent")


def dollars(cost):
    return f"${cost:,.2f}" if cost >= 1 or not cost else f"${cost:.4f}"


def amount(text):
    return float(text.strip("~$+").replace(",", ""))


def test_from_the_dearest_day_to_the_call_that_caused_it(team, page):
    visit(page, team.home / "year.html")
    click(card(page, "By day"), "Cost")
    dearest = team.json("report", "bundles", "--top", "1")["rows"][0]
    assert rows(page, "By day")[0] == (DEAR_DAY, dollars(dearest["cost"]))
    click(card(page, "By day"), DEAR_DAY)
    assert figure(page, "Cost") == dollars(dearest["cost"])
    assert rows(page, "By session")[0] == ("dea20000", "$250.00")
    click(page, "dea20000")
    assert rows(page, "Prompts")[1] == ("turn 1large", "$250.00")
    page.reload()
    assert figure(drawn(page), "Cost") == "$250.00"
    page.go_back()
    assert figure(drawn(page), "Cost") == dollars(dearest["cost"])
    page.go_back()
    assert figure(drawn(page), "Cost") == dollars(team.total("bundles")["cost"])


def test_random_filters_give_the_commands_totals(team, page):
    chance = random.Random(page.viewport_size["width"])
    choices = {
        "model": ["large", "small"],
        "repo": REPOS,
        "team": [*TEAMS.values()],
        "user": [*TEAMS],
    }
    for _ in range(12):
        where = {
            key: chance.choice(choices[key])
            for key in chance.sample([*choices], chance.randint(0, 2))
        }
        since, until = sorted(LAST_DAY - timedelta(chance.randrange(360)) for _ in range(2))
        options = {"where": where, "since": since, "until": until, "config": team.config}
        with api.reporting(team.home / "bundles", **options) as reporter:
            total, waste = reporter.usage().total, reporter.waste().usage.total
            before = reporter.usage(compare=True).total["previous_cost"]
        visit(
            page,
            team.home / "year.html",
            **{"from": since, "to": until},
            **{f"only.{k}": v for k, v in where.items()},
        )
        if not total["sessions"]:
            expect(page.get_by_text("No calls in this view")).to_be_visible()
            continue
        counts = {"Sessions": total["sessions"], "Prompts": total["prompts"]}
        counts["Errors"] = total["provider_errors"] + total["tool_errors"]
        assert {title: amount(figure(page, title)) for title in counts} == counts
        costs = [amount(figure(page, title)) for title in ("Cost", "Waste")]
        assert costs == pytest.approx([total["cost"], waste["waste_cost"]], abs=0.0051)
        for title in ("By session", "By model", "By team", "By day"):
            assert rows(page, title, "tfoot") == [("Total", figure(page, "Cost"))]
        if before:
            shown = card(page, "Change by model").locator("tfoot td").nth(1).text_content()
            assert amount(shown) == pytest.approx(before, abs=0.0051)


def test_controls_bars_and_the_keyboard_narrow_everything(team, page):
    visit(page, team.home / "year.html")
    page.get_by_label("Team", exact=True).select_option("platform")
    page.get_by_label("From", exact=True).fill("2026-09-01")
    flags = "--where", "team=platform", "--since", "2026-09-01"
    expect(page.locator(".figures")).to_contain_text(dollars(team.total("bundles", *flags)["cost"]))
    bar = page.locator(".plot a[href]").first
    day, _, cost = bar.get_attribute("aria-label").partition(": ")
    bar.focus()
    page.keyboard.press("Enter")
    assert [row[0] for row in rows(drawn(page), "By day")] == [day]
    assert amount(figure(page, "Cost")) == pytest.approx(amount(cost), abs=0.0051)
    assert [row[0] for row in rows(page, "By user")] == ["cy"]
    click(page, "Remove team: platform")
    expect(page.get_by_label("Team", exact=True)).to_have_value("All")


def test_waste_and_errors_lead_to_their_sessions(team, page):
    visit(page, team.home / "year.html")
    click(page, "Loops")
    worst = team.json("report", "bundles", "--waste", "--by", "session", "--sort", "loop_cost")[
        "rows"
    ][0]
    [(name, cost), *_] = rows(page, "Sessions with loop")
    assert worst["session"].startswith(name) and amount(cost) == pytest.approx(
        worst["loop_cost"], abs=0.0051
    )
    click(card(page, "Tools"), "bash")
    [bash] = team.json("report", "bundles", "--tool", "bash", "--by", "tool")["rows"]
    assert rows(page, "Sessions with bash errors", "tfoot") == [("Total", str(bash["tool_errors"]))]


def test_a_name_stands_whole_beside_its_cost_in_readable_type(team, page):
    visit(page, team.home / "year.html")
    assert {row[0] for row in rows(page, "By repo")} == set(REPOS)
    for cell in page.locator("tr > :last-child").all()[:80]:
        box = cell.bounding_box()
        assert box["x"] + box["width"] <= page.viewport_size["width"]
    sizes = "all => all.map(element => parseFloat(getComputedStyle(element).fontSize))"
    assert min(page.locator("body :visible").evaluate_all(sizes)) >= 11
    for media, background in (("screen", "rgb(17, 20, 26)"), ("print", "rgba(0, 0, 0, 0)")):
        page.emulate_media(media=media, color_scheme="dark")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == background


def test_the_page_says_what_it_covers_and_lacks(machine, page):
    old = Session(1, START - 9 * DAY, "/home/erin/secret-plans/shop").user().reply(93_000)
    old.wait(9 * DAY).user().reply(8000).user().reply(5000, model="small").write(machine.sessions)
    Session(2, START - 9 * DAY, "/home/erin/work/shop").user().reply(1000).write(machine.sessions)
    (machine.sessions / "broken.jsonl").write_text("x", "utf-16")
    flags = (
        "--since",
        "2026-09-20",
        "--until",
        "2026-09-22",
        "--model",
        "large",
        "--tz",
        "Asia/Tokyo",
    )
    machine.run(
        "report",
        *flags,
        "--project",
        "/home/erin/secret-plans/shop",
        "-o",
        file := machine.home / "x.html",
        code=1,
    )
    header = visit(page, file).locator("header").inner_text()
    for told in (
        "2026-09-20 to 2026-09-22",
        "Asia/Tokyo",
        "only model large",
        "only project shop",
        "broken.jsonl",
    ):
        assert told in header
    assert figure(page, "Cost") == rows(page, "By session")[0][1] == "$8.00"
    card(page, "By session").locator("tbody a").click()
    assert figure(drawn(page), "Cost") == "$8.00" and rows(page, "Prompts")[0][0].startswith(
        "prompt 2"
    )
    assert "erin" not in file.read_text() and "secret-plans" not in file.read_text()
    machine.run("report", "-o", file, code=1)
    assert {row[0] for row in rows(visit(page, file), "By project")} == {
        "secret-plans/shop",
        "work/shop",
    }


def test_estimates_sort_as_they_show_and_names_stay_text(machine, page, tmp_path):
    name = HOSTILE.replace("/", "")
    session = Session(1, cwd=f"/{HOSTILE}").user().reply(100, cost=0, model="free")
    session.user().reply(5000, model=name).user().reply(7, cost=0, model="odd").write(
        machine.sessions
    )
    rates = {"input_cost_per_token": 1, "output_cost_per_token": 1}
    (prices := tmp_path / "prices.json").write_text(json.dumps({"free": rates}))
    machine.run("report", "--prices", prices, "-o", file := machine.home / "x.html")
    visit(page, file)
    assert rows(page, "By model") == [
        ("free", "~$100.00"),
        (name, "$5.00"),
        ("odd", "unpriced"),
    ]
    assert "7 tokens are unpriced" in page.locator("header").inner_text()
    card(page, "By session").locator("tbody a").click()
    assert figure(drawn(page), "Cost") == "$105.00+"
    page.go_back()
    click(card(drawn(page), "By model"), name)
    assert figure(page, "Cost") == "$5.00"


def test_subagents_are_inside_and_text_comes_only_on_request(machine, page):
    folder, file = scenario("omp/subagents"), machine.home / "x.html"
    machine.run("show", "last", folder, "-o", file)
    assert "Review the shop" not in file.read_text()
    machine.run("show", "last", folder, "-o", file, "--with-content")
    assert figure(visit(page, file), "Cost") == dollars(machine.total(folder)["cost"])
    expect(page.locator(".asked").first).to_contain_text("Review the shop")
    click(page, "prompt 1")
    click(page, "subagent CartCheck")
    found = {name.split("prompt")[0][:18]: cost for name, cost in rows(page, "Prompts")}
    assert (found["subagent CartCheck"], len(rows(page, "Prompts"))) == ("$0.0128", 14)


def test_calls_that_do_not_fit_are_left_to_show(machine, page, monkeypatch):
    for number in (1, 2):
        session = Session(number << 124).user()
        for turn in range(300):
            session.reply(number * 1000 + turn * turn, ["read"]).wait(turn).result()
        session.write(machine.sessions)
    with api.reporting(config=machine.config) as reporter:
        whole = json.loads(page_module.page(reporter).split('id="data">')[1].split("</script>")[0])
        monkeypatch.setattr(page_module, "MAX_BYTES", len(json.dumps(whole, separators=",:")) - 100)
        (file := machine.home / "x.html").write_text(page_module.page(reporter), "utf-8")
    for number, told in ((1, "replay show 10000000 --prompt 1"), (2, "turn 300")):
        visit(page, file, session=f"{number}0000000")
        assert figure(page, "Cost") == dollars(machine.total("--session", str(number))["cost"])
        assert told in card(page, "Prompts").inner_text()


def test_no_data_and_a_broken_address(machine, team, page):
    machine.run("report", "-o", file := machine.home / "x.html")
    expect(visit(page, file).get_by_text("No calls in this view")).to_be_visible()
    visit(page, team.home / "year.html", **{"from": "soon", "session": "none", "sort.day": "?"})
    assert figure(page, "Cost") == dollars(team.total("bundles")["cost"])


def test_a_period_that_the_page_holds_in_part_is_not_compared(team, page):
    team.run("report", "bundles", "--since", "2026-08-30", "--until", LAST_DAY, "-o", "cut.html")
    file = team.home / "cut.html"
    assert "on the period before" in visit(page, file).locator("main").inner_text()
    told = visit(page, file, **{"from": "2026-09-01"}).locator("main").inner_text()
    assert "on the period before" not in told
    assert "this page has nothing before 2026-08-07" in told
