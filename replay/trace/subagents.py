"""Finds the sessions that are subagents, and the tool call that started each."""

import polars as pl

from replay.model.columns import looked_up, of_row

col = pl.col


def with_spawners(
    sessions: pl.DataFrame, children: pl.DataFrame, tools: pl.DataFrame, files: pl.DataFrame
) -> pl.DataFrame:
    """Adds `spawner`, a row of `tools`. `children` are those that their usage gave away."""
    tools = tools.with_row_index("spawner").filter(suffix="")
    naming = (
        tools.select("spawner", "stamp", "position", parent="session", name="spawned")
        .drop_nulls("name")
        .explode("name")
        .sort("stamp", "position")
    )
    children = pl.concat([children, _named_by_file(naming, sessions, files)])
    children = children.unique("session", keep="first", maintain_order=True)
    sessions = looked_up(
        sessions, children.rename({"parent": "delegator"}), "session"
    ).with_columns(
        parent=pl.coalesce("delegator", "parent"),
        subagent=col("subagent") | col("delegator").is_not_null(),
    )
    spawners = pl.concat([_first_to_name(naming, sessions, files), _running_then(tools, sessions)])
    return looked_up(sessions, spawners.unique("session", keep="first"), "session")


def _named_by_file(
    naming: pl.DataFrame, sessions: pl.DataFrame, files: pl.DataFrame
) -> pl.DataFrame:
    """A tool may also just mention a session, which is then older than the call."""
    return (
        naming.join(files, left_on="name", right_on="file", maintain_order="left")
        .filter(of_row(sessions, "header", "session") >= col("stamp"))
        .filter(col("session") != col("parent"))
        .select("session", "parent")
    )


def _first_to_name(
    naming: pl.DataFrame, sessions: pl.DataFrame, files: pl.DataFrame
) -> pl.DataFrame:
    """By its id, by its file, or by its run, which is the first folder in its file's key."""
    names = pl.concat(
        [
            sessions.select("session", name="agent_id"),
            files.select("session", name="file"),
            files.select("session", name=col("file").str.extract("^([^/]+)/")),
        ]
    )
    names = names.filter(of_row(sessions, "subagent", "session"))
    names = names.with_columns(of_row(sessions, "parent", "session"))
    return naming.join(names, ["parent", "name"], maintain_order="left").select(
        "session", "spawner"
    )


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
