"""Groups the cached facts by any keys. Usage, errors and waste are each a set of fields for it."""

import sqlite3
from collections.abc import Callable, Mapping, Sequence
from datetime import date, timedelta
from functools import cached_property

from replay.job import Job
from replay.keys import CALL_KEYS, KEYS, PERIODS
from replay.model.tokens import TOKENS
from replay.rollup import fields
from replay.rollup.cache import cached_facts
from replay.rollup.fields import QUARTER_MS, Row, periods_of
from replay.rollup.filters import as_sql, resolve_filters, session_keys
from replay.rollup.prices import PRICED, Prices
from replay.selection import Selection, midnight
from replay.teams.attribution import Keys

ALL_TOKENS = f"({' + '.join(TOKENS)})"
#: The facts have these as they are. Other keys are worked out for each session.
_STATED = {
    *PERIODS,
    *CALL_KEYS,
    "session",
    "agent",
    "trace_id",
    "parent",
    *fields.DETAIL_DIMENSIONS,
}
_OF_A_MODEL = "provider, model, response_model"


def count(amount: str, condition: str = "TRUE") -> str:
    return f"IFNULL(SUM({amount}) FILTER (WHERE {condition}), 0)"


def dollars(amount: str, condition: str = "TRUE") -> str:
    """SQL that sums picodollars into dollars. Whole ones add up to the same in any order."""
    return f"(TOTAL({amount}) FILTER (WHERE {condition}) / 1e12)"


class Query:
    """Sums the facts of one job. Its text attributes are SQL over a row, in picodollars."""

    def __init__(self, job: Job, prices: Prices | None) -> None:
        self.job, self.prices = job, prices
        #: Whether the price file applies.
        self.is_rated = "per_output_tokens NOT NULL" if prices else "FALSE"
        self.rated = f"ROUND(({' + '.join(f'{kind} * per_{kind}' for kind in PRICED)}) * 1e12)"
        #: What a report shows, estimates included.
        self.spend = f"IFNULL({self.rated}, picodollars)" if prices else "picodollars"
        self.is_unpriced = f"NOT (priced OR {self.is_rated})"

    @cached_property
    def sessions(self) -> dict[str, Keys]:
        """Each session's report keys, by its trace id."""
        return session_keys(self.job)

    @cached_property
    def labels(self) -> set[str]:
        """The names of the labels that a session, the config file or the people file has."""
        named = {key for keys in self.sessions.values() for key in keys}
        return {*named, *self.job.config.labels, *self.job.people.columns} - set(KEYS)

    @cached_property
    def filters(self) -> Mapping[str, Sequence[str | int]]:
        return resolve_filters(self.job, self.sessions if self.job.where.session_keys else {})

    def caching_models(self) -> list[tuple[str | None, str | None]]:
        with cached_facts(self.job) as db:
            return db.execute(
                "SELECT DISTINCT provider, model FROM facts WHERE cache_read_tokens"
            ).fetchall()

    def rows(
        self,
        wanted: Mapping[str, str],
        by: Sequence[str] = (),
        *,
        in_detail: bool = False,
        only: str = "TRUE",
        period: Selection | None = None,
        shift: Callable[[date], date] | None = None,
        is_filtered: bool = True,
    ) -> list[Row]:
        """A row with the `wanted` fields for each group, of the facts that meet `only`.

        `period` takes the place of the job's, and `shift` then gives the day that each is named by.
        """
        period, filters = period or self.job.selection, self.filters if is_filtered else {}
        worked_out = [key for key in by if key not in _STATED]
        sessions = self.sessions if worked_out else {}
        conditions = [only, "+quarter BETWEEN :start AND :end - 1"]  # the plus spares the index
        values: Row = {"start": period.start // QUARTER_MS, "end": period.end // QUARTER_MS}
        values |= as_sql(filters, conditions)
        with cached_facts(self.job, in_detail or "tool" in (*by, *filters)) as db:
            tables = [_with_days(db, period, shift) if set(by) & set(PERIODS) else "facts"]
            tables += [_prices(db, self.prices)] if self.prices else []
            tables += [_owners(db, worked_out, sessions)] if worked_out else []
            tables += (
                [_read_rates(db)] if any("read_rate" in sql for sql in wanted.values()) else []
            )
            keys = [f"key{worked_out.index(key)}" if key in worked_out else key for key in by]
            cursor = db.execute(
                f"SELECT {', '.join([*keys, *wanted.values()])} FROM {' '.join(tables)}"
                f" WHERE {' AND '.join(f'({condition})' for condition in conditions)}"
                + f" GROUP BY {', '.join(keys)}"
                * bool(keys),
                values,
            )
            names = (*by, *wanted)
            return [dict(zip(names, row, strict=True)) for row in cursor]


def _with_days(
    db: sqlite3.Connection, period: Selection, shift: Callable[[date], date] | None
) -> str:
    span = db.execute("SELECT (SELECT MIN(quarter) FROM facts), (SELECT MAX(quarter) FROM facts)")
    day, last = (period.moment((quarter or 0) * QUARTER_MS).date() for quarter in span.fetchone())
    days, opens = [], 0
    while day <= last:
        labels = periods_of(shift(day) if shift else day).values()
        day += timedelta(1)
        closes = midnight(day, period.zone) // QUARTER_MS
        days.append((opens, closes, *labels))
        opens = closes
    db.execute("CREATE TEMP TABLE days (opens, closes, day, week, month)")
    db.executemany("INSERT INTO days VALUES (?, ?, ?, ?, ?)", days)
    return "days CROSS JOIN facts ON quarter >= opens AND quarter < closes"


def _owners(db: sqlite3.Connection, keys: list[str], sessions: Mapping[str, Keys]) -> str:
    columns = ", ".join(f"key{number}" for number in range(len(keys)))
    db.execute(f"CREATE TEMP TABLE owners (of_trace PRIMARY KEY, {columns}) WITHOUT ROWID")
    rows = ([trace, *map(own.get, keys)] for trace, own in sessions.items())
    db.executemany(f"INSERT INTO owners VALUES (?{', ?' * len(keys)})", rows)
    return "LEFT JOIN owners ON of_trace = trace_id"


def _prices(db: sqlite3.Connection, prices: Prices) -> str:
    """Makes a table of each model's rates, and returns the SQL that joins it.

    The model that served a call goes before the one that was asked for.
    """
    applies = f"{ALL_TOKENS} > 0" if prices.for_all else "NOT priced"
    models = db.execute(f"SELECT DISTINCT {_OF_A_MODEL} FROM facts WHERE {applies}").fetchall()
    rates = [(*m, *found) for m in models if (found := prices.rates(m[0], m[2], m[1]))]
    columns = ["of_provider", "of_model", "of_response", *(f"per_{kind}" for kind in PRICED)]
    db.execute(f"CREATE TEMP TABLE prices ({', '.join(columns)})")
    db.executemany(f"INSERT INTO prices VALUES ({', '.join('?' * len(columns))})", rates)
    return f"LEFT JOIN prices ON {applies} AND ({', '.join(columns[:3])}) IS ({_OF_A_MODEL})"


def _read_rates(db: sqlite3.Connection) -> str:
    """Makes a table of what a cached token costs, and returns the SQL that joins it.

    It has picodollars for each model that is seen to cache, whatever the report's filters.
    """
    db.execute(
        "CREATE TEMP TABLE reads AS SELECT provider AS read_provider, model AS read_model,"
        " IFNULL(TOTAL(read_picodollars) / SUM(cache_read_tokens * (read_picodollars > 0)), 0)"
        " AS read_rate FROM facts WHERE cache_read_tokens > 0 GROUP BY provider, model"
    )
    return "LEFT JOIN reads ON miss NOT NULL AND (read_provider, read_model) IS (provider, model)"
