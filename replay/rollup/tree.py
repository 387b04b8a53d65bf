"""One session as a tree, with its subagents under the calls that started them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import polars as pl

from replay.job import Job
from replay.model.columns import filled_out, looked_up
from replay.rollup.excerpts import sources_of, titles
from replay.rollup.fields import Row
from replay.rollup.listing import family_of
from replay.rollup.outline import AMOUNTS, Rules, outline
from replay.rollup.query import Query
from replay.store.ingest import read_unstored
from replay.trace.rebuild import rebuild

col = pl.col
TEXTS = ("input", "output", "error")
_STATED = (
    *("kind", "name", "number", "start", "end", "state", "model", "context", "cache_miss"),
    *("error_kind", *TEXTS),
)


class Totals(NamedTuple):
    tokens: int = 0
    cost: float = 0
    unpriced_tokens: int = 0
    calls: int = 0
    #: Failed calls and tool runs.
    errors: int = 0
    cache_misses: int = 0
    loop_calls: int = 0

    @classmethod
    def of(cls, parts: list["Totals"]) -> "Totals":
        return cls._make(map(sum, zip(*parts, strict=True)))


@dataclass(eq=False, slots=True)
class Node:
    own: Totals
    #: `session`, `subagent`, `prompt`, `turn` (with its model call), `tool` or `side_call`.
    kind: str
    #: A tool's or subagent's, or a side call's purpose.
    name: str | None
    #: A prompt's or turn's, counted in its session from 1.
    number: int | None
    start: int
    end: int
    #: `failed`, `aborted`, `incomplete`, or empty.
    state: str
    model: str | None
    #: A call's input tokens, the cache included.
    context: int | None
    #: Its cause.
    cache_miss: str | None
    error_kind: str | None
    #: A prompt's message or a tool's arguments; the answer or result; a provider's error.
    input: str | None
    output: str | None
    error: str | None
    #: Here and below.
    totals: Totals = Totals()  # noqa: RUF009
    children: list["Node"] = field(default_factory=list)

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def add_up(self) -> Totals:
        below = [*map(Node.add_up, self.children)]
        self.totals = Totals.of([self.own, *below]) if below else self.own
        return self.totals

    def as_data(self) -> Row:
        stated = {name: getattr(self, name) for name in _STATED}
        known = {name: value for name, value in stated.items() if value not in (None, "")}
        return known | self.totals._asdict() | {"children": [*map(Node.as_data, self.children)]}


class Tree(NamedTuple):
    session_id: str
    trace_id: str
    agent: str
    project: str | None
    root: Node
    #: The session's name, or else its first prompt.
    title: str | None
    #: Why text that was asked for is lacking: `gone`, `partly gone`, or `none` in its sources.
    no_text: str | None
    #: The same as a table, in the columns of `outline`.
    rows: pl.DataFrame


def tree(query: Query, trace_id: str, with_text: bool) -> Tree:
    job, rules = query.job, Rules(query.caching_models(), query.prices, detached=[trace_id])
    [(_, family)] = job.over_spans(partial(outline, rules), [family_of(job, trace_id)])
    top = family.filter(col("above").is_null(), trace_id=trace_id).row(0, named=True)
    rows, title, no_text = family.filter(top=top["row"]), None, None
    if with_text:
        rows, no_text = _with_text(job, rows, set(family["trace_id"]))
        title = titles(job, {trace_id}, set()).get(trace_id)
    rows = filled_out(rows, dict.fromkeys(TEXTS, pl.String()))
    return Tree(
        session_id=top["session_id"],
        trace_id=trace_id,
        agent=top["agent"],
        project=top["cwd"] or None,
        root=_assembled(rows, top["row"]),
        title=title,
        no_text=no_text,
        rows=rows,
    )


def _with_text(job: Job, rows: pl.DataFrame, family: set[str]) -> tuple[pl.DataFrame, str | None]:
    """Adds each row's text, by reading the files again in memory.

    What is left of a fork's parent may be in the fork's file.
    """
    sources = sources_of(job, traces := set(rows["trace_id"]))
    has_files = traces <= {trace for source in sources for trace in source.traces}
    sources = sources if has_files else sources_of(job, family)
    if not sources:
        return rows, "gone"
    batch = read_unstored(job.config, [(source.path, source.stamp) for source in sources], family)
    rebuilt = rebuild(batch.events(), batch.bundled_spans(), batch.copies, None, with_ids=True)
    texts = rebuilt.filter(col("kind") != "session").select("span_id", *TEXTS).collect()
    rows = looked_up(rows, texts.unique("span_id"), "span_id")
    if any(rows[name].count() for name in TEXTS):
        return rows, None if has_files else "partly gone"
    return rows, "none" if has_files else "gone"


def _assembled(rows: pl.DataFrame, top: int) -> Node:
    owns = map(Totals._make, rows.select(AMOUNTS).iter_rows())
    nodes = {
        row: Node(own, *stated)
        for row, own, stated in zip(
            rows["row"], owns, rows.select(_STATED).iter_rows(), strict=True
        )
    }
    for row, above in rows.select("row", "above").drop_nulls().iter_rows():
        nodes[above].children.append(nodes[row])
    nodes[top].add_up()
    return nodes[top]
