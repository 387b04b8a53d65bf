"""The reports on errors and on waste, as text."""

from collections.abc import Callable, Iterator

from replay.render import text
from replay.render.columns import (
    comparison_columns,
    cost_cell,
    cost_column,
    key_column,
    shown_cost,
    sparse_table,
    with_total,
    without_zeros,
)
from replay.render.reports import usage_notes
from replay.render.text import Column, duration, percent, whole
from replay.rollup.fields import Row
from replay.rollup.health import Health
from replay.rollup.usage import PREVIOUS
from replay.rollup.waste import CAUSES, Waste

_HEADS = {"cache_miss": "Cache misses", "loop": "Loops", "recovery": "Recovery"}
_HAS_CALLS = ("model_calls", "total_tokens", f"{PREVIOUS}model_calls")


def _seconds(value: float) -> str:
    return duration(value * 1000)


def health_sections(health: Health) -> Iterator[tuple[str, list[Column], list[Row]]]:
    """The title, columns and rows of each table in the error report."""
    time_lost = Column("Time lost", "lost_seconds", _seconds, 3)
    latency = [Column(f"p{rank}", f"latency_p{rank}_ms", duration) for rank in (50, 95)]
    failed, rate = (
        Column("Failed", "provider_errors", whole),
        Column("Rate", "provider_error_rate", percent),
    )
    sections = {
        "Models": (
            health.models,
            [
                *(key_column("model"), Column("Calls", "model_calls", whole), failed, rate),
                *(Column("Aborts", "aborts", whole, 3), *latency),
                Column("TTFT", "ttft_p50_ms", duration, 2),
                Column("Cache", "cache_hit_rate", percent, 1),
            ],
        ),
        "Provider errors": (
            health.error_kinds,
            [
                *(key_column("error_kind"), failed, Column("Recovered", "recovered", whole)),
                *(time_lost, cost_column("Cost lost", health.error_kinds, "lost_", 2)),
            ],
        ),
        "Tools": (
            health.tools,
            [
                *(key_column("tool"), Column("Runs", "tool_calls", whole)),
                *(
                    Column("Failed", "tool_errors", whole),
                    Column("Rate", "tool_error_rate", percent),
                ),
                *(*latency, time_lost),
            ],
        ),
        "Worst sessions": (
            health.sessions,
            [
                *(key_column("session"), Column("Failed prompts", "failed_prompts", whole, 1)),
                *(
                    Column("Provider", "provider_errors", whole),
                    Column("Tool", "tool_errors", whole),
                ),
                *(time_lost, cost_column("Cost lost", health.sessions, "lost_", 2)),
                cost_column("Recovery", health.sessions, "recovery_"),
            ],
        ),
    }
    for title, (rows, columns) in sections.items():
        if rows:
            yield title, without_zeros(columns, rows), rows


def health_summary(total: Row) -> list[tuple[str, str]]:
    def failed(part: str, of: str, rate: str) -> str:
        return f"{total[part]:,} of {total[of]:,} ({percent(total[rate])})"

    provider = failed("provider_errors", "model_calls", "provider_error_rate")
    lost, recovery = (
        cost_cell(total, head).replace("unpriced", "unpriced tokens")
        for head in ("error_", "recovery_")
    )
    lost += f"; {recovery} of it to recover" * bool(total["recovery_cost"])
    return [
        ("Lost to errors", f"{_seconds(total['lost_seconds'])} and {lost}"),
        ("Failed prompts", f"{total['failed_prompts']:,} of {total['prompts']:,}"),
        ("Provider errors", f"{provider}, {total['recovered']:,} recovered by a retry"),
        ("Tool errors", failed("tool_errors", "tool_calls", "tool_error_rate")),
        ("Aborted calls", f"{total['aborts']:,}, costing {cost_cell(total, 'aborted_')}"),
        ("Cache hit rate", percent(total["cache_hit_rate"])),
    ]


def health_tables(health: Health, width: int | None) -> str:
    usage = health.usage
    sections = [
        f"{title}\n{text.table(columns, rows, None, width)}"
        for title, columns, rows in health_sections(health)
    ]
    if usage.by:
        rows = with_total(usage)
        columns = [
            *map(key_column, usage.by),
            Column("Calls", "model_calls", whole, 2),
            *(
                Column("Failed", "provider_errors", whole),
                Column("Rate", "provider_error_rate", percent, 1),
            ),
            *(
                Column("Tool errors", "tool_errors", whole),
                Column("Rate", "tool_error_rate", percent, 1),
            ),
            *(
                Column("Time lost", "lost_seconds", _seconds, 3),
                cost_column("Cost lost", rows, "error_"),
            ),
            *comparison_columns(usage, rows, "error_"),
        ]
        sections = [
            sparse_table(columns, rows[:-1], width, rows[-1]),
            *sections[-1:] * bool(health.sessions),
        ]
    summary = health_summary(health.total)
    if usage.periods:
        summary[1:1] = [("Period before", cost_cell(health.total, f"{PREVIOUS}error_"))]
    return "\n\n".join([text.pairs(summary), *sections, "\n".join(usage_notes(usage))])


def waste_tables(waste: Waste, opener: Callable[[Row], str], width: int | None) -> str:
    """The waste report as text. `opener` gives the command that shows a session or a prompt."""
    usage, total = waste.usage, waste.usage.total
    sections = [_waste_summary(total, width)]
    if usage.by:
        rows = with_total(usage)
        columns = [
            *(*map(key_column, usage.by), cost_column("Spend", rows, spare=1)),
            *(cost_column(title, rows, f"{head}_", 2) for head, title in _HEADS.items()),
            *(cost_column("Waste", rows, "waste_"), Column("Share", "waste_share", _share)),
            *comparison_columns(usage, rows, "waste_"),
        ]
        with_calls = [row for row in rows[:-1] if any(row.get(name) for name in _HAS_CALLS)]
        sections.append(sparse_table(columns, with_calls, width, rows[-1]))
    for title, worst in (("Worst sessions", waste.sessions), ("Worst prompts", waste.prompts)):
        if rows := [row | {"open": opener(row), "mostly": _mostly(row)} for row in worst]:
            columns = [
                cost_column("Waste", rows, "waste_"),
                Column("Mostly", "mostly", spare=1),
                *[key_column("repo", 2)] * any(row["repo"] for row in rows),
                Column("Open it with", "open", is_whole=True),
            ]
            sections.append(f"{title}\n{sparse_table(columns, rows, width)}")
    return "\n\n".join([*sections, "\n".join(usage_notes(usage))])


def _share(value: float | None) -> str:
    return percent(value) if value else ""


def _mostly(row: Row) -> str:
    return _HEADS[max(_HEADS, key=lambda head: (row[f"{head}_cost"], row[f"{head}_calls"]))].lower()


def _waste_summary(total: Row, width: int | None) -> str:
    spend = shown_cost(total)

    def finding(title: str, head: str) -> Row:
        calls, cost = total[f"{head}calls"], total[f"{head}cost"]
        is_unpriced = calls and not cost and total["waste_unpriced_tokens"]
        return total | {
            "finding": title,
            "calls": calls,
            "share": cost and cost / spend,
            "its_cost": cost,
            "its_unpriced_tokens": total.get(f"{head}unpriced_tokens", int(is_unpriced)),
            f"{PREVIOUS}its_cost": total.get(f"{PREVIOUS}{head}cost"),
            f"{PREVIOUS}its_unpriced_tokens": total.get(f"{PREVIOUS}{head}unpriced_tokens", 0),
        }

    rows = [finding(_HEADS["cache_miss"], "cache_miss_")]
    causes = (finding(f"  {cause.replace('_', ' ')}", f"cache_miss_{cause}_") for cause in CAUSES)
    rows += [row for row in causes if row["calls"]]
    rows += [finding("Loops", "loop_"), finding("Recovery from errors", "recovery_")]
    rows.append(finding("Waste, each call once", "waste_"))
    columns = [Column("Finding", "finding"), Column("Calls", "calls", whole)]
    columns += [cost_column("Cost", rows, "its_"), Column("Of spend", "share", _share)]
    columns += [cost_column("Before", rows, f"{PREVIOUS}its_")] * (f"{PREVIOUS}cost" in total)
    spent = f"Of {cost_cell(total)} spent in all."
    return f"{text.table(columns, rows[:-1], rows[-1], width)}\n{spent}"
