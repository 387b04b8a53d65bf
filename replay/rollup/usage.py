"""The usage report, and what all grouped reports share: order, comparison, and the budget."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from replay.errors import UsageError
from replay.keys import COUNTS, PERIODS
from replay.model.tokens import TOKENS
from replay.rollup.fields import Row
from replay.rollup.query import ALL_TOKENS, Query, count, dollars
from replay.selection import Selection

if TYPE_CHECKING:
    import polars as pl

PREVIOUS = "previous_"
#: Short names for `--sort`, and the fields that each is the sum of.
SORTS = {
    "cost": ("cost", "estimated_cost"),
    "tokens": ("total_tokens",),
    "calls": ("model_calls", "side_calls"),
    "errors": ("provider_errors", "tool_errors"),
    "waste": ("waste_cost",),
}


class Layout(NamedTuple):
    """How rows are grouped, ordered, cut and compared. The names are the command line's."""

    by: tuple[str, ...] = ()
    sort: str | None = None
    top: int | None = None
    compare: bool = False

    def period(self, selection: Selection) -> Selection:
        """The days that the report covers. A comparison gives an open range both its ends."""
        return selection.with_period_before()[0] if self.compare else selection


class Usage(NamedTuple):
    by: tuple[str, ...]
    rows: list[Row]
    #: Of all rows, also those that `top` left out.
    total: Row
    timezone: str
    rows_left_out: int = 0
    #: With `compare`, the first and last days of the `period` and of the `previous` one.
    periods: dict[str, list[str]] | None = None

    @property
    def columns(self) -> list[str]:
        return [*self.by, *self.total]

    def frame(self) -> "pl.DataFrame":
        import polars as pl

        def dtype(name: str) -> type[pl.DataType]:
            if name in (*self.by, "last_activity"):
                return pl.String
            is_real = "cost" in name or name.endswith(("_rate", "_share", "_seconds"))
            return pl.Float64 if is_real else pl.Int64

        return pl.DataFrame(self.rows, {name: dtype(name) for name in self.columns})


class Budget(NamedTuple):
    """US dollars in the month so far, estimates included."""

    month: str
    limit: float
    spent: float
    #: For the whole month, at its rate so far.
    forecast: float
    unpriced_tokens: int
    is_spent: bool


def parse_keys(by: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(by.split(",") if isinstance(by, str) else by)


def cost_fields(query: Query) -> dict[str, str]:
    """The SQL of a report's cost fields.

    With `--reprice`, the file's prices are no estimates: they are the cost.
    """
    recorded = {"cost": dollars("picodollars"), "unpriced_tokens": count(ALL_TOKENS, "NOT priced")}
    if not query.prices:
        return recorded
    rated_tokens = count(ALL_TOKENS, query.is_rated)
    if not query.prices.for_all:
        return recorded | {"estimated_cost": dollars(query.rated), "estimated_tokens": rated_tokens}
    return {
        "cost": dollars(query.spend),
        "unpriced_tokens": count(ALL_TOKENS, query.is_unpriced),
        "recorded_cost": recorded["cost"],
        "repriced_tokens": rated_tokens,
    }


def estimate_fields(query: Query) -> dict[str, str]:
    """The field that tells whether a row's costs include an estimate, if any can."""
    return {name: sql for name, sql in cost_fields(query).items() if name == "estimated_tokens"}


def usage_fields(query: Query) -> dict[str, str]:
    return {
        "sessions": "COUNT(DISTINCT trace_id)",
        **{name: count(name) for name in (*COUNTS, *TOKENS)},
        "total_tokens": count(ALL_TOKENS),
        **cost_fields(query),
        "cost_per_prompt": f"{dollars(query.spend)} / SUM(prompts)",
        "last_activity": "MAX(last_activity)",
    }


def grouped(
    query: Query,
    fields: Mapping[str, str],
    layout: Layout,
    in_detail: bool = False,
    lead: str = "cost",
) -> Usage:
    """Sums the fields by the layout's keys, with their total.

    Unless it is sorted, time runs forward, and within it the highest `lead` comes first.
    """
    selection, by = query.job.selection, layout.by
    period, before, shift = selection.with_period_before() if layout.compare else (None, None, None)
    ask = partial(query.rows, fields, in_detail=in_detail)

    def summed(keys: Sequence[str]) -> list[Row]:
        if not before:
            return ask(keys)
        both = ask(keys, period=period), ask(keys, period=before, shift=shift)
        return _compared(*both, keys, nothing=ask(only="FALSE")[0])

    totals, periods = summed(()), None
    rows = summed(by) if by else [dict(totals[0])]
    if period and before:
        periods = {"period": [*map(str, period.days())], "previous": [*map(str, before.days())]}
    sort = layout.sort or (lead if layout.top else None)
    rows = in_order(rows, [*by, *totals[0]], sort, lead)
    for row in (*rows, *totals):
        if row.get("last_activity"):
            row["last_activity"] = selection.moment(row["last_activity"]).isoformat("T", "seconds")
    kept = rows[: layout.top or None]
    return Usage(by, kept, totals[0], selection.zone_name, len(rows) - len(kept), periods)


def _compared(rows: list[Row], earlier: list[Row], by: Sequence[str], nothing: Row) -> list[Row]:
    """Joins two periods' rows by their keys. What only one period has is 0 in the other."""
    now, then = ({tuple(row[key] for key in by): row for row in some} for some in (rows, earlier))
    numbers = [field for field in nothing if field != "last_activity"]
    return [
        now.get(keys, dict(zip(by, keys, strict=True)) | nothing)
        | {PREVIOUS + field: then.get(keys, nothing)[field] for field in numbers}
        for keys in now | then
    ]


def in_order(
    rows: list[Row], columns: Sequence[str], sort: str | None, lead: str = "cost"
) -> list[Row]:
    """Sorts rows by `sort`, or else by time and then `lead`.

    Numbers fall, and names rise. A cost is the one that is shown, estimates included.
    """
    accepted = [*(name for name, parts in SORTS.items() if parts[0] in columns), *columns]
    if sort not in (None, *accepted):
        raise UsageError(f"cannot sort by {sort!r}. Accepted: {', '.join(dict.fromkeys(accepted))}")
    first = [sort] if sort else [name for name in columns if name in PERIODS]

    def rank(row: Row, name: str) -> tuple[bool, object]:
        value = sum(row.get(part) or 0 for part in SORTS[name]) if name in SORTS else row.get(name)
        return value is None, value if isinstance(value, str) else -(value or 0)

    wanted = dict.fromkeys([*first, lead, "cost", "tokens", "tool_calls"])
    names = [name for name in wanted if rows and SORTS.get(name, [name])[0] in rows[0]]
    return sorted(rows, key=lambda row: [rank(row, name) for name in names])


def budget(query: Query, limit: float) -> Budget:
    """This month's spend against a limit, by the job's filters but not its days."""
    month = query.job.selection.this_month()
    fields = {"spent": dollars(query.spend), "unpriced": count(ALL_TOKENS, query.is_unpriced)}
    spent, unpriced = query.rows(fields, period=month)[0].values()
    passed = max(time.time() * 1000 - month.start, 86_400_000) / (month.end - month.start)
    return Budget(str(month.days()[1])[:7], limit, spent, spent / passed, unpriced, spent >= limit)
