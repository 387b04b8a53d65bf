"""The figures behind the HTML report, as fine as its filters need. Browsers only add them up."""

from collections.abc import Collection, Iterable
from datetime import date, timedelta
from typing import NamedTuple

from replay.privacy.names import last_part
from replay.rollup import listing
from replay.rollup.fields import Row
from replay.rollup.health import error_fields
from replay.rollup.query import ALL_TOKENS, Query, count, dollars
from replay.rollup.waste import CAUSES, HEADS, waste_fields
from replay.selection import Selection

#: Costs are whole billionths of a dollar, which a browser adds up exactly.
UNITS_A_DOLLAR = 10**9
DIMENSIONS = ("day", "trace_id", "model", "branch", "tool", "error_kind")
_COUNTS = ("prompts", "model_calls", "tool_calls", "provider_errors", "tool_errors", "recovered")


class Period(NamedTuple):
    """A period and the one before it, each as its first and last day."""

    days: tuple[date, date]
    before: tuple[date, date]


class Cube(NamedTuple):
    #: With `DIMENSIONS` and sums. Those of the period before come first.
    rows: list[Row]
    #: By trace id: the session's keys, the `id` that `show` takes, and its `top` session.
    sessions: dict[str, Row]
    #: The report's whole range, and then each month in it. None if there is no day at all.
    periods: list[Period]


def cube(query: Query, traces: Collection[str] = ()) -> Cube:
    """The sums that the HTML page filters and adds up. With `traces`, of those sessions alone."""
    selection, fields = query.job.selection, _sums(query)
    only = f"trace_id IN ({', '.join(map(repr, traces))})" if traces else "TRUE"
    rows = query.rows(fields, DIMENSIONS, in_detail=True, only=only)
    periods = _periods(selection, sorted({row["day"] for row in rows}))
    if periods and selection.start and not traces:
        first, last = periods[0].before
        before = selection.between(first, last + timedelta(1))
        rows[:0] = query.rows(fields, DIMENSIONS, in_detail=True, period=before)
    for row in rows:
        row["model"] = row["model"] and last_part(row["model"])
    return Cube(rows, _sessions(query, {row["trace_id"] for row in rows}), periods)


def _sums(query: Query) -> dict[str, str]:
    known = error_fields(query) | waste_fields(query)
    heads = "waste", *HEADS, *(f"cache_miss_{cause}" for cause in CAUSES)
    costs = {name: known[name] for name in ("error_cost", *(f"{head}_cost" for head in heads))}
    costs["cost"] = dollars(query.spend)
    unpriced = (f"{head}_unpriced_tokens" for head in ("error", "waste", *HEADS))
    is_estimate = query.is_rated if query.prices and not query.prices.for_all else "FALSE"
    return {
        **{name: known[name] for name in (*_COUNTS, *unpriced, *(f"{h}_calls" for h in heads))},
        **{
            name: f"CAST(ROUND({sql} * {UNITS_A_DOLLAR}) AS INTEGER)" for name, sql in costs.items()
        },
        "calls": count("model_calls + side_calls"),
        "tokens": count(ALL_TOKENS),
        "input_tokens": count(f"{ALL_TOKENS} - output_tokens"),
        "cache_read_tokens": count("cache_read_tokens"),
        "unpriced_tokens": count(ALL_TOKENS, query.is_unpriced),
        "estimated_tokens": count(ALL_TOKENS, is_estimate),
    }


def _periods(selection: Selection, days: list[str]) -> list[Period]:
    if not days:
        return []
    first, last = selection.days()
    first = first or date.fromisoformat(days[0])
    last = (
        max(last, date.fromisoformat(days[-1]))
        if selection.is_bounded
        else date.fromisoformat(days[-1])
    )
    months = (
        selection.month_of(date.fromisoformat(f"{month}-01"))
        for month in sorted({d[:7] for d in days})
    )
    whole = selection if selection.start else selection.between(first, last + timedelta(1))
    befores = [(each.dates(), each.with_period_before()[1].dates()) for each in months]
    return [
        Period((first, last), whole.with_period_before()[1].dates()),
        *map(Period._make, befores),
    ]


def _sessions(query: Query, traces: set[str]) -> dict[str, Row]:
    top_of, ids = listing.tops(query), listing.short_ids(query.sessions, listing.LASTING_ID)
    traces = traces | {top_of[trace] for trace in traces}
    projects = told_apart(query.sessions[trace]["project"] for trace in traces)
    return {
        trace: {
            **keys,
            "project": projects.get(keys["project"]),
            "id": ids[trace],
            "top": top_of[trace],
        }
        for trace in sorted(traces)
        for keys in [query.sessions[trace]]
    }


def told_apart(paths: Iterable[str | None]) -> dict[str | None, str]:
    """For each path, as few of its last parts as no other path ends with."""
    left = {path: path.replace("\\", "/").rstrip("/").split("/") for path in set(paths) if path}
    names: dict[str | None, str] = {}
    for count_ in range(1, max(map(len, left.values()), default=0) + 1):
        ends: dict[str, list[str]] = {}
        for path, parts in left.items():
            ends.setdefault("/".join(parts[-count_:]) or "/", []).append(path)
        for end, same in ends.items():
            names |= dict.fromkeys(same, end)
        left = {path: left[path] for same in ends.values() if len(same) > 1 for path in same}
    return names
