"""The HTML report in real Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.machine import SAMPLES
from tests.support.sessions import Session, write_many

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
HOSTILE = "</script><img src=x onerror=alert(1)>"


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_draws_sorts_and_asks_for_nothing(machine, scheme):
    write_many(machine.sessions, 60)
    Session(99, cwd=HOSTILE).user().reply(999, [HOSTILE], model=HOSTILE).write(machine.sessions)
    machine.run("report", machine.sessions, SAMPLES, "-o", file := machine.home / "report.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, events = browser.new_page(color_scheme=scheme), []
        for event in ("request", "console", "pageerror", "dialog"):
            page.on(event, lambda detail: events.append(getattr(detail, "url", detail)))
        page.goto(file.as_uri())

        charts = page.locator("svg").all()
        assert len(charts) == 4
        assert all(chart.locator(".bar rect").last.bounding_box()["height"] > 0 for chart in charts)
        assert page.locator(".waterfall i").first.is_visible()
        assert HOSTILE in page.locator(".legend").first.inner_text()
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (background == "rgb(17, 20, 26)") == (scheme == "dark")

        table = page.locator("table.sortable").first
        for descending in (True, False):
            table.get_by_text("Tokens").click()
            column = table.locator("tbody td:nth-last-child(2)").all()
            values = [float(cell.get_attribute("data-value")) for cell in column]
            assert values == sorted(values, reverse=descending) and len(set(values)) > 2
        assert events == [file.as_uri()]
