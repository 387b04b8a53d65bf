"""Counts a summary of subagents only for what the known children do not account for.

Each summary and each child's call is put in a pool. A share that is known to be one file's has
that file's pool. All else is in the parent's common pool.
"""

import polars as pl

from replay.model.columns import TEXT, looked_up, of_row
from replay.model.identity import JUST_BEFORE_MS
from replay.model.ids import pool_named
from replay.model.spans import picodollars, total_tokens
from replay.model.summaries import own_pool, repriced, shrunk_to, unaccounted, with_known
from replay.model.tokens import TOKENS

col = pl.col
_AMOUNTS = (*TOKENS, "tokens", "picodollars")
_has_file = col("child_file").is_not_null()


def accounted(
    calls: pl.DataFrame, sessions: pl.DataFrame, files: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The calls that still count, and each `session` in a pool with its `parent`."""
    calls = _with_default_pool(calls.with_row_index("call"), sessions)
    summaries = _each_once(calls.filter("is_summary"))
    named = _named_children(summaries, sessions, files)
    unnamed = sessions.filter(
        col("subagent") | ~col("inherits"), ~col("session").is_in(named["session"].implode())
    ).drop_nulls("parent")
    quotes = calls.filter("quoted")
    summaries = _with_pool(summaries, named, unnamed, quotes)
    pools = pl.concat([named.select("session", "pool"), _pooled(unnamed, summaries)])
    calls = looked_up(calls, _with_descendants(pools, sessions), "session")
    calls = calls.with_columns(
        pl.when("quoted").then("default_pool").otherwise("pool").alias("pool")
    )
    calls = _with_summed_at(calls, summaries)
    others = calls.filter(col("is_summary").is_null())
    summaries = calls.join(summaries.select("call", "stands_for"), on="call", maintain_order="left")
    left = _reduced(summaries, pl.concat([others, summaries.drop("stands_for")]))
    left = left.select(*others.columns, "stands_for", "known_tokens")
    children = pools.select("session", of_row(sessions, "parent", "session"))
    return pl.concat([others, left], how="diagonal").sort("call").drop("call"), children


def lookalikes(calls: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    """Each `session` that ran just before a `parent`'s usage entry with its model and tokens.

    Those may be one call's, the replies' so far, or all of the session's.
    """
    entries = calls.filter("is_summary", total_tokens > 0, purpose="subagent")
    entries = entries.select("family", "model", *TOKENS, parent="session", reported="end")
    ran = calls.filter(pl.lit(entries.height > 0)).select(
        "session", "family", "model", "start", *TOKENS, is_reply=col("purpose").is_null()
    )
    replies = ran.filter("is_reply")
    so_far = col(TOKENS).cum_sum().over("session")
    runs = pl.concat(
        [replies, replies.with_columns(so_far), ran.sort("start").with_columns(so_far)]
    )
    age = col("reported") - col("start")
    return (
        runs.join(entries, on=["family", "model", *TOKENS])
        .filter(
            age.is_between(0, JUST_BEFORE_MS), col("start") >= of_row(sessions, "began", "parent")
        )
        .sort(age, "parent")
        .select("session", "parent")
    )


def _with_default_pool(calls: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    """Adds `common_pool` and `default_pool` to summaries and quoted replies.

    Only those speak of another session's calls.
    """
    key = pl.when(col("is_summary") | col("quoted")).then(of_row(sessions, "key", "session"))
    calls = calls.with_columns(common_pool=pool_named(key + ":children"))
    return calls.with_columns(
        default_pool=pl.coalesce(pool_named(col("child_file")), "common_pool")
    )


def _each_once(summaries: pl.DataFrame) -> pl.DataFrame:
    """Sorts the summaries by time, and drops repeated reports of one run.

    A run that is waited for again is reported again, perhaps in a fork.
    """
    is_new = ~_has_file | pl.struct("family", "fingerprint").is_first_distinct()
    return summaries.sort("end", maintain_order=True).filter(is_new)


def _named_children(
    summaries: pl.DataFrame, sessions: pl.DataFrame, files: pl.DataFrame
) -> pl.DataFrame:
    """Each `session` and `file`, with the `pool` of the first summary that names it."""
    names = pl.coalesce("named_files", pl.concat_list("child_file"))
    naming = summaries.select(file=names, pool="default_pool").explode("file")
    found = naming.join(files, on="file", maintain_order="left")
    found = found.filter(of_row(sessions, "subagent", "session"))
    return found.unique("session", keep="first", maintain_order=True)


def _with_pool(
    summaries: pl.DataFrame, named: pl.DataFrame, unnamed: pl.DataFrame, quotes: pl.DataFrame
) -> pl.DataFrame:
    """Adds `stands_for`: its pool, and then those that its children are in when they come alone.

    A file that is missing may have been moved or quoted, and so be in the common pool.
    """
    is_missing = ~col("default_pool").is_in(
        pl.concat([named["pool"], quotes["default_pool"]]).implode()
    )
    has_strays = col("session").is_in(unnamed.filter(~col("lies_below"))["parent"].implode())
    has_strays |= col("common_pool").is_in(quotes["default_pool"].implode())
    of_files = named.unique("file", keep="first").select(child_file="file", childs_pool="pool")
    pool = pl.coalesce(
        "childs_pool", pl.when(is_missing & has_strays).then("common_pool"), "default_pool"
    )
    alone = (
        col("named_files").list.eval(pool_named(pl.element())).fill_null(pl.lit([], pl.List(TEXT)))
    )
    names = pl.concat_list(pool, "default_pool", alone).list.unique(maintain_order=True)
    return looked_up(summaries, of_files, "child_file").with_columns(stands_for=names)


def _pooled(unnamed: pl.DataFrame, summaries: pl.DataFrame) -> pl.DataFrame:
    """Each unnamed child that began before a summary in its parent's common pool, with that pool.

    One that lies in the parent's own folder has not been moved, so it is no missing file.
    """
    lasts = (
        summaries.filter(own_pool == col("common_pool"))
        .group_by(parent="session", pool="common_pool")
        .agg(last=pl.max("end"), last_with_no_file=col("end").filter(~_has_file).max())
    )
    until = pl.when("lies_below").then("last_with_no_file").otherwise("last")
    return unnamed.join(lasts, on="parent").filter(col("header") <= until).select("session", "pool")


def _with_descendants(pools: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    """Puts the subagents of each pooled child in its pool too, at any depth.

    A sum may cover the subagents of a child too, unless that child sums them up itself.
    """
    subagents, latest = sessions.filter("subagent").select("session", "parent"), pools
    while latest.height:
        free = subagents.filter(~col("session").is_in(pools["session"].implode()))
        latest = free.join(latest.rename({"session": "parent"}), on="parent").drop("parent")
        pools = pl.concat([pools, latest])
    return pools


def _with_summed_at(calls: pl.DataFrame, summaries: pl.DataFrame) -> pl.DataFrame:
    """Sets `summed_at` of each child's call to the stamp of the next summary of its pool."""
    times = summaries.select(pool=own_pool, reported="end", next_summary="summed_at")
    found = (
        calls.select("call", "pool", "start")
        .drop_nulls("pool")
        .sort("start")
        .join_asof(
            times,
            left_on="start",
            right_on="reported",
            by="pool",
            strategy="forward",
            check_sortedness=False,
        )
    )
    calls = looked_up(calls, found.select("call", "next_summary"), "call")
    return calls.with_columns(pl.coalesce("summed_at", "next_summary")).drop("next_summary")


def _reduced(summaries: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """Subtracts the known calls from each summary, and drops the summaries that are used up.

    Calls from just after a pool's last summary count as in it: clocks and writes can lag.
    """
    amounts = {"tokens": total_tokens, "picodollars": picodollars.cast(pl.Int64, strict=False)}
    lasts = summaries.group_by(pool=own_pool).agg(last=pl.max("end"))
    known = calls.select("pool", "start", *TOKENS, **amounts).join(lasts, on="pool")
    known = known.filter(col("start") <= col("last") + JUST_BEFORE_MS)
    known = known.with_columns(start=pl.min_horizontal("start", "last"))
    summaries = with_known(summaries.with_columns(**amounts), known, _AMOUNTS)
    left = {name: unaccounted(col(name), col(f"known_{name}")) for name in _AMOUNTS}
    is_cheaper = col("left_picodollars") < col("picodollars")
    cost = pl.when(is_cheaper).then(col("left_picodollars") / 1e12).otherwise("cost")
    # A summary with a cost and no tokens is used up by cost.
    is_left = pl.when(col("tokens") > 0).then("left_tokens").otherwise("left_picodollars") > 0
    return (
        summaries.with_columns(
            *(left[kind] for kind in TOKENS),
            left_tokens=left["tokens"],
            left_picodollars=left["picodollars"],
        )
        .with_columns(*shrunk_to(col("left_tokens")), *repriced(cost))
        .filter(is_left | (col("known_tokens") == 0))
    )
