"""Merges the headers of a session's copies, and finds each session's parent."""

import polars as pl

from replay.model.columns import looked_up
from replay.model.identity import trace_id


def ranked_copies(headers: pl.DataFrame, sizes: pl.DataFrame) -> pl.DataFrame:
    """Best copy first: a recording, then the longest. Neither path nor reading order counts."""
    return (
        headers.join(sizes, on="copy", how="left")
        .with_columns(pl.col("stamp").replace(0, None))
        .sort(
            "recorded",
            "events",
            "stamp",
            "place",
            "latest",
            descending=[True, True, False, False, True],
            nulls_last=True,
        )
        .with_row_index("rank")
    )


def merged_sessions(copies: pl.DataFrame) -> pl.DataFrame:
    """A row for each session, numbered by age in `session`. Missing parents get a row too."""
    facts = pl.exclude("stamp", "rank", "copy", "events", "latest", "recorded", "text", "workdir")
    known = copies.group_by("key").agg(
        facts.first(ignore_nulls=True),
        session_name=pl.col("text").first(ignore_nulls=True),
        workdir=pl.col("workdir").first(ignore_nulls=True),
        folders=pl.col("cwd").unique().str.join("\0"),
        # An export has a new header, so the earliest is the true one.
        header=pl.col("stamp").min(),
        copies=pl.len(),
    )
    known = _with_parent_key(known, copies)
    sessions = pl.concat([known, _missing_parents(known)], how="diagonal")
    sessions = sessions.sort("header", "key", nulls_last=True).with_row_index("session")
    parents = sessions.select(parent_key="key", parent="session")
    return looked_up(sessions, parents, "parent_key").with_columns(
        pl.col("subagent").fill_null(False), pl.col("cwd", "folders").fill_null("")
    )


def _with_parent_key(sessions: pl.DataFrame, copies: pl.DataFrame) -> pl.DataFrame:
    """A parent is named by its file, and old Pi put another id in the name than in the header."""
    files = copies.group_by(parent_place="place").agg(key_there=pl.col("key").min())
    named = pl.col("parent_place")
    by_id = pl.when(named.is_in(pl.col("key").implode())).then(named)
    parent = pl.coalesce(by_id, "key_there", named)
    return sessions.join(files, on="parent_place", how="left").with_columns(
        parent_key=pl.when(parent != pl.col("key")).then(parent)
    )


def _missing_parents(sessions: pl.DataFrame) -> pl.DataFrame:
    """Stand-ins, with the agent and working directory of their oldest child."""
    return (
        sessions.filter(~pl.col("parent_key").is_in(pl.col("key").implode()))
        .sort("header", "key")
        .unique("parent_key", keep="first")
        .select("agent", "cwd", "family", key="parent_key", session_id="parent_session_id")
        .with_columns(trace_id=pl.col("key").map_elements(trace_id, pl.String))
    )
