"""The columns and cells that the reports' tables share."""

from collections.abc import Callable, Sequence

from replay.render import text
from replay.render.text import Column, money
from replay.rollup.fields import Row
from replay.rollup.usage import PREVIOUS, Usage

#: What a row is of, where its key has no value.
_UNNAMED = {"tool": "(model calls)", "project": "(not shared)", "error_kind": "(unknown)"}


def cost_cell(row: Row, head: str = "", show: Callable[[float], str] = money) -> str:
    """A row's cost as text.

    Unpriced tokens are never shown as free. `head` begins the fields' names, as `loop_` does.
    """
    estimated, cost = int(row.get(f"{head}estimated_tokens", 0)), shown_cost(row, head)
    is_partial = int(row.get(f"{head}unpriced_tokens", 0)) > estimated
    if is_partial and not cost:
        return "unpriced"
    if not head and row.get("unmetered_calls") and not row["total_tokens"]:
        return "unmetered"
    is_estimate = cost and row.get(f"{PREVIOUS * head.startswith(PREVIOUS)}estimated_tokens")
    return "~" * bool(estimated or is_estimate) + show(cost) + "+" * is_partial


def shown_cost(row: Row, head: str = "") -> float:
    return float(row[f"{head}cost"] + row.get(f"{head}estimated_cost", 0))


def cost_column(title: str, rows: Sequence[Row], head: str = "", spare: int = 0) -> Column:
    """A column of costs, with the precision of the table's other costs."""
    costs = [cost or 0 for row in rows for name, cost in row.items() if name.endswith("cost")]
    show = text.money_for(costs)
    return Column(title, f"{head}cost", show, spare, lambda row: cost_cell(row, head, show))


def tokens_column(title: str, field: str, rows: Sequence[Row], spare: int = 0) -> Column:
    return Column(title, field, text.short_for([row[field] for row in rows]), spare)


def key_column(key: str, spare: int = 0) -> Column:
    words = key.replace("_", " ")
    unnamed = _UNNAMED.get(key, f"(no {words})")
    return Column(
        words.capitalize(), key, spare=spare, show_row=lambda row: text.name(row[key] or unnamed)
    )


def without_zeros(columns: list[Column], rows: Sequence[Row]) -> list[Column]:
    def says_something(column: Column) -> bool:
        if column.field.endswith("cost") and column.show_row:
            is_kept = column.field == "cost" or column.field.startswith(PREVIOUS)
            return is_kept or any(column.cell(row).strip("$0.") for row in rows)
        return column.is_name or any(row.get(column.field) for row in rows)

    return [column for column in columns if says_something(column)]


def sparse_table(
    columns: list[Column], rows: list[Row], width: int | None, total: Row | None = None
) -> str:
    return text.table(without_zeros(columns, [*rows, *filter(None, [total])]), rows, total, width)


def display_rows(rows: list[Row]) -> list[Row]:
    """Adds the sums that a table shows in one column."""
    return [
        row
        | {
            "errors": (errors := row["provider_errors"] + row["tool_errors"]),
            "error_rate": errors / (row["model_calls"] + row["tool_calls"] or 1),
            "calls": row["model_calls"] + row.get("side_calls", 0),
            "input": row.get("total_tokens", 0) - row.get("output_tokens", 0),
        }
        for row in rows
    ]


def with_total(usage: Usage) -> list[Row]:
    return [*usage.rows, usage.total | dict.fromkeys(usage.by[:1], "Total")]


def comparison_columns(usage: Usage, rows: Sequence[Row], head: str = "") -> list[Column]:
    def change(row: Row) -> str:
        now, before = shown_cost(row, head), shown_cost(row, PREVIOUS + head)
        is_unpriced = "unpriced" in (cost_cell(row, head), cost_cell(row, PREVIOUS + head))
        is_to_come = row is not rows[-1] and row.get("day", "") > last_day
        if is_unpriced or is_to_come:
            return ""
        return f"{now / before - 1:+z.0%}" if before else "new" * bool(now)

    if not usage.periods:
        return []
    last_day = usage.periods["period"][1]
    return [
        cost_column("Before", rows, PREVIOUS + head),
        Column("Change", "cost", money, 0, change),
    ]


def minute(time: str | None) -> str:
    return (time or "")[:16].replace("T", " ")
