"""The usage report and the list of sessions, as text."""

from collections.abc import Iterator

from replay.render import text
from replay.render.columns import (
    comparison_columns,
    cost_column,
    display_rows,
    key_column,
    minute,
    sparse_table,
    tokens_column,
    with_total,
    without_zeros,
)
from replay.render.text import Column, money, percent, plural, whole
from replay.rollup.listing import Listing
from replay.rollup.usage import Budget, Usage


def usage_columns(usage: Usage) -> list[Column]:
    by, rows = usage.by, display_rows(with_total(usage))
    each = text.money_for([row["cost_per_prompt"] or 0 for row in rows])
    by_user = "user" in by
    shows_tools = "tool" in by or not usage.total["model_calls"]
    columns = [
        *map(key_column, by),
        *[Column("Sessions", "sessions", whole, 6)] * ("session" not in by),
        Column("Calls", "calls", whole, 2),
        *[Column("Tool runs", "tool_calls", whole)] * shows_tools,
        Column("Error rate", "error_rate", percent, 1)
        if by_user
        else Column("Errors", "errors", whole, 3 if usage.periods else 1),
        tokens_column("Input", "input", rows, 5),
        tokens_column("Cache read", "cache_read_tokens", rows, 7),
        tokens_column("Cache write", "cache_write_tokens", rows, 8),
        tokens_column("Output", "output_tokens", rows, 4),
        tokens_column("Tokens", "total_tokens", rows),
        cost_column("Cost", rows),
        *comparison_columns(usage, rows),
        Column(
            "Per prompt",
            "cost_per_prompt",
            lambda cost: each(cost) if cost else "",
            1 if usage.periods else 3,
        ),
        *[Column("Last active", "last_activity", minute, 1)] * by_user,
    ]
    return without_zeros(columns, rows)


def usage_notes(usage: Usage) -> Iterator[str]:
    total = usage.total
    if usage.rows_left_out:
        yield f"The total includes {plural(usage.rows_left_out, 'more row')}."
    if periods := usage.periods:
        yield "{} to {}, against {} to {}.".format(*periods["period"], *periods["previous"])
    yield f"Time zone: {text.name(usage.timezone)}."
    if estimated := total.get("estimated_tokens", 0):
        estimate = money(total["estimated_cost"])
        yield f"~ includes {estimate}, an estimate for {estimated:,} tokens with no recorded cost."
    if repriced := total.get("repriced_tokens"):
        recorded = money(total["recorded_cost"])
        yield f"{repriced:,} tokens are repriced. The agents recorded {recorded} in all."
    if unpriced := total["unpriced_tokens"] - estimated:
        yield f"Costs leave out {unpriced:,} unpriced tokens. --prices FILE estimates them."
    if unmetered := total.get("unmetered_calls"):
        yield f"Unmetered: {plural(unmetered, 'compaction')}, billed with no usage record."


def usage_table(usage: Usage, width: int | None) -> str:
    *rows, total = display_rows(with_total(usage))
    return "\n".join(
        [text.table(usage_columns(usage), rows, total, width), "", *usage_notes(usage)]
    )


def budget_line(budget: Budget) -> str:
    more = "+" * bool(budget.unpriced_tokens)
    if more and not budget.spent:
        return f"Budget for {budget.month}: {money(budget.limit)}. All tokens so far are unpriced."
    spent = (
        f"{money(budget.spent)}{more} of {money(budget.limit)}" + ", all spent" * budget.is_spent
    )
    return f"Budget for {budget.month}: {spent}. Forecast: {money(budget.forecast)}{more}."


def session_table(listing: Listing, width: int | None) -> str:
    """The list of sessions as text. A row's matching line stands below it."""
    rows, is_narrow = display_rows(listing.rows), (width or 100) < 100
    columns = [
        Column("Last active", "last_activity", lambda time: minute(time)[5 * is_narrow :]),
        Column("Id", "id", is_whole=True),
        *[key_column("user", 2)] * (len({row["user"] for row in rows}) > 1),
        *[key_column("repo", 1)] * any(row["repo"] for row in rows),
        *(
            Column("Prompts", "prompts", whole, 3),
            cost_column("Cost", rows),
            Column("Errors", "errors", whole, 2),
        ),
    ]
    has_titles = any(row["title"] for row in rows)
    narrower = width and width - min(width // 4, 40) * has_titles
    head, rule, *body = sparse_table(columns, rows, narrower).split("\n")
    room = (width or 10**4) - len(rule) - 2
    titles = [text.cut(text.one_line(row["title"] or ""), room) for row in rows]
    if has_titles:
        head = f"{text.fitted(head, len(rule))}  Title"
        body = [
            f"{text.fitted(line, len(rule))}  {title}".rstrip()
            for line, title in zip(body, titles, strict=True)
        ]
        rule += "  " + "─" * max(5, *map(text.width_of, titles))
    lines = [head, rule]
    for line, row in zip(body, rows, strict=True):
        match = row.get("match")
        lines += [
            line,
            *([text.cut(f"    {text.one_line(match)}", width or 10**4)] if match else []),
        ]
    return "\n".join(lines)
