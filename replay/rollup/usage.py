"""The usage report: the cached facts, grouped as asked."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

from replay.job import Job
from replay.keys import COUNTS, PERIODS
from replay.model.tokens import TOKENS
from replay.rollup.cache import cached_facts
from replay.rollup.fields import QUARTER_MS, Row, periods_of
from replay.rollup.filters import Filters, as_sql
from replay.rollup.prices import Prices
from replay.selection import Selection, midnight
from replay.teams.attribution import Keys

if TYPE_CHECKING:
    import polars as pl


_ALL_TOKENS = " + ".join(TOKENS)
_FIELDS = {
    "sessions": "COUNT(DISTINCT trace_id)",
    **{name: f"IFNULL(SUM({name}), 0)" for name in (*COUNTS, *TOKENS)},
    "total_tokens": f"IFNULL(SUM({_ALL_TOKENS}), 0)",
    "cost": "TOTAL(picodollars) / 1e12",
    "unpriced_tokens": f"IFNULL(SUM({_ALL_TOKENS}) FILTER (WHERE NOT priced), 0)",
    "last_activity": "MAX(last_activity)",
}
_ESTIMATES = {
    "estimated_cost": "TOTAL({})".format(" + ".join(f"{name} * per_{name}" for name in TOKENS)),
    "estimated_tokens": f"IFNULL(SUM({_ALL_TOKENS}) FILTER (WHERE per_output_tokens NOT NULL), 0)",
}


class Usage(NamedTuple):
    by: tuple[str, ...]
    rows: list[Row]
    total: Row
    timezone: str

    @property
    def columns(self) -> list[str]:
        return [*self.by, *self.total]

    def frame(self) -> "pl.DataFrame":
        import polars as pl

        def dtype(name: str) -> type[pl.DataType]:
            if name in (*self.by, "last_activity"):
                return pl.String
            return pl.Float64 if name.endswith("cost") else pl.Int64

        return pl.DataFrame(self.rows, {name: dtype(name) for name in self.columns})


def parse_keys(by: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(by.split(",") if isinstance(by, str) else by)


def usage(
    job: Job,
    by: tuple[str, ...],
    where: Filters,
    prices: Prices | None,
    worked_out: list[str],
    sessions: Mapping[str, Keys],
) -> Usage:
    """The keys in `worked_out` are not in the facts, and come from `sessions`."""
    selection = job.selection
    fields = _FIELDS | (_ESTIMATES if prices else {})
    with cached_facts(job, by_tool="tool" in (*by, *where)) as db:
        conditions = ["+quarter BETWEEN :start AND :end - 1"]  # the plus spares the index
        values: Row = {"start": selection.start // QUARTER_MS, "end": selection.end // QUARTER_MS}
        values |= as_sql(where, conditions)
        joins = _join_prices(db, prices) if prices else ""
        owners = _join_sessions(db, worked_out, sessions) if worked_out else ""
        days = _join_days(db, selection) if set(by) & set(PERIODS) else "facts"

        def rows(keys: tuple[str, ...]) -> Iterator[Row]:
            columns = [f"key{worked_out.index(k)}" if k in worked_out else k for k in keys]
            cursor = db.execute(
                f"SELECT {', '.join([*columns, *fields.values()])}"
                f" FROM {days if keys else 'facts'} {joins} {owners if keys else ''}"
                f" WHERE {' AND '.join(conditions)}"
                + (f" GROUP BY {', '.join(columns)}" if keys else ""),
                values,
            )
            return (dict(zip((*keys, *fields), row, strict=True)) for row in cursor)

        grouped, [total] = _in_reading_order(list(rows(by)), by), rows(())
    for row in (*grouped, total):
        if row["last_activity"]:
            row["last_activity"] = selection.moment(row["last_activity"]).isoformat("T", "seconds")
    return Usage(by, grouped, total, selection.zone_name)


def _join_sessions(db: sqlite3.Connection, keys: list[str], sessions: Mapping[str, Keys]) -> str:
    columns = ", ".join(f"key{number}" for number in range(len(keys)))
    db.execute(f"CREATE TEMP TABLE owners (of_trace PRIMARY KEY, {columns}) WITHOUT ROWID")
    rows = ([trace, *map(own.get, keys)] for trace, own in sessions.items())
    db.executemany(f"INSERT INTO owners VALUES (?{', ?' * len(keys)})", rows)
    return "LEFT JOIN owners ON of_trace = trace_id"


def _in_reading_order(rows: list[Row], by: tuple[str, ...]) -> list[Row]:
    """Time runs forward, and within it the costliest comes first."""
    periods = [key for key in by if key in PERIODS]
    return sorted(
        rows,
        key=lambda row: (
            [row[period] for period in periods],
            [-row[field] for field in ("cost", "total_tokens", "tool_calls")],
        ),
    )


def _join_days(db: sqlite3.Connection, selection: Selection) -> str:
    span = db.execute("SELECT (SELECT MIN(quarter) FROM facts), (SELECT MAX(quarter) FROM facts)")
    day, last = (
        selection.moment((quarter or 0) * QUARTER_MS).date() for quarter in span.fetchone()
    )
    days, opens = [], 0
    while day <= last:
        labels = periods_of(day).values()
        day += timedelta(1)
        closes = midnight(day, selection.zone) // QUARTER_MS
        days.append((opens, closes, *labels))
        opens = closes
    db.execute("CREATE TEMP TABLE days (opens, closes, day, week, month)")
    db.executemany("INSERT INTO days VALUES (?, ?, ?, ?, ?)", days)
    return "days CROSS JOIN facts ON quarter >= opens AND quarter < closes"


def _join_prices(db: sqlite3.Connection, prices: Prices) -> str:
    free = db.execute("SELECT DISTINCT provider, model FROM facts WHERE NOT priced").fetchall()
    rates = [(*names, *found) for names in free if (found := prices.rates(*names))]
    columns = ", ".join(f"per_{name}" for name in TOKENS)
    db.execute(f"CREATE TEMP TABLE prices (of_provider, of_model, {columns})")
    db.executemany("INSERT INTO prices VALUES (?, ?, ?, ?, ?, ?)", rates)
    return "LEFT JOIN prices ON NOT priced AND of_provider IS provider AND of_model IS model"
