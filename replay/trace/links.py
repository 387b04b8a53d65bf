"""Gives each span its id, and ties it to its parent."""

from typing import NamedTuple

import polars as pl

from replay.model.columns import looked_up, of_row
from replay.model.ids import span_id


class Rebuilt(NamedTuple):
    """`session`, `prompt` (from 1) and `turn` are row numbers in these tables."""

    sessions: pl.DataFrame
    roots: pl.DataFrame
    prompts: pl.DataFrame
    turns: pl.DataFrame
    calls: pl.DataFrame
    tools: pl.DataFrame


def identified(rebuilt: Rebuilt) -> Rebuilt:
    sessions = rebuilt.sessions.with_columns(span_id=span_id("key", pl.col("agent") + ".session"))
    key, root = (of_row(sessions, name, "session") for name in ("key", "span_id"))

    def id_of(kind: str | pl.Expr, *more: pl.Expr) -> pl.Expr:
        kind = pl.lit(kind) if isinstance(kind, str) else kind
        return span_id(key, kind, "stamp", "occurrence", *more)

    def tool_id(suffix: str) -> pl.Expr:
        return id_of("tool", pl.format("{}{}", "position", suffix))

    prompts = rebuilt.prompts.with_columns(
        span_id=id_of("prompt:" + pl.col("opener")), parent_span_id=root
    )
    turns = rebuilt.turns.with_columns(
        span_id=id_of("turn"), parent_span_id=of_row(prompts, "span_id", pl.col("prompt") - 1)
    )
    turn = of_row(turns, "span_id", "turn")
    calls = rebuilt.calls.with_columns(
        span_id=id_of(("side:" + pl.col("purpose")).fill_null("chat")),
        parent_span_id=pl.coalesce(turn, root),
    )
    tools = rebuilt.tools.with_columns(
        span_id=tool_id("suffix"), parent_span_id=pl.coalesce(tool_id("parent_suffix"), turn)
    )
    roots = _linked(rebuilt.roots.with_columns(span_id=root), sessions, tools)
    return Rebuilt(sessions, roots, prompts, turns, calls, tools)


def _linked(roots: pl.DataFrame, sessions: pl.DataFrame, tools: pl.DataFrame) -> pl.DataFrame:
    """A subagent's root links to the first tool call that named it."""
    spawns = (
        tools.select(
            "stamp", "position", parent="session", agent_id="spawned", linked_span_id="span_id"
        )
        .drop_nulls("agent_id")
        .explode("agent_id")
        .sort("stamp", "position")
        .unique(["parent", "agent_id"], keep="first")
        .drop("stamp", "position")
    )
    roots = roots.with_columns(parent=pl.when("subagent").then("parent"))
    return looked_up(roots, spawns, ["parent", "agent_id"]).with_columns(
        linked_trace_id=of_row(sessions, "trace_id", "parent"),
        parent_session_id=of_row(sessions, "session_id", "parent"),
    )
