"""The columns and wording of the reports, for the terminal."""

from collections.abc import Callable, Iterator, Sequence

from replay.render import text
from replay.render.text import Column, duration, money, percent, plural, whole
from replay.rollup.fields import Row
from replay.rollup.health import Health
from replay.rollup.listing import Listing
from replay.rollup.usage import PREVIOUS, Budget, Usage
from replay.rollup.waste import CAUSES, Waste

_HEADS = {"cache_miss": "Cache misses", "loop": "Loops", "recovery": "Recovery"}
_HAS_CALLS = ("model_calls", "total_tokens", f"{PREVIOUS}model_calls")
#: What a row is of, where its key has no value.
_UNNAMED = {"tool": "(model calls)", "project": "(not shared)", "error_kind": "(unknown)"}


def cost_cell(row: Row, head: str = "", show: Callable[[float], str] = money) -> str:
    """A row's cost as text.

    Unpriced tokens are never shown as free. `head` begins the fields' names, as `loop_` does.
    """
    estimated, cost = int(row.get(f"{head}estimated_tokens", 0)), _shown_cost(row, head)
    is_partial = int(row.get(f"{head}unpriced_tokens", 0)) > estimated
    if is_partial and not cost:
        return "unpriced"
    if not head and row.get("unmetered_calls") and not row["total_tokens"]:
        return "unmetered"
    is_estimate = cost and row.get(f"{PREVIOUS * head.startswith(PREVIOUS)}estimated_tokens")
    return "~" * bool(estimated or is_estimate) + show(cost) + "+" * is_partial


def _shown_cost(row: Row, head: str = "") -> float:
    return float(row[f"{head}cost"] + row.get(f"{head}estimated_cost", 0))


def _cost(title: str, rows: Sequence[Row], head: str = "", spare: int = 0) -> Column:
    """A column of costs, with the precision of the table's other costs."""
    costs = [cost or 0 for row in rows for name, cost in row.items() if name.endswith("cost")]
    show = text.money_for(costs)
    return Column(title, f"{head}cost", show, spare, lambda row: cost_cell(row, head, show))


def _tokens(title: str, field: str, rows: Sequence[Row], spare: int = 0) -> Column:
    return Column(title, field, text.short_for([row[field] for row in rows]), spare)


def key_column(key: str, spare: int = 0) -> Column:
    words = key.replace("_", " ")
    unnamed = _UNNAMED.get(key, f"(no {words})")
    return Column(
        words.capitalize(), key, spare=spare, show_row=lambda row: text.name(row[key] or unnamed)
    )


def _without_zeros(columns: list[Column], rows: Sequence[Row]) -> list[Column]:
    def says_something(column: Column) -> bool:
        if column.field.endswith("cost") and column.show_row:
            is_kept = column.field == "cost" or column.field.startswith(PREVIOUS)
            return is_kept or any(column.cell(row).strip("$0.") for row in rows)
        return column.is_name or any(row.get(column.field) for row in rows)

    return [column for column in columns if says_something(column)]


def _table(
    columns: list[Column], rows: list[Row], width: int | None, total: Row | None = None
) -> str:
    return text.table(_without_zeros(columns, [*rows, *filter(None, [total])]), rows, total, width)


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


def _with_total(usage: Usage) -> list[Row]:
    return [*usage.rows, usage.total | dict.fromkeys(usage.by[:1], "Total")]


def _comparison(usage: Usage, rows: Sequence[Row], head: str = "") -> list[Column]:
    def change(row: Row) -> str:
        now, before = _shown_cost(row, head), _shown_cost(row, PREVIOUS + head)
        is_unpriced = "unpriced" in (cost_cell(row, head), cost_cell(row, PREVIOUS + head))
        is_to_come = row is not rows[-1] and row.get("day", "") > last_day
        if is_unpriced or is_to_come:
            return ""
        return f"{now / before - 1:+z.0%}" if before else "new" * bool(now)

    if not usage.periods:
        return []
    last_day = usage.periods["period"][1]
    return [_cost("Before", rows, PREVIOUS + head), Column("Change", "cost", money, 0, change)]


def usage_columns(usage: Usage) -> list[Column]:
    by, rows = usage.by, display_rows(_with_total(usage))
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
        _tokens("Input", "input", rows, 5),
        _tokens("Cache read", "cache_read_tokens", rows, 7),
        _tokens("Cache write", "cache_write_tokens", rows, 8),
        _tokens("Output", "output_tokens", rows, 4),
        _tokens("Tokens", "total_tokens", rows),
        _cost("Cost", rows),
        *_comparison(usage, rows),
        Column(
            "Per prompt",
            "cost_per_prompt",
            lambda cost: each(cost) if cost else "",
            1 if usage.periods else 3,
        ),
        *[Column("Last active", "last_activity", _minute, 1)] * by_user,
    ]
    return _without_zeros(columns, rows)


def _minute(time: str | None) -> str:
    return (time or "")[:16].replace("T", " ")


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
    *rows, total = display_rows(_with_total(usage))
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
                *(time_lost, _cost("Cost lost", health.error_kinds, "lost_", 2)),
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
                *(time_lost, _cost("Cost lost", health.sessions, "lost_", 2)),
                _cost("Recovery", health.sessions, "recovery_"),
            ],
        ),
    }
    for title, (rows, columns) in sections.items():
        if rows:
            yield title, _without_zeros(columns, rows), rows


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
        rows = _with_total(usage)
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
            *(Column("Time lost", "lost_seconds", _seconds, 3), _cost("Cost lost", rows, "error_")),
            *_comparison(usage, rows, "error_"),
        ]
        sections = [
            _table(columns, rows[:-1], width, rows[-1]),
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
        rows = _with_total(usage)
        columns = [
            *(*map(key_column, usage.by), _cost("Spend", rows, spare=1)),
            *(_cost(title, rows, f"{head}_", 2) for head, title in _HEADS.items()),
            *(_cost("Waste", rows, "waste_"), Column("Share", "waste_share", _share)),
            *_comparison(usage, rows, "waste_"),
        ]
        with_calls = [row for row in rows[:-1] if any(row.get(name) for name in _HAS_CALLS)]
        sections.append(_table(columns, with_calls, width, rows[-1]))
    for title, worst in (("Worst sessions", waste.sessions), ("Worst prompts", waste.prompts)):
        if rows := [row | {"open": opener(row), "mostly": _mostly(row)} for row in worst]:
            columns = [
                _cost("Waste", rows, "waste_"),
                Column("Mostly", "mostly", spare=1),
                *[key_column("repo", 2)] * any(row["repo"] for row in rows),
                Column("Open it with", "open", is_whole=True),
            ]
            sections.append(f"{title}\n{_table(columns, rows, width)}")
    return "\n\n".join([*sections, "\n".join(usage_notes(usage))])


def _share(value: float | None) -> str:
    return percent(value) if value else ""


def _mostly(row: Row) -> str:
    return _HEADS[max(_HEADS, key=lambda head: (row[f"{head}_cost"], row[f"{head}_calls"]))].lower()


def _waste_summary(total: Row, width: int | None) -> str:
    spend = _shown_cost(total)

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
    columns += [_cost("Cost", rows, "its_"), Column("Of spend", "share", _share)]
    columns += [_cost("Before", rows, f"{PREVIOUS}its_")] * (f"{PREVIOUS}cost" in total)
    spent = f"Of {cost_cell(total)} spent in all."
    return f"{text.table(columns, rows[:-1], rows[-1], width)}\n{spent}"


def session_table(listing: Listing, width: int | None) -> str:
    """The list of sessions as text. A row's matching line stands below it."""
    rows, is_narrow = display_rows(listing.rows), (width or 100) < 100
    columns = [
        Column("Last active", "last_activity", lambda time: _minute(time)[5 * is_narrow :]),
        Column("Id", "id", is_whole=True),
        *[key_column("user", 2)] * (len({row["user"] for row in rows}) > 1),
        *[key_column("repo", 1)] * any(row["repo"] for row in rows),
        *(
            Column("Prompts", "prompts", whole, 3),
            _cost("Cost", rows),
            Column("Errors", "errors", whole, 2),
        ),
    ]
    has_titles = any(row["title"] for row in rows)
    narrower = width and width - min(width // 4, 40) * has_titles
    head, rule, *body = _table(columns, rows, narrower).split("\n")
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
