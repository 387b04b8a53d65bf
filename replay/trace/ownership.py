"""Gives each event to the one session that made it, and merges its copies."""

from collections.abc import Iterable

import polars as pl

from replay.model.columns import FLAG, ROW, WHOLE, Columns, looked_up, of_row, tops, typed
from replay.model.spans import total_tokens
from replay.model.tokens import COSTS, TOKENS
from replay.trace import twins

#: What `traced` adds to an event.
TRACED: Columns = {
    # The session that made it, as far as the chain of forks tells.
    "session": ROW,
    "family": WHOLE,
    # Of its copy. That is `shared` if its session has others.
    "rank": ROW,
    **typed(FLAG, "recorded shared"),
    # It is older than its file's header.
    "inherited": FLAG,
    "order": WHOLE,
}
#: A time that keeps a file's order even if the clock was set back, to interleave copies by.
_order = pl.col("written").cum_max()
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


def traced(
    slices: Iterable[pl.DataFrame], holders: pl.DataFrame, sessions: pl.DataFrame
) -> pl.DataFrame:
    """The events with the columns of `TRACED`, without most of what forks and copies repeat."""
    return twins.gathered(
        (_traced(events, holders, sessions) for events in slices),
        key="stamp",
        ignoring=("copy", "rank", "order"),
        rank=pl.col("rank"),
    )


def _traced(events: pl.DataFrame, holders: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    is_older = (pl.col("written") <= pl.col("header")) & (pl.col("kind") != "Session")
    events = looked_up(events.drop("recorded"), holders, "copy").with_columns(
        inherited=(~pl.col("recorded") & is_older).fill_null(False), order=pl.lit(None, WHOLE)
    )
    if events["inherited"].any() or events["shared"].any():
        events = events.with_columns(order=_order.over("copy", "kind"))
    if events["inherited"].any():
        events = events.with_columns(_passed_up(events, sessions))
    return events.drop("header")


def owned(events: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    """One row for each `traced` event of a kind, with its owner in `session`.

    Each session's rows stand together.
    """
    if events["inherited"].any() or events["shared"].any():
        tangled = (pl.col("inherited") | pl.col("shared")).any().over("family")
        alone, related = events.filter(~tangled), events.filter(tangled)
        related = related.with_columns(order=pl.coalesce("order", _order.over("copy")))
        related = _merged(_with_one_owner(related, key), key)
        events = pl.concat([alone, related.select(alone.columns)])
    if events["void"].any():
        events = events.filter(pl.col("void").is_null())
    return events.drop(TRACED.keys() - {"session"})


def _passed_up(events: pl.DataFrame, sessions: pl.DataFrame) -> pl.Series:
    """Each event's `session`, moved up the chain of forks as long as it is older than the fork.

    It moves in leaps of halving length, so a long chain takes few steps.
    """
    parents = sessions.select(pl.when("forked", pl.col("header").is_not_null()).then("parent"))
    is_top = tops(parents["parent"]) == sessions["session"]  # as is each fork in a cycle
    leaps = [sessions.select(pl.when(~is_top).then(pl.col("parent", "header")))]
    while (last := leaps[-1])["parent"].count():
        further = last.select(pl.all().gather("parent"))
        until = pl.min_horizontal("header", further["header"])
        leaps.append(
            last.select(further["parent"], pl.when(further["header"].is_not_null()).then(until))
        )
    moving = events.select("session", written=pl.when("inherited").then("written"))
    for leap in reversed(leaps[:-1]):
        goes_on = pl.col("written") <= of_row(leap, "header", "session")
        to = pl.when(goes_on).then(of_row(leap, "parent", "session")).otherwise("session")
        moving = moving.with_columns(session=to)
    return moving["session"]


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
