"""The report as one HTML file that asks for nothing from the network. `viewer/` is its program."""

import json
import os
import re
from collections.abc import Iterator
from datetime import date, timedelta
from importlib import resources

import jinja2

from replay import __version__
from replay.privacy.names import last_part
from replay.render import outlines
from replay.render.text import plural
from replay.rollup.cube import DIMENSIONS, UNITS_A_DOLLAR, Cube, cube
from replay.rollup.fields import Row
from replay.rollup.reporter import Reporter
from replay.rollup.tree import TEXTS, Tree

#: Mail servers commonly refuse more than 20 MB, and an attachment grows by a third.
MAX_BYTES = 14_500_000
MAX_PROBLEMS = 10
#: In the order in which they need each other.
SCRIPTS = (
    "data",
    "view",
    "format",
    "dom",
    "table",
    "chart",
    "controls",
    "sections",
    "session",
    "main",
)
_KEYS = ("model", "repo", "user", "agent", "project", "branch")


def page(reporter: Reporter, session: Tree | None = None) -> str:
    """The HTML file: of all that the reporter covers, or of one session with any text it has."""
    query = reporter.query
    found = cube(query, set(session.rows["trace_id"]) if session else ())
    days, traces = _days(found), [*found.sessions]
    labels = sorted(query.labels)
    keys = [*_KEYS[:2], *labels, *_KEYS[2:]]
    is_cut = found.periods and query.job.selection.start
    data: Row = {
        "days": [*map(str, days)],
        "periods": [[[*map(str, ends)] for ends in period] for period in found.periods],
        "heldFrom": str(found.periods[0].before[0]) if is_cut else "",
        "keys": keys,
        "unitsADollar": UNITS_A_DOLLAR,
        "sessions": _sessions(found, [key for key in keys if key not in DIMENSIONS]),
        "facts": _facts(found, days, traces),
        "opens": session and traces.index(session.trace_id),
    }
    packer = outlines.Packer(query, days, traces)
    if session:
        data["sessions"]["top"] = [data["opens"]] * len(traces)
        data["trees"] = {data["opens"]: packer.with_text(session.rows)}
    else:
        room = MAX_BYTES - len(_as_json(data))
        data["trees"] = packer.as_many_as_fit(_dearest_first(found), room)
    viewer = resources.files(__package__) / "viewer"
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string((viewer / "page.html").read_text("utf-8")).render(
        title=(session.title or f"Session {session.session_id}") if session else "Agent usage",
        scope=[*_scope(reporter, found)],
        warnings=[*_warnings(reporter, found, session)],
        has_text=bool(session and (session.title or any(session.rows[t].count() for t in TEXTS))),
        version=__version__,
        style=(viewer / "page.css").read_text("utf-8"),
        script="\n".join((viewer / f"{name}.js").read_text("utf-8") for name in SCRIPTS),
        data=_as_json(data),
    )


def _as_json(data: object) -> str:
    """JSON for a script element. With no `<`, nothing in it can end the element."""
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _days(found: Cube) -> list[date]:
    if not found.periods:
        return []
    first, last = found.periods[0].days
    first = min(first, date.fromisoformat(min(row["day"] for row in found.rows)))
    return [first + timedelta(offset) for offset in range((last - first).days + 1)]


def _sessions(found: Cube, keys: list[str]) -> Row:
    numbers = {trace: number for number, trace in enumerate(found.sessions)}
    columns: Row = {
        name: [row.get(name) for row in found.sessions.values()] for name in ("id", "session")
    }
    columns["keys"] = {key: [row.get(key) for row in found.sessions.values()] for key in keys}
    return columns | {"top": [numbers[row["top"]] for row in found.sessions.values()]}


def _facts(found: Cube, days: list[date], traces: list[str]) -> Row:
    """The page's facts by column. A name is a number in its column's list of names."""
    rows = found.rows
    day, session = ({str(value): n for n, value in enumerate(values)} for values in (days, traces))
    names = {key: sorted({row[key] or "" for row in rows}) for key in DIMENSIONS[2:]}
    numbers = {key: {name: n for n, name in enumerate(some)} for key, some in names.items()}
    return {
        "day": [day[row["day"]] for row in rows],
        "session": [session[row["trace_id"]] for row in rows],
        "names": names,
        "named": {key: [numbers[key][row[key] or ""] for row in rows] for key in names},
        "sums": {
            name: [row[name] for row in rows] for name in [*next(iter(rows), ())][len(DIMENSIONS) :]
        },
    }


def _in_range(found: Cube) -> list[Row]:
    return [row for row in found.rows if row["day"] >= str(found.periods[0].days[0])]


def _dearest_first(found: Cube) -> list[str]:
    costs: dict[str, tuple[int, int]] = {}
    for row in _in_range(found):
        cost, tokens = costs.get(top := found.sessions[row["trace_id"]]["top"], (0, 0))
        costs[top] = cost + row["cost"], tokens + row["tokens"]
    return sorted(costs, key=costs.__getitem__, reverse=True)


def _scope(reporter: Reporter, found: Cube) -> Iterator[str]:
    job, prices = reporter.job, reporter.query.prices
    days = found.periods[0].days if found.periods else job.selection.days()
    if days[0]:
        yield " to ".join(map(str, dict.fromkeys(days)))
    if len(_in_range(found)) < len(found.rows):
        yield "compared with {} to {}".format(*found.periods[0].before)
    yield f"time zone {job.selection.zone_name}"
    filters = job.where.names | ({"agent": [job.selection.agent]} if job.selection.agent else {})
    for key, names in filters.items():
        shown = map({"project": _last_part, "model": last_part}.get(key, str), names)
        yield f"only {key} {' or '.join(name or '(none)' for name in shown)}"
    if prices:
        yield (
            "priced by a price file" if prices.for_all else "~ includes estimates from a price file"
        )


def _warnings(reporter: Reporter, found: Cube, session: Tree | None) -> Iterator[str]:
    intake = reporter.intake
    if problems := intake.problems:
        named = (
            _last_part(path) + mark + why
            for path, mark, why in (p.partition(": ") for p in problems)
        )
        listed = "; ".join([*named][:MAX_PROBLEMS]) + "; and more" * (len(problems) > MAX_PROBLEMS)
        files = plural(len(problems), "file")
        yield f"These figures may be too low: {files} could not be read ({listed})."
    if intake.lines_skipped:
        yield f"Unreadable text was skipped on {plural(intake.lines_skipped, 'line')}."
    if unpriced := sum(row["unpriced_tokens"] for row in _in_range(found)):
        yield f"{unpriced:,} tokens are unpriced. A cost that leaves some out ends in +."
    if session and session.no_text:
        yield "Text is missing: its files are gone, or have none."


def _last_part(path: str) -> str:
    return os.path.basename(re.sub(r"[\\/]+", "/", path).partition("?")[0].rstrip("/"))
