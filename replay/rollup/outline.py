"""Sessions as flat trees: a row for each prompt, turn, tool, side call and subagent.

A turn and its model call are one row. `above`, `top` and `under` are row numbers. The last is
of the prompt or side call, straight below the top, that a row is in.
"""

from collections.abc import Collection
from typing import NamedTuple

import polars as pl

from replay.model import spans as table
from replay.model.columns import REAL, TEXT, looked_up, tops, typed
from replay.rollup import findings
from replay.rollup.facts import with_report_keys
from replay.rollup.filters import Filters
from replay.rollup.findings import is_model_call, with_findings
from replay.rollup.prices import PRICED, Prices

col = pl.col
#: Each row's own, which add up.
AMOUNTS = ("tokens", "cost", "unpriced_tokens", "calls", "errors", "cache_misses", "loop_calls")
_STATES = ("failed", "aborted", "incomplete")
_MODEL = ["provider", "response_model", "model"]
_READ = dict.fromkeys(
    [
        *(*findings.COLUMNS, *_STATES, *_MODEL, *PRICED, "error_kind", "unmetered_times"),
        *("span_id", "linked_trace_id", "linked_span_id", "session_id", "subagent", "cwd"),
        *("agent", "agent_id", "agent_name", "branch", "local_branch"),
    ]
)


class Rules(NamedTuple):
    """What an outline needs beyond its spans. It pickles, for a worker."""

    #: The providers and models that are seen to read from a cache.
    caching: Collection[tuple[str | None, str | None]]
    prices: Prices | None
    #: Subagents that are to be trees of their own.
    detached: Collection[str] = ()
    #: What `is_counted` must meet. Times are epoch milliseconds.
    filters: Filters = {}  # noqa: RUF012
    times: tuple[int, int] = (0, 2**62)


def outline(rules: Rules, spans: pl.LazyFrame) -> pl.DataFrame:
    """A row for each session, prompt, turn and tool in order of time, each with its parent."""
    rows = _rows(with_findings(spans.select(*_READ).collect(engine="in-memory")), rules)
    rows = pl.concat([rows, _unmetered(rows)], how="diagonal_relaxed").drop("unmetered_times")
    rows = rows.sort("start", "number", "end", "span_id").with_row_index("row")
    above = _above(rows, rules.detached)
    rows = rows.with_columns(top=tops(above)).with_columns(
        above=pl.when(col("top") != col("row")).then(above)
    )
    below_top = rows.select(pl.when(col("above") != col("top")).then("above")).to_series()
    return rows.with_columns(under=tops(below_top))


def _rows(spans: pl.DataFrame, rules: Rules) -> pl.DataFrame:
    turns = spans.filter(kind="turn").select(
        turn_id="span_id", prompt="parent_span_id", turn_end="end"
    )
    spans = spans.filter(col("kind") != "turn").with_columns(
        turn_id=pl.when(is_model_call).then("parent_span_id"), own_purpose="purpose"
    )
    spans = _with_cost(looked_up(spans, turns.unique("turn_id"), "turn_id"), rules.prices)
    is_turn = table.is_chat & col("own_purpose").is_null()
    kind = (
        pl.when(is_turn).then(pl.lit("turn"))
        .when(table.is_chat).then(pl.lit("side_call"))
        .when(col("linked_trace_id").is_not_null()).then(pl.lit("subagent"))
        .otherwise("kind")
    )  # fmt: skip
    own_name = pl.when(table.agent_is(lambda agent: agent.names_subagents)).then("agent_id")
    subagent = pl.when(table.is_root).then(pl.coalesce(own_name, "agent_name", "session_id"))
    models = pl.concat_str(col("provider", "model").fill_null(""), separator="\0")
    caches = models.is_in([f"{provider or ''}\0{model or ''}" for provider, model in rules.caching])
    is_error = col("failed") & (is_turn | (col("kind") == "tool"))
    met = (col(key).is_in([*some]).fill_null("" in some) for key, some in rules.filters.items())
    return with_report_keys(spans.lazy()).select(
        *("trace_id", "span_id", "linked_trace_id", "linked_span_id", "session_id", "agent", "cwd"),
        *("start", "model", "branch", "error_kind", "unmetered_times"),
        end=pl.max_horizontal("end", "turn_end"),
        node=pl.coalesce("turn_id", "span_id"),
        parent=pl.when(is_turn).then("prompt").otherwise("parent_span_id"),
        kind=kind,
        name=pl.coalesce("tool", "own_purpose", subagent),
        number=pl.when(is_turn).then("turn_seq").when(kind="prompt").then("prompt_index"),
        state=pl.coalesce(*(pl.when(state).then(pl.lit(state)) for state in _STATES), pl.lit("")),
        context=pl.when(table.input_tokens > 0).then(table.input_tokens),
        cache_miss=pl.when(caches).then("miss"),
        is_counted=pl.all_horizontal(col("start").is_between(*rules.times, "left"), *met),
        tokens=table.total_tokens,
        cost="cost",
        unpriced_tokens=pl.when("is_priced").then(0).otherwise(table.total_tokens),
        calls=table.is_chat.cast(pl.Int64),
        errors=is_error.fill_null(False).cast(pl.Int64),
        cache_misses=(caches & col("miss").is_not_null()).cast(pl.Int64),
        loop_calls=col("loops").fill_null(False).cast(pl.Int64),
    ).collect(engine="in-memory")  # fmt: skip


def _with_cost(spans: pl.DataFrame, prices: Prices | None) -> pl.DataFrame:
    """Gives each span the cost that a report shows for it, estimates included."""
    spans = spans.with_columns(
        col("cost").fill_null(0), is_priced=(col("cost") > 0).fill_null(False)
    )
    if not prices:
        return spans
    models = spans.filter(table.is_chat).select(_MODEL).unique().rows()
    known = [(*model, *each) for model in models if (each := prices.rates(*model))]
    schema = dict.fromkeys(_MODEL, TEXT) | typed(REAL, " ".join(f"per_{kind}" for kind in PRICED))
    rates = pl.DataFrame(known, schema, orient="row")
    found = spans.select(_MODEL).join(
        rates, _MODEL, "left", nulls_equal=True, maintain_order="left"
    )
    rated = pl.sum_horizontal(col(kind).fill_null(0) * found[f"per_{kind}"] for kind in PRICED)
    applies = (~col("is_priced") | prices.for_all) & found["per_output_tokens"].is_not_null()
    applies &= table.total_tokens > 0
    return spans.with_columns(
        cost=pl.when(applies).then(rated).otherwise("cost"), is_priced=col("is_priced") | applies
    )


def _unmetered(rows: pl.DataFrame) -> pl.DataFrame:
    """Rows for the compactions that have no usage record, and so no span."""
    roots = rows.drop_nulls("unmetered_times").explode("unmetered_times")
    return roots.select(
        "trace_id",
        *(pl.lit(0).alias(name) for name in AMOUNTS),
        start="unmetered_times",
        end="unmetered_times",
        kind=pl.lit("side_call"),
        name=pl.lit("compaction"),
        state=pl.lit(""),
        is_counted="is_counted",
    )


def _above(rows: pl.DataFrame, detached: Collection[str]) -> pl.Series:
    """Each row's parent. A side call stands among the turns of the prompt that it falls in."""
    is_root = col("kind").is_in(["session", "subagent"])
    stays = ~col("trace_id").is_in([*detached])
    links = rows.select(
        *("trace_id", "start", "kind"),
        node=pl.when(~is_root).then("parent").when(stays).then("linked_span_id"),
        home=pl.when(~is_root).then("trace_id").when(stays).then("linked_trace_id"),
    )
    nodes = rows.select("node", stated="row").drop_nulls().unique("node")
    roots = rows.filter(is_root).select(home="trace_id", root="row").unique("home")
    prompts = rows.filter(kind="prompt").select("trace_id", "start", until="end", prompt="row")
    links = looked_up(looked_up(links, nodes, "node"), roots, "home")
    links = links.join_asof(prompts, on="start", by="trace_id", check_sortedness=False)
    during = pl.when(col("start") < col("until"), kind="side_call").then("prompt")
    return links.select(pl.coalesce(during, "stated", "root")).to_series()
