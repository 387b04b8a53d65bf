"""Gives each span its id, and ties it to its parent."""

import polars as pl

from replay.model.columns import of_row
from replay.model.ids import pool_named, response, span_id, with_call_ids
from replay.trace.tables import Rebuilt


def identified(rebuilt: Rebuilt) -> Rebuilt:
    """Adds `span_id` and `parent_span_id` to the rows of each table."""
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
    share = pl.format("/{}", "share").fill_null("")
    calls = _with_identity(rebuilt.calls, sessions).with_columns(
        span_id=span_id(
            key,
            ("side:" + pl.col("purpose")).fill_null("chat"),
            "stamp",
            pl.format("{}{}", "occurrence", share),
        ),
        parent_span_id=pl.coalesce(turn, root),
    )
    tools = rebuilt.tools.with_columns(
        span_id=tool_id("suffix"), parent_span_id=pl.coalesce(tool_id("parent_suffix"), turn)
    )
    roots = _linked(rebuilt.roots.with_columns(span_id=root), tools)
    return Rebuilt(
        sessions=sessions, roots=roots, prompts=prompts, turns=turns, calls=calls, tools=tools
    )


def _with_identity(calls: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    """Adds the columns of `IDENTITY_SCHEMA` to the calls.

    A call with no pool gets that of its file: a child whose parent is not at hand may be in a
    summary that names the file.
    """
    by_file = sessions.select(
        pool=pool_named(pl.when(pl.col("file") != pl.col("key")).then("file"))
    )
    return with_call_ids(calls).with_columns(
        response=response(pl.col("told_apart_by")),
        pool=pl.coalesce("pool", of_row(by_file, "pool", "session")),
    )


def _linked(roots: pl.DataFrame, tools: pl.DataFrame) -> pl.DataFrame:
    """Links each subagent's root to the tool call that started it."""
    return roots.with_columns(linked_span_id=of_row(tools, "span_id", "spawner"))
