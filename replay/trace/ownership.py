"""Gives each event to the one session that made it, and merges its copies."""

import polars as pl

#: Equal in every copy of an event, in whichever session's file.
STEP_KEY = ["kind", "stamp", "occurrence"]
TOOL_KEY = ["stamp", "occurrence", "position", "suffix"]
SIDE_KEY = ["stamp", "occurrence", "purpose"]
#: Guards against two sessions' own events that happen to share a millisecond.
_LIKENESS = ("size", "output_tokens", "tool")


def owned(
    events: pl.DataFrame, key: list[str], copies: pl.DataFrame, sessions: pl.DataFrame
) -> pl.DataFrame:
    """One row for each event, with its owner in `session`."""
    holders = copies.select("copy", "rank", "recorded", "key").join(
        sessions.select("key", "session", "header", "family", shared=pl.col("copies") > 1), on="key"
    )
    events = events.join(holders.drop("key"), on="copy", maintain_order="left").with_columns(
        inherited=(~pl.col("recorded") & (pl.col("written") <= pl.col("header"))).fill_null(False)
    )
    if events["inherited"].any():
        events = _passed_up(events, sessions)
        events = _with_one_owner(events, key)
    if events["shared"].any():
        events = _merged(events, key)
    return events.drop("copy", "rank", "header", "family", "shared", "inherited")


def _passed_up(events: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    """Inherited events go up the chain of forks, as long as they are older than the fork."""
    forks = sessions.filter("forked", pl.col("parent").is_not_null())
    forks = forks.select("session", "parent", forked_at="header")
    moving, placed = events.filter("inherited"), [events.filter(~pl.col("inherited"))]
    for _ in range(forks.height):  # the longest chain there can be, and the end of any cycle
        moving = moving.join(forks, on="session", how="left", maintain_order="left")
        goes_on = (pl.col("written") <= pl.col("forked_at")).fill_null(False)
        placed.append(moving.filter(~goes_on).drop("parent", "forked_at"))
        moving = moving.filter(goes_on).with_columns(session="parent").drop("parent", "forked_at")
        if moving.is_empty():
            break
    events = pl.concat([*placed, moving])
    return events.with_columns(
        shared=(pl.col("shared") | pl.col("inherited")).any().over("session")
    )


def _with_one_owner(events: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    """An inherited event stays only with its maker or, failing that, its oldest claimant."""
    same_event = ["family", *key, *(name for name in _LIKENESS if name in events.columns)]
    if "tool" in events.columns:
        same_event.remove("size")  # omp prunes a tool's output in one copy and not in another
    claim = pl.col("inherited").cast(pl.Int64) * 2**32 + pl.col("session")
    owner = claim.min().over(same_event) % 2**32
    return events.filter(~pl.col("inherited") | (pl.col("session") == owner))


def _merged(events: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    """Each field comes from the best copy that knows it."""
    merged = (
        events.filter("shared")
        .sort("inherited", "rank")
        .group_by("session", *key, maintain_order=True)
        .agg(pl.all().first(ignore_nulls=True))
    )
    return pl.concat([events.filter(~pl.col("shared")), merged.select(events.columns)])
