"""One session as a tree, with its subagents under the calls that started them."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl

from replay.job import Job
from replay.model import spans as table
from replay.model.columns import looked_up
from replay.rollup.cache import cached_facts
from replay.rollup.excerpts import sources_of, titles
from replay.rollup.fields import Row
from replay.rollup.findings import is_model_call, with_findings
from replay.rollup.listing import families_of
from replay.store.ingest import read_unstored
from replay.trace.rebuild import rebuild

col = pl.col
_TEXTS = ("input", "output", "error")
_STATES = ("failed", "aborted", "incomplete")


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
    #: `session`, `subagent`, `prompt`, `turn` (with its model call), `tool` or `side_call`.
    kind: str
    #: A tool's or subagent's, or a side call's purpose.
    name: str | None
    #: A prompt's or turn's, counted in its session from 1.
    number: int | None
    start: int
    end: int
    #: `failed`, `aborted`, `incomplete`, or empty.
    state: str = ""
    model: str | None = None
    #: A call's input tokens, the cache included.
    context: int | None = None
    #: Its cause.
    cache_miss: str | None = None
    error_kind: str | None = None
    #: A prompt's message or a tool's arguments; the answer or result; a provider's error.
    input: str | None = None
    output: str | None = None
    error: str | None = None
    own: Totals = Totals()  # noqa: RUF009
    #: Here and below.
    totals: Totals = Totals()  # noqa: RUF009
    children: list["Node"] = field(default_factory=list)

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def add_up(self) -> Totals:
        self.totals = Totals.of([self.own, *map(Node.add_up, self.children)])
        return self.totals

    def as_data(self) -> Row:
        named = "kind", "name", "number", "start", "end", "state", "model", "context", "cache_miss"
        fields = {name: getattr(self, name) for name in (*named, "error_kind", *_TEXTS)}
        stated = {name: value for name, value in fields.items() if value not in (None, "")}
        return stated | self.totals._asdict() | {"children": [*map(Node.as_data, self.children)]}


class Tree(NamedTuple):
    session_id: str
    trace_id: str
    agent: str
    project: str | None
    root: Node
    #: The session's name, or else its first prompt.
    title: str | None = None
    #: Why text that was asked for is lacking: `gone`, `partly gone`, or `none` in its sources.
    no_text: str | None = None


def trees(job: Job, trace_ids: list[str], with_text: bool = False) -> list[Tree]:
    with cached_facts(job) as db:
        caching = set(db.execute("SELECT provider, model FROM facts WHERE cache_read_tokens"))
    found: dict[str, Tree] = {}
    for _, spans in job.over_spans(_outline, families_of(job, trace_ids)):
        wanted = [trace for trace in trace_ids if trace in spans["trace_id"]]
        below = _with_subagents(spans, wanted)
        family, spans = set(spans["trace_id"]), spans.filter(col("trace_id").is_in(below))
        no_text = None
        if with_text:
            spans, no_text = _with_text(job, spans, below, family)
        found |= {t.trace_id: t._replace(no_text=no_text) for t in _assembled(spans, caching)}
    named = titles(job, set(trace_ids), set()) if with_text else {}
    return [found[trace]._replace(title=named.get(trace)) for trace in trace_ids]


def _outline(spans: pl.LazyFrame) -> pl.DataFrame:
    """A turn and its model call are one row, under the turn's id."""
    rows = with_findings(spans.collect(engine="in-memory"))
    turns = rows.filter(kind="turn").select(turn_id="span_id", above="parent_span_id")
    rows = rows.filter(col("kind") != "turn").with_columns(
        turn_id=pl.when(is_model_call).then("parent_span_id")
    )
    own_name = pl.when(table.agent_is(lambda agent: agent.names_subagents)).then("agent_id")
    subagent = pl.when(table.is_root).then(pl.coalesce(own_name, "agent_name", "session_id"))
    kind = (
        pl.when(is_model_call).then(pl.lit("turn"))
        .when(table.is_chat).then(pl.lit("side_call"))
        .when(table.is_root & col("linked_trace_id").is_not_null()).then(pl.lit("subagent"))
        .otherwise("kind")
    )  # fmt: skip
    return looked_up(rows, turns.unique("turn_id"), "turn_id").select(
        *("trace_id", "span_id", "linked_trace_id", "linked_span_id", "session_id", "agent", "cwd"),
        *("start", "end", "provider", "model", "miss", "loops", "error_kind", "unmetered_times"),
        node=pl.coalesce("turn_id", "span_id"),
        parent=pl.when(is_model_call).then("above").otherwise("parent_span_id"),
        kind=kind,
        name=pl.coalesce("tool", "purpose", subagent),
        number=pl.when(is_model_call).then("turn_seq").when(kind="prompt").then("prompt_index"),
        state=pl.coalesce(*(pl.when(state).then(pl.lit(state)) for state in _STATES), pl.lit("")),
        context=pl.when(table.is_chat).then(table.input_tokens),
        tokens=table.total_tokens,
        cost=col("cost").fill_null(0),
    )


def _with_subagents(spans: pl.DataFrame, traces: list[str]) -> list[str]:
    links, found = spans.select("trace_id", "linked_trace_id").drop_nulls().rows(), set(traces)
    while more := {child for child, parent in links if parent in found} - found:
        found |= more
    return [*found]


def _with_text(
    job: Job, spans: pl.DataFrame, traces: list[str], family: set[str]
) -> tuple[pl.DataFrame, str | None]:
    """Reads the files again, in memory. What is left of a fork's parent may be in the fork's."""
    sources = sources_of(job, traces)
    has_files = set(traces) <= {trace for source in sources for trace in source.traces}
    sources = sources if has_files else sources_of(job, family)
    if not sources:
        return spans, "gone"
    batch = read_unstored(job.config, [source[:2] for source in sources], family)
    rebuilt = rebuild(batch.events(), batch.bundled_spans(), batch.copies, None, with_ids=True)
    texts = rebuilt.select("span_id", *_TEXTS).collect().unique("span_id")
    spans = looked_up(spans, texts, "span_id")
    if any(spans[name].count() for name in _TEXTS):
        return spans, None if has_files else "partly gone"
    return spans, "none" if has_files else "gone"


def _assembled(spans: pl.DataFrame, caching: set[Any]) -> list[Tree]:
    rows = spans.sort("start", "number", "end", "span_id").to_dicts()
    nodes = {row["node"]: _node(row, caching) for row in rows}
    roots = {row["trace_id"]: row for row in rows if row["kind"] in ("session", "subagent")}
    for row in rows:
        node, is_root = nodes[row["node"]], row["kind"] in ("session", "subagent")
        home = roots.get(row["linked_trace_id"] if is_root else row["trace_id"])
        above = nodes.get(row["linked_span_id" if is_root else "parent"]) or (
            home and nodes[home["node"]]
        )
        if above and not (is_root and above in node.walk()):
            above.children.append(node)
    found = []
    for trace, row in roots.items():
        root = nodes[row["node"]]
        root.children += (
            Node("side_call", "compaction", None, at, at) for at in row["unmetered_times"] or ()
        )
        _put_side_calls_in_place(root)
        root.input = root.output = None  # its first prompt and last answer have them
        found.append(Tree(row["session_id"], trace, row["agent"], row["cwd"] or None, root))
    for tree in found:
        tree.root.add_up()
    return found


def _node(row: Row, caching: set[Any]) -> Node:
    is_call = row["kind"] in ("turn", "side_call")
    miss = row["miss"] if (row["provider"], row["model"]) in caching else None
    own = Totals(
        tokens=row["tokens"],
        cost=row["cost"],
        unpriced_tokens=0 if row["cost"] else row["tokens"],
        calls=int(is_call),
        errors=int(row["state"] == "failed" and row["kind"] in ("turn", "tool")),
        cache_misses=int(bool(miss)),
        loop_calls=int(bool(row["loops"])),
    )
    return Node(
        **{name: row[name] for name in ("kind", "name", "number", "start", "end", "state")},
        model=row["model"] if is_call else None,
        context=row["context"] or None,
        cache_miss=miss,
        error_kind=row["error_kind"],
        input=row.get("input"),
        output=row.get("output"),
        error=row.get("error"),
        own=own,
    )


def _put_side_calls_in_place(root: Node) -> None:
    """Among the turns of the prompt that they fall in."""
    prompts = [node for node in root.children if node.kind == "prompt"]
    starts, others, root.children = [p.start for p in prompts], root.children, [*prompts]
    for node in (other for other in others if other.kind != "prompt"):
        at = bisect_right(starts, node.start)
        host = prompts[at - 1] if at and node.start < prompts[at - 1].end else root
        host.children.append(node)
    for host in (root, *prompts):
        host.children.sort(key=lambda node: node.start)
