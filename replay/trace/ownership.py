"""Gives each event to the one session that made it, and merges its copies."""

import polars as pl

from replay.model.columns import looked_up
from replay.model.spans import total_tokens
from replay.model.tokens import COSTS, TOKENS

#: Equal in every copy of an event, in whichever session's file.
EVENT_KEY = ["stamp", "occurrence"]
STEP_KEY = [*EVENT_KEY, "is_reply"]
TOOL_KEY = [*EVENT_KEY, "position", "suffix"]
SIDE_KEY = [*EVENT_KEY, "purpose", "share"]
#: Guards against two sessions' own events that happen to share a millisecond.
_LIKENESS = ("size", "output_tokens", "response_id", "tool")
#: What was billed comes whole from one copy.
_BILLING = (
    "provider",
    "model",
    "fingerprint",
    "tie",
    "reasoning_tokens",
    "cache_write_1h_tokens",
    *TOKENS,
    *COSTS,
)


def holders_of(copies: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    """For each copy, the session that it tells of."""
    facts = sessions.select("key", "session", "header", "family", shared=pl.col("copies") > 1)
    return copies.select("copy", "rank", "recorded", "key").join(facts, on="key").drop("key")


def owned(
    events: pl.DataFrame, key: list[str], holders: pl.DataFrame, sessions: pl.DataFrame
) -> pl.DataFrame:
    """One row for each event, with its owner in `session`. Each session's rows stand together."""
    if events.is_empty():
        return events.with_columns(session=pl.lit(None, pl.UInt32))
    events = looked_up(events, holders, "copy").with_columns(
        inherited=(~pl.col("recorded") & (pl.col("written") <= pl.col("header"))).fill_null(False)
    )
    if events["inherited"].any() or events["shared"].any():
        tangled = (pl.col("inherited") | pl.col("shared")).any().over("family")
        alone, related = events.filter(~tangled), events.filter(tangled)
        # A time that keeps a file's order even if the clock was set back, to interleave copies by.
        related = related.with_columns(order=pl.col("written").cum_max().over("copy"))
        related = _with_one_owner(_passed_up(related, sessions), key)
        events = pl.concat([alone, _merged(related, key).select(alone.columns)])
    if events["void"].any():
        events = events.filter(pl.col("void").is_null())
    return events.drop(*holders.drop("session").columns, "inherited")


def _passed_up(events: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    """Moves inherited events up the chain of forks, as long as they are older than the fork."""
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
    return pl.concat([*placed, moving])


def _with_one_owner(events: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    """Keeps an inherited event only in the session that made it, or else its oldest holder."""
    same_event = ["family", *key, *(name for name in _LIKENESS if name in events.columns)]
    if "tool" in events.columns:
        same_event.remove("size")  # omp prunes a tool's output in one copy and not in another
    claim = pl.col("inherited").cast(pl.Int64) * 2**32 + pl.col("session")
    owner = claim.min().over(same_event) % 2**32
    return events.filter(~pl.col("inherited") | (pl.col("session") == owner))


def _merged(events: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    """Merges the copies of each event, taking each field from the best copy that has it."""
    in_file = ["position"] if "position" in events.columns else []
    if "cost" in events.columns:
        events = _with_one_billing(events, key)
    return (
        events.sort("inherited", "rank")
        .group_by("session", *key)
        .agg(pl.all().first(ignore_nulls=True))
        .sort("session", "order", *dict.fromkeys(in_file + key))
    )


def _with_one_billing(calls: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    """Nulls the billing columns in all but the best copy of each call.

    An extension can change a message after the recorder has seen it, so a file beats a recording.
    """
    rank = pl.col("rank").cast(pl.Int64) + (total_tokens == 0) * 2**32 + pl.col("recorded") * 2**33
    is_best = rank == rank.min().over("session", *key)
    calls = calls.with_columns(is_best=is_best).with_columns(
        pl.when("is_best").then(pl.col(_BILLING))
    )
    if "error_kind" in calls.columns:
        # A recording has the kinds that were known when it was made, but alone saw a cancelling.
        kind = pl.col("error_kind")
        calls = calls.with_columns(pl.when(pl.col("is_best") | (kind == "aborted")).then(kind))
    return calls
