"""The columns and wording of the reports, for the terminal and the page alike."""

from typing import TYPE_CHECKING

from replay.render import text
from replay.render.text import Column, duration, money, percent, plural, short, whole
from replay.rollup.fields import Row
from replay.rollup.usage import Usage

if TYPE_CHECKING:
    from replay.rollup.health import Health


def cost_cell(row: Row) -> str:
    """Unpriced tokens are never shown as free."""
    estimated, cost = row.get("estimated_tokens", 0), row["cost"] + row.get("estimated_cost", 0)
    if row["unpriced_tokens"] > estimated and not cost:
        return "unpriced"
    if row.get("unmetered_calls") and not row["total_tokens"]:
        return "unmetered"
    return "~" * bool(estimated) + money(cost) + "+" * bool(row["unpriced_tokens"] > estimated)


def display_rows(rows: list[Row]) -> list[Row]:
    """Adds the sums that a table shows in one column."""
    return [
        row
        | {
            "errors": (errors := row["provider_errors"] + row["tool_errors"]),
            "error_rate": errors / (row["model_calls"] + row["tool_calls"] or 1),
            "calls": row["model_calls"] + row["side_calls"],
            "input": row["total_tokens"] - row["output_tokens"],
        }
        for row in rows
    ]


def usage_columns(usage: Usage) -> list[Column]:
    by = usage.by
    columns = [Column(key.replace("_", " ").capitalize(), key) for key in by]
    if "session" not in by:
        columns += [Column("Sessions", "sessions", whole, 5)]
    columns += [Column("Calls", "calls", whole, 2)]
    if "tool" in by or usage.total["tool_calls"] > 0 == usage.total["model_calls"]:
        columns += [Column("Tool runs", "tool_calls", whole)]
    if "user" in by:
        return [
            *columns,
            Column("Error rate", "error_rate", percent, 1),
            Column("Tokens", "total_tokens", short),
            Column("Cost", "cost", money, 0, cost_cell),
            Column("Last active", "last_activity", lambda at: at[:16].replace("T", " "), 1),
        ]
    return [
        *columns,
        Column("Errors", "errors", whole, 1),
        Column("Input", "input", short, 4),
        Column("Cached", "cache_read_tokens", short, 6),
        Column("Output", "output_tokens", short, 4),
        Column("Tokens", "total_tokens", short),
        Column("Cost", "cost", money, 0, cost_cell),
    ]


def usage_notes(usage: Usage) -> list[str]:
    total, notes = usage.total, [f"Time zone: {text.name(usage.timezone)}."]
    if estimated := total.get("estimated_tokens", 0):
        estimate = money(total["estimated_cost"])
        notes += [
            f"~ includes {estimate}, an estimate for {estimated:,} tokens with no recorded cost."
        ]
    if unpriced := total["unpriced_tokens"] - estimated:
        notes += [f"Costs leave out {unpriced:,} unpriced tokens. --prices FILE estimates them."]
    if unmetered := total["unmetered_calls"]:
        notes += [f"Unmetered: {plural(unmetered, 'compaction')}, billed with no usage record."]
    return notes


def usage_table(usage: Usage, width: int | None) -> str:
    *rows, total = display_rows([*usage.rows, usage.total | dict.fromkeys(usage.by[:1], "Total")])
    body = text.table(usage_columns(usage), rows, total, width)
    return "\n".join([body, "", *usage_notes(usage)])


def _seconds(value: float) -> str:
    return duration(value * 1000)


_LOST = [
    Column("Time lost", "lost_seconds", _seconds, 2),
    Column("Cost lost", "lost_cost", money, 3),
]
_LATENCY = [Column("p50", "latency_p50_ms", duration), Column("p95", "latency_p95_ms", duration)]
#: Each section's field in `Health`, its title and its columns.
HEALTH_SECTIONS = {
    "models": (
        "Models",
        [
            Column("Model", "model"),
            Column("Calls", "model_calls", whole),
            Column("Failed", "provider_errors", whole),
            Column("Rate", "provider_error_rate", percent),
            Column("Aborts", "aborts", whole, 3),
            *_LATENCY,
            Column("TTFT", "ttft_p50_ms", duration, 2),
            Column("Cache", "cache_hit_rate", percent, 1),
        ],
    ),
    "error_kinds": (
        "Provider errors",
        [
            Column("Kind", "error_kind"),
            Column("Errors", "provider_errors", whole),
            Column("Recovered", "recovered", whole),
            *_LOST,
        ],
    ),
    "tools": (
        "Tools",
        [
            Column("Tool", "tool"),
            Column("Runs", "tool_calls", whole),
            Column("Failed", "tool_errors", whole),
            Column("Rate", "tool_error_rate", percent),
            *_LATENCY,
            _LOST[0],
        ],
    ),
    "sessions": (
        "Worst sessions",
        [
            Column("Session", "session"),
            Column("Failed prompts", "failed_prompts", whole),
            Column("Provider", "provider_errors", whole),
            Column("Tool", "tool_errors", whole),
            *_LOST,
        ],
    ),
}


def health_summary(total: Row) -> list[tuple[str, str]]:
    def failed(part: str, of: str, rate: str) -> str:
        return f"{total[part]:,} of {total[of]:,} ({percent(total[rate])})"

    provider = failed("provider_errors", "model_calls", "provider_error_rate")
    return [
        ("Failed prompts", f"{total['failed_prompts']:,} of {total['prompts']:,}"),
        ("Provider errors", f"{provider}, {total['recovered']:,} recovered by a retry"),
        ("Tool errors", failed("tool_errors", "tool_calls", "tool_error_rate")),
        ("Lost to errors", f"{_seconds(total['lost_seconds'])} and {money(total['lost_cost'])}"),
        ("Aborted calls", f"{total['aborts']:,}, costing {money(total['aborted_cost'])}"),
        ("Cache hit rate", percent(total["cache_hit_rate"])),
    ]


def health_tables(health: "Health", width: int | None) -> str:
    sections = [
        f"{title}\n{text.table(columns, rows, None, width)}"
        for field, (title, columns) in HEALTH_SECTIONS.items()
        if (rows := getattr(health, field))
    ]
    return "\n\n".join([text.pairs(health_summary(health.total)), *sections])
