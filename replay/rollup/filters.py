"""Turns the names that a user typed into the exact values to keep."""

import json
from collections.abc import Mapping, Sequence

from replay.job import Job
from replay.keys import CALL_KEYS, PERIODS
from replay.rollup.cache import cached_facts
from replay.rollup.fields import QUARTER_MS, periods_of
from replay.teams.attribution import Keys, SessionFacts

#: Keeps the rows whose column has one of the values. An empty text stands for null.
Filters = Mapping[str, Sequence[str | int]]


def session_keys(job: Job) -> dict[str, Keys]:
    """Each session's report keys, by its trace id."""
    with cached_facts(job) as db:
        rows = db.execute(
            "SELECT trace_id, session, agent, cwd, user, repo, labels, MAX(last_activity)"
            " FROM facts GROUP BY trace_id"
        ).fetchall()
    return {row[0]: job.attribution.keys(SessionFacts._make(row)) for row in rows}


def stated_users(job: Job) -> set[str | None]:
    """The users that bundles name, and None if a session has none."""
    with cached_facts(job) as db:
        return {user for (user,) in db.execute("SELECT DISTINCT user FROM facts")}


def resolve_filters(job: Job, sessions: Mapping[str, Keys]) -> Filters:
    """The exact values that the job's filters keep, by column.

    `sessions` is needed only if a session's key is asked for.
    """
    where, exact = job.where, dict[str, Sequence[str | int]]()
    if job.selection.agent:
        exact["agent"] = [job.selection.agent]
    if where.session_keys:
        exact["trace_id"] = [trace for trace, keys in sessions.items() if where.keeps_session(keys)]
    for key in where.names.keys() & CALL_KEYS:
        with cached_facts(job, in_detail=key == "tool") as db:
            values = db.execute(f"SELECT DISTINCT IFNULL({key}, '') FROM facts").fetchall()
        exact[key] = [value for (value,) in values if where.keeps(key, value)]
    if periods := where.names.keys() & PERIODS:
        with cached_facts(job) as db:
            quarters = [quarter for (quarter,) in db.execute("SELECT DISTINCT quarter FROM facts")]
        days = {quarter: job.selection.moment(quarter * QUARTER_MS).date() for quarter in quarters}
        kept = {
            d for d in set(days.values()) if all(where.keeps(p, periods_of(d)[p]) for p in periods)
        }
        exact["quarter"] = [quarter for quarter, day in days.items() if day in kept]
    return exact


def as_sql(where: Filters, conditions: list[str]) -> dict[str, str]:
    """Adds to the conditions of a query on the facts, and returns their parameters."""
    conditions += [f"IFNULL({key}, '') IN (SELECT value FROM json_each(:{key}))" for key in where]
    return {key: json.dumps(list(values)) for key, values in where.items()}
