"""Sessions with their subagents folded in, and the ids by which `show` finds them."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from replay.errors import UsageError
from replay.job import Job
from replay.keys import SESSION_KEYS
from replay.rollup.cache import cached_facts
from replay.rollup.fields import Row
from replay.rollup.query import ALL_TOKENS, Query, count
from replay.rollup.usage import cost_fields, in_order
from replay.selection import END_OF_TIME
from replay.teams.attribution import Keys

MIN_TRACE_PREFIX = 8
#: A shorter id may soon be another session's too.
LASTING_ID = 8
MAX_CANDIDATES = 20


class Listing(NamedTuple):
    rows: list[Row]
    rows_left_out: int
    #: Of those that were to be searched or titled, how many have no file with text any more.
    without_text: int


def _sums(query: Query) -> dict[str, str]:
    counted = "prompts", "model_calls", "side_calls", "tool_calls", "provider_errors", "tool_errors"
    fields = {name: count(name) for name in counted} | {"total_tokens": count(ALL_TOKENS)}
    return fields | cost_fields(query)


def column_types(query: Query) -> dict[str, type]:
    """The columns that every listing has, with their types."""
    names = dict.fromkeys(("session", "id", "trace_id", *SESSION_KEYS), str)
    sums = {name: float if "cost" in name else int for name in (*_sums(query), "subagents")}
    return {**names, **sums, "last_activity": str, "title": str}


def sessions(query: Query) -> list[Row]:
    """A row of totals for each session with its subagents, the last active first.

    `traces` has its trace id, and those of its subagents.
    """
    job, selection = query.job, query.job.selection
    job.where.require_whole_sessions()
    fields = _sums(query)
    facts = {"parent": "MAX(parent)", "last_activity": "MAX(last_activity)"}
    ever, is_whole = selection._replace(start=0, end=END_OF_TIME), not query.filters
    own = {
        row["trace_id"]: row
        for row in query.rows(fields | facts, ["trace_id"], period=ever, is_filtered=False)
    }
    picked = (
        own.keys()
        if is_whole
        else {row["trace_id"] for row in query.rows({}, ["trace_id"], period=ever)}
    )
    trees: dict[str, list[str]] = {}
    for trace in own:
        trees.setdefault(_top(trace, own), []).append(trace)
    ids, rows = short_ids(query.sessions), []
    for top, traces in trees.items():
        last = max(own[trace]["last_activity"] for trace in traces)
        if selection.start <= last < selection.end and any(trace in picked for trace in traces):
            sums = {name: sum(own[trace][name] for trace in traces) for name in fields}
            sums |= {"prompts": own[top]["prompts"], "subagents": len(traces) - 1}
            names = {"session": None, "id": ids[top], "trace_id": top, **query.sessions[top]}
            traces = sorted(traces, key=lambda trace: trace != top)
            rows.append(names | sums | {"last_activity": last, "traces": traces})
    return sorted(rows, key=lambda row: (-row["last_activity"], row["trace_id"]))


def listing(
    query: Query, grep: str | None, sort: str | None, top: int | None, with_text: bool
) -> Listing:
    """The sessions, searched, sorted and cut.

    Only `with_text` do the rows have a `title`, and the line that is a `match`.
    """
    job, rows = query.job, sessions(query)
    rows = in_order(rows, [*rows[0]][:-1], sort) if sort and rows else rows
    without_text: set[str] = set()
    if grep is not None or with_text:
        from replay.rollup import excerpts

        if grep is not None:
            rows = excerpts.matching(job, rows, grep, without_text)
        if with_text:
            excerpts.add_titles(job, rows[: top or None], without_text)
    kept = rows[: top or None]
    for row in kept:
        del row["traces"]
        row["last_activity"] = job.selection.moment(row["last_activity"]).isoformat("T", "seconds")
        row |= {} if with_text else {"title": None} | ({} if grep is None else {"match": None})
    return Listing(kept, len(rows) - len(kept), len(without_text))


def tops(query: Query) -> dict[str, str]:
    """For each trace id, that of the session which it is folded into."""
    ever = query.job.selection._replace(start=0, end=END_OF_TIME)
    rows = query.rows({"parent": "MAX(parent)"}, ["trace_id"], period=ever, is_filtered=False)
    own = {row["trace_id"]: row for row in rows}
    return {trace: _top(trace, own) for trace in own}


def _top(trace: str, own: Mapping[str, Row]) -> str:
    """The trace id of a session's topmost parent. In a circle of parents, the least."""
    way = [trace]
    while (parent := own[way[-1]]["parent"]) in own:
        if parent in way:
            return min(way[way.index(parent) :])
        way.append(parent)
    return way[-1]


def short_ids(sessions: Mapping[str, Keys], least: int = 1) -> dict[str, str]:
    """For each trace id, the shortest text by which `find_session` finds it."""
    names = {trace: keys["session"] or "" for trace, keys in sessions.items()}
    ordered = sorted(names, key=names.__getitem__)
    ids = {}
    for at, trace in enumerate(ordered):
        name, others = (
            names[trace],
            [names[t] for t in ordered[max(at - 1, 0) : at + 2] if t != trace],
        )
        shared = max((len(os.path.commonprefix([name, o])) for o in others), default=0)  # noqa: RUF071
        short = name[: max(shared + 1, least)]
        short = name if short == "last" else short
        ids[trace] = trace[:12] if name in (*others, "last") or name.startswith("-") else short
    return ids


def find_session(query: Query, wanted: str) -> str:
    """The trace id of `last`, or of the one session whose id or trace id begins so."""
    rows = sessions(query)
    known = {trace: query.sessions[trace] for row in rows for trace in row["traces"]}
    names = {trace: keys["session"] or "" for trace, keys in known.items()}
    matches = [*known][:1] if wanted == "last" else [t for t in known if names[t] == wanted]
    matches = matches or [trace for trace in known if names[trace].startswith(wanted)]
    matches = matches or [
        t for t in known if len(wanted) >= MIN_TRACE_PREFIX and t.startswith(wanted)
    ]
    if not matches:
        searched = ", ".join(query.job.intake.searched)
        raise UsageError(f"no session matches {wanted!r}. Looked in: {searched}")
    if len(matches) > 1:
        listed = [f"  {names[t]}  trace {t[:12]}  {known[t]['project'] or ''}" for t in matches]
        more = len(listed) - MAX_CANDIDATES
        listed[MAX_CANDIDATES:] = [f"  and {more} more"] * (more > 0)
        raise UsageError("\n".join([f"{wanted!r} matches several sessions:", *listed]))
    return str(matches[0])


def family_of(job: Job, trace: str) -> int:
    with cached_facts(job) as db:
        return int(db.execute("SELECT family FROM facts WHERE trace_id = ?", [trace]).fetchone()[0])
