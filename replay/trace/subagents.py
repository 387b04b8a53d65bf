"""Finds the sessions that are subagents, and the tool call that started each."""

import polars as pl

from replay.model.columns import looked_up, of_row
from replay.trace.summaries import accounted, lookalikes

col = pl.col


def with_subagents(
    sessions: pl.DataFrame,
    calls: pl.DataFrame,
    tools: pl.DataFrame,
    files: pl.DataFrame,
    quoted: pl.DataFrame,
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The sessions with their `spawner`, a row of `tools`, and the calls that still count.

    `quoted` has each `session` whose replies a `parent` quotes.
    """
    tools = tools.with_row_index("spawner").filter(suffix="")
    named = _mentions(tools, "child_files").unnest("child_files")
    named = named.join(files, on="file", maintain_order="left")
    sessions = _adopted(sessions, _ran_meanwhile(named, sessions), _is_younger(quoted, sessions))
    if calls["is_summary"].any():
        sessions = _adopted(sessions, lookalikes(calls, sessions))
        calls, pooled = accounted(calls, sessions, files)
        sessions = _adopted(sessions, pooled)
    kinds = _first_of_each(named.drop_nulls("agent")).select("session", kind="agent")
    spawners = pl.concat(
        [_first_to_name(tools, sessions, files, named), _running_then(tools, sessions)]
    )
    sessions = looked_up(sessions.drop("spawner"), _first_of_each(spawners), "session")
    sessions = looked_up(sessions, kinds, "session")
    return sessions.with_columns(agent_name=pl.coalesce("agent_name", "kind")).drop("kind"), calls


def _first_of_each(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.unique("session", keep="first", maintain_order=True)


def _mentions(tools: pl.DataFrame, column: str) -> pl.DataFrame:
    """A row for each item of the column, the earliest call first."""
    told = tools.select("spawner", "stamp", "position", column, parent="session").drop_nulls(column)
    return told.explode(column).sort("stamp", "position", maintain_order=True)


def _ran_meanwhile(named: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    """Each `session` that a `parent`'s tool named, and that was active after the parent began.

    A tool may also just mention a session: one that had ended, or the one that it came from.
    """
    ran = of_row(sessions, "latest", "session") >= of_row(sessions, "began", "parent")
    is_ancestor = of_row(sessions, "parent", "parent").eq_missing(col("session"))
    return named.filter(ran, ~is_ancestor).select("session", "parent")


def _is_younger(quoted: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    """Keeps the quoted sessions that were created after the session that quotes them began.

    A tool may also quote an older session that it searched.
    """
    return quoted.filter(
        of_row(sessions, "header", "session") > of_row(sessions, "began", "parent")
    )


def _adopted(sessions: pl.DataFrame, *children: pl.DataFrame) -> pl.DataFrame:
    """Marks the `children` as subagents of the parents found for them.

    One whose header names a known parent keeps that parent.
    """
    found = _first_of_each(pl.concat(children).filter(col("session") != col("parent")))
    is_found = col("finder").is_not_null()
    known_parent = pl.when(of_row(sessions, "header", "parent").is_not_null()).then("parent")
    return (
        looked_up(sessions, found.rename({"parent": "finder"}), "session")
        .with_columns(
            col("subagent", "adopted") | is_found,
            parent=pl.coalesce(known_parent, "finder", "parent"),
            named_by=pl.coalesce("named_by", "finder"),
        )
        .drop("finder")
    )


def _first_to_name(
    tools: pl.DataFrame, sessions: pl.DataFrame, files: pl.DataFrame, named: pl.DataFrame
) -> pl.DataFrame:
    """Each subagent with the tool calls of its parent that name it, the earliest first.

    A subagent goes by its id, its file, the first folder in that, and any run that it is in.
    """
    names = pl.concat(
        [
            sessions.select("session", spawned="agent_id"),
            files.select("session", spawned="file"),
            files.select("session", spawned=col("file").str.extract("^([^/]+)/")),
            named.select("session", spawned="run"),
        ]
    )
    names = names.filter(of_row(sessions, "subagent", "session"))
    names = names.with_columns(of_row(sessions, "parent", "session"))
    naming = _mentions(tools, "spawned").join(names, ["parent", "spawned"], maintain_order="left")
    return naming.select("session", "spawner")


def _running_then(tools: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    """Each adopted child with its parent's tool calls that were running when it began.

    Calls that told of subagents come first, then the longest.
    """
    children = sessions.filter("adopted").select("session", "parent", "header")
    calls = tools.select(
        "spawner", "at", "end", parent="session", told=col("spawned").is_not_null()
    )
    replies = calls.select("parent", "at").unique().sort("at")
    return (
        children.drop_nulls("header")
        .sort("header")
        .join_asof(replies, left_on="header", right_on="at", by="parent", check_sortedness=False)
        .join(calls, on=["parent", "at"])
        .filter(col("header") <= col("end"))
        .sort("told", "end", "spawner", descending=[True, True, False])
        .select("session", "spawner")
    )
