"""Finds the sessions that are subagents, and the tool call that started each."""

import polars as pl

from replay.model.columns import looked_up, of_row

col = pl.col


def with_spawners(
    sessions: pl.DataFrame, children: pl.DataFrame, tools: pl.DataFrame, files: pl.DataFrame
) -> pl.DataFrame:
    """Adds `spawner`, a row of `tools`. `children` are those that their usage gave away."""
    tools = tools.with_row_index("spawner").filter(suffix="")
    in_files = _mentions(tools, "child_files").unnest("child_files")
    in_files = in_files.join(files, on="file", maintain_order="left")
    # A tool may also just mention a session, which is then older than the call.
    started = in_files.filter(of_row(sessions, "header", "session") >= col("stamp"))
    children = pl.concat([children, started.select("session", "parent")])
    children = _first_of_each(children.filter(col("session") != col("parent")))
    kinds = _first_of_each(in_files.drop_nulls("agent")).select("session", kind="agent")
    sessions = looked_up(sessions, children.rename({"parent": "delegator"}), "session")
    sessions = looked_up(sessions, kinds, "session").with_columns(
        parent=pl.coalesce("delegator", "parent"),
        subagent=col("subagent") | col("delegator").is_not_null(),
        agent_name=pl.coalesce("agent_name", "kind"),
    )
    names = _names(sessions, files, in_files)
    by_name = _mentions(tools, "spawned").join(
        names, left_on=["parent", "spawned"], right_on=["parent", "name"], maintain_order="left"
    )
    spawners = pl.concat([by_name.select("session", "spawner"), _running_then(tools, sessions)])
    return looked_up(sessions.drop("kind"), _first_of_each(spawners), "session")


def _first_of_each(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.unique("session", keep="first", maintain_order=True)


def _mentions(tools: pl.DataFrame, column: str) -> pl.DataFrame:
    """A row for each item of the column, the earliest call first."""
    told = tools.select("spawner", "stamp", "position", column, parent="session").drop_nulls(column)
    return told.explode(column).sort("stamp", "position", maintain_order=True)


def _names(sessions: pl.DataFrame, files: pl.DataFrame, in_files: pl.DataFrame) -> pl.DataFrame:
    """A subagent goes by its id, its file, the first folder in that, and any run that it is in."""
    names = pl.concat(
        [
            sessions.select("session", name="agent_id"),
            files.select("session", name="file"),
            files.select("session", name=col("file").str.extract("^([^/]+)/")),
            in_files.select("session", name="run"),
        ]
    )
    subagents = names.filter(of_row(sessions, "subagent", "session"))
    return subagents.with_columns(of_row(sessions, "parent", "session"))


def _running_then(tools: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    """Of the calls under way when a child began, one that told of subagents, or the longest."""
    children = sessions.filter(col("delegator").is_not_null()).select("session", "parent", "header")
    calls = tools.select(
        "spawner", "stamp", "end", parent="session", told=col("spawned").is_not_null()
    )
    replies = calls.select("parent", "stamp").unique().sort("stamp")
    return (
        children.drop_nulls("header")
        .sort("header")
        .join_asof(replies, left_on="header", right_on="stamp", by="parent", check_sortedness=False)
        .join(calls, on=["parent", "stamp"])
        .filter(col("header") <= col("end"))
        .sort("told", "end", "spawner", descending=[True, True, False])
        .select("session", "spawner")
    )
