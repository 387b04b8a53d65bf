"""One session as a tree, with its subagents under the calls that started them."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import polars as pl

from replay.errors import UsageError
from replay.job import Job
from replay.model import spans as table
from replay.otlp.attributes import span_name
from replay.rollup.cache import cached_facts
from replay.rollup.filters import Filters, as_sql

MAX_NOTABLE = 8


@dataclass(eq=False, slots=True)
class Node:
    name: str
    kind: str
    start: int
    end: int
    own_tokens: int
    own_cost: float
    #: `failed`, `aborted`, `incomplete`, or empty.
    state: str
    children: list["Node"] = field(default_factory=list)
    #: Tokens, cost and failed calls, here and below, once `add_up` has run.
    totals: tuple[int, float, int] = (0, 0, 0)

    def walk(self, above: tuple["Node", ...] = ()) -> Iterator[tuple["Node", ...]]:
        """The way down to each node."""
        yield (way := (*above, self))
        for child in self.children:
            yield from child.walk(way)

    def add_up(self) -> tuple[int, float, int]:
        own = (
            self.own_tokens,
            self.own_cost,
            self.state == "failed" and self.kind in ("chat", "tool"),
        )
        self.totals = _added([own, *map(Node.add_up, self.children)]) if self.children else own
        return self.totals


class Line(NamedTuple):
    #: For each level above, whether more lines follow on it.
    guides: tuple[bool, ...]
    name: str
    kind: str
    #: Where it begins and ends, as shares of the session's active time.
    begins: float
    ends: float
    milliseconds: int
    tokens: int
    cost: float
    errors: int
    state: str


class Tree(NamedTuple):
    session_id: str
    trace_id: str
    agent: str
    project: str | None
    root: Node

    def lines(self, most: int | None = None) -> list[Line]:
        """With `most`, about that many lines: the rest fold into their sums."""
        self.root.add_up()
        ways = list(self.root.walk())
        shown = _worth_showing(ways, most) if most else {way[-1] for way in ways}
        share = _ActiveTime([way[-1] for way in ways if way[-1].kind in ("prompt", "chat")])

        def line(guides: tuple[bool, ...], name: str, nodes: list[Node]) -> Line:
            start, end = min(n.start for n in nodes), max(n.end for n in nodes)
            alone = len(nodes) == 1
            return Line(
                *(guides, name, nodes[0].kind if alone else "fold", share(start), share(end)),
                sum(node.end - node.start for node in nodes),
                *_added([node.totals for node in nodes]),
                nodes[0].state if alone else "",
            )

        def below(node: Node, guides: tuple[bool, ...]) -> Iterator[Line]:
            if not shown.intersection(node.children):
                yield line(
                    guides, f"{node.name} ({_counted(node.children)})".removesuffix(" ()"), [node]
                )
                return
            yield line(guides, node.name, [node])
            runs = [list(run) for _, run in groupby(node.children, lambda n: n in shown and n)]
            for run in runs:
                deeper = (*guides, run is not runs[-1])
                if len(run) == 1:
                    yield from below(run[0], deeper)
                else:
                    yield line(deeper, f"… {_counted(run)}", run)

        return list(below(self.root, ()))


def find_session(job: Job, wanted: str, where: Filters) -> str:
    """The trace id of `last`, or of the one session whose id or trace id begins so."""
    conditions = ["TRUE"]
    values = as_sql(where, conditions) | {"start": job.selection.start, "end": job.selection.end}
    with cached_facts(job) as db:
        sessions = db.execute(
            "SELECT session, trace_id, cwd, MAX(purpose = 'subagent'), MAX(last_activity) last"
            f" FROM facts WHERE {' AND '.join(conditions)} GROUP BY trace_id"
            " HAVING last >= :start AND last < :end ORDER BY 4, last DESC",
            values,
        ).fetchall()
    matches = sessions[:1] if wanted == "last" else [s for s in sessions if s[0] == wanted]
    matches = matches or [s for s in sessions if s[0].startswith(wanted)]
    matches = matches or [s for s in sessions if len(wanted) >= 8 and s[1].startswith(wanted)]
    if not matches:
        searched = ", ".join(job.intake.searched)
        raise UsageError(f"no session matches {wanted!r}. Looked in: {searched}")
    if len(matches) > 1:
        listed = [f"  {name}  trace {trace[:12]}  {cwd or ''}" for name, trace, cwd, *_ in matches]
        more = [f"  and {len(matches) - 20} more"] if len(matches) > 20 else []
        raise UsageError("\n".join([f"{wanted!r} matches several sessions:", *listed[:20], *more]))
    return str(matches[0][1])


def trees(job: Job, trace_ids: list[str]) -> list[Tree]:
    with cached_facts(job) as db:
        marks = ", ".join("?" * len(trace_ids))
        rows = db.execute(
            f"SELECT DISTINCT family FROM facts WHERE trace_id IN ({marks})", trace_ids
        )
        families = [family for (family,) in rows]
    found: dict[str, Tree] = {}
    for _, spans in job.over_spans(_outline, families):
        found |= {tree.trace_id: tree for tree in _assembled(spans)}
    return [found[trace] for trace in trace_ids]


def _outline(spans: pl.LazyFrame) -> pl.DataFrame:
    kind = pl.col("kind")
    own_name = pl.when(table.agent_is(lambda agent: agent.names_subagents)).then("agent_id")
    label = pl.coalesce(
        pl.when(kind == "prompt").then(pl.format("prompt {}", "prompt_index")),
        pl.when(kind == "turn").then(pl.format("turn {}", "turn_seq")),
        pl.when(kind == "tool").then("tool"),
        pl.when(table.is_root & pl.col("subagent")).then(
            pl.format("subagent {}", pl.coalesce(own_name, "agent_name", "session_id"))
        ),
        pl.format("{} ({})", span_name, "purpose"),
        span_name,
    )
    states = "failed", "aborted", "incomplete"
    outline = spans.select(
        *("trace_id", "span_id", "parent_span_id", "linked_trace_id", "linked_span_id"),
        *("session_id", "agent", "cwd"),
        label.alias("name"),
        *("kind", "start", "end", table.total_tokens.alias("tokens"), pl.col("cost").fill_null(0)),
        state=pl.coalesce(*(pl.when(state).then(pl.lit(state)) for state in states), pl.lit("")),
    )
    return pl.concat(table.in_order(outline.collect(engine="in-memory")))


def _assembled(spans: pl.DataFrame) -> list[Tree]:
    nodes = {row[1]: Node(*row[8:]) for row in spans.iter_rows()}
    roots = {
        trace: Tree(session, trace, agent, cwd or None, nodes[span])
        for trace, span, _, _, _, session, agent, cwd, *_ in spans.filter(table.is_root).iter_rows()
    }
    for trace, span, parent, parent_trace, parent_call, *_ in spans.iter_rows():
        home = roots.get(trace if parent else parent_trace)
        above = nodes.get(parent or parent_call) or (home and home.root)
        if above and (parent or all(way[-1] is not above for way in nodes[span].walk())):
            above.children.append(nodes[span])
    return list(roots.values())


def _worth_showing(ways: list[tuple[Node, ...]], most: int) -> set[Node]:
    """Some failures and subagents, both ends of the session, and then the costliest, top down."""
    if len(ways) <= most:
        return {way[-1] for way in ways}
    root = ways[0][0]
    failures = [w for w in ways if w[-1].state == "failed" and not w[-1].children]
    failures.sort(key=lambda way: way[-1].kind != "chat")
    subagents = [way for way in ways[1:] if way[-1].kind == "session"]
    shown = {root, *root.children[:2], *root.children[-2:]}
    shown.update(*failures[: MAX_NOTABLE // 2], *subagents[:MAX_NOTABLE])
    for way in sorted(ways, key=lambda way: (len(way), -way[-1].totals[1], -way[-1].totals[0])):
        if len(shown) >= most * 2 // 3:  # the folds take lines too
            break
        shown.update(way)
    return shown


class _ActiveTime:
    """An axis without the idle time between prompts, which would dwarf the work."""

    def __init__(self, nodes: list[Node]) -> None:
        self._starts, self._ends, self._before = [0], [0], [0]
        for node in sorted(nodes, key=lambda node: node.start):
            if node.start > self._ends[-1]:
                self._before.append(self._total)
                self._starts.append(node.start)
                self._ends.append(node.end)
            self._ends[-1] = max(self._ends[-1], node.end)

    @property
    def _total(self) -> int:
        return self._before[-1] + self._ends[-1] - self._starts[-1]

    def __call__(self, time: int) -> float:
        at = bisect_right(self._starts, time) - 1
        return (self._before[at] + min(time, self._ends[at]) - self._starts[at]) / (
            self._total or 1
        )


def _added(totals: list[tuple[int, float, int]]) -> tuple[int, float, int]:
    tokens, cost, errors = zip(*totals, strict=True)
    return sum(tokens), sum(cost), sum(errors)


def _counted(nodes: list[Node]) -> str:
    kinds = [{"chat": "call", "session": "subagent"}.get(node.kind, node.kind) for node in nodes]
    counts = ((kinds.count(kind), kind) for kind in dict.fromkeys(kinds))
    return ", ".join(f"{count} {kind}{'s' * (count != 1)}" for count, kind in counts)
