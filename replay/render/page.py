"""The report as one HTML file that asks for nothing from the network."""

from collections import Counter
from datetime import date, timedelta

import jinja2

from replay import __version__
from replay.render import charts, reports, story, text
from replay.rollup import folding
from replay.rollup.fields import Row, periods_of
from replay.rollup.reporter import Reporter
from replay.rollup.tree import trees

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


def page(reporter: Reporter, by: tuple[str, ...]) -> str:
    job, grouped = reporter.job, reporter.usage
    days, failures = grouped("day", "model"), reporter.health()
    tables = [grouped(*keys) for keys in dict.fromkeys([("model",), ("project",), by])]
    for key in ("repo", "user", *sorted(reporter.query.labels)):
        owners = grouped(key)
        if any(row[key] for row in owners.rows) and by != (key,):
            tables.insert(0, owners)
    tables.append(grouped("session", "project"))
    costliest = [row["trace_id"] for row in grouped("trace_id").rows[:WATERFALLS]]
    failing = [row["trace_id"] for row in failures.sessions[:WATERFALLS]]
    drawn = trees(job, costliest + failing)
    return _TEMPLATES.get_template("page.html").render(
        version=__version__,
        days=[row["day"] for row in days.rows],
        total=days.total,
        notes=[*reports.usage_notes(days)],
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
        story=story,
        folding=folding,
    )


def _charts(rows: list[Row]) -> list[charts.Chart]:
    first, last = (date.fromisoformat(rows[end]["day"]) for end in (0, -1))
    days = [first + timedelta(offset) for offset in range((last - first).days + 1)]
    unit = "day" if len(days) <= 92 else "week" if len(days) <= 730 else "month"
    periods = list(dict.fromkeys(periods_of(day)[unit] for day in days))
    rows = [
        row
        | {"period": periods_of(date.fromisoformat(row["day"]))[unit]}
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
