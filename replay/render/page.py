"""The report as one HTML file that asks for nothing from the network."""

from collections import Counter
from datetime import date, timedelta

import jinja2

from replay import __version__
from replay.job import Job
from replay.render import charts, reports, text, waterfall
from replay.render.text import Row
from replay.rollup.filters import Filters
from replay.rollup.health import health
from replay.rollup.prices import Prices
from replay.rollup.tree import trees
from replay.rollup.usage import Usage, usage

MAX_TABLE_ROWS = 200
WATERFALLS = 5
WATERFALL_LINES = 60
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("replay.render", "."),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)


def page(job: Job, by: tuple[str, ...], where: Filters, prices: Prices | None) -> str:
    def grouped(*keys: str) -> Usage:
        return usage(job, keys, where, prices)

    days, failures = grouped("day", "model"), health(job, where)
    tables = [grouped(*keys) for keys in dict.fromkeys([("model",), ("project",), by])]
    users = grouped("user")
    if any(row["user"] for row in users.rows) and by != ("user",):
        tables.insert(0, users)
    tables.append(grouped("session", "project"))
    costliest = [row["trace_id"] for row in grouped("trace_id").rows[:WATERFALLS]]
    failing = [row["trace_id"] for row in failures.sessions[:WATERFALLS]]
    drawn = trees(job, costliest + failing)
    return _TEMPLATES.get_template("page.html").render(
        version=__version__,
        days=[row["day"] for row in days.rows],
        total=days.total,
        notes=reports.usage_notes(days),
        charts=_charts(days.rows) if days.rows else [],
        tables=tables,
        health=failures,
        waterfalls={
            "Costliest sessions": drawn[: len(costliest)],
            "Failing sessions": drawn[len(costliest) :],
        },
        max_rows=MAX_TABLE_ROWS,
        max_lines=WATERFALL_LINES,
        moment=job.selection.moment,
        text=text,
        reports=reports,
        waterfall=waterfall,
    )


def _charts(rows: list[Row]) -> list[charts.Chart]:
    first, last = (date.fromisoformat(rows[end]["day"]) for end in (0, -1))
    days = [first + timedelta(offset) for offset in range((last - first).days + 1)]
    unit = "day" if len(days) <= 92 else "week" if len(days) <= 730 else "month"

    def period(day: date) -> str:
        monday = day - timedelta(day.weekday())
        return {"day": str(day), "week": str(monday), "month": str(day)[:7]}[unit]

    periods = list(dict.fromkeys(map(period, days)))
    rows = [
        row
        | {"period": period(date.fromisoformat(row["day"]))}
        | {"cost": row["cost"] + row.get("estimated_cost", 0)}
        for row in rows
    ]

    def rate(title: str, part: str, whole: str) -> charts.Chart:
        sums: Counter[tuple[str, str]] = Counter()
        for row in rows:
            sums.update({(row["period"], field): row[field] for field in (part, whole)})
        shares = [sums[at, part] / (sums[at, whole] or 1) for at in periods]
        return charts.chart(f"{title} by {unit}", periods, {"": shares}, text.percent)

    return [
        charts.by_model(f"Spend by {unit}", rows, periods, "cost", text.money),
        charts.by_model(f"Tokens by {unit}", rows, periods, "total_tokens", text.short),
        rate("Provider error rate", "provider_errors", "model_calls"),
        rate("Tool error rate", "tool_errors", "tool_calls"),
    ]
