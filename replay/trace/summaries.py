"""Counts a summary of subagents only for what the known children do not account for."""

import polars as pl

from replay.model.columns import looked_up, of_row
from replay.model.identity import LOOKALIKE_MS, trace_id
from replay.model.spans import picodollars, total_tokens
from replay.model.summaries import repriced, shrunk_to, unaccounted, with_known
from replay.model.tokens import TOKENS

col = pl.col
_AMOUNTS = (*TOKENS, "tokens", "picodollars")
_is_entry = col("purpose") == "subagent"


def pool_named(text: pl.Expr) -> pl.Expr:
    """For a file that has a session's id in its name, this is that session's trace id."""
    return text.map_elements(trace_id, pl.String)


def accounted(
    calls: pl.DataFrame, sessions: pl.DataFrame, files: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The calls that still count, and each child `session` with the `parent` that sums it up."""
    calls = calls.with_row_index("call")
    summaries = _with_pool(calls.filter("sums_up"), sessions)
    children = pl.concat(
        [_named(summaries, files), _lookalikes(summaries, calls, sessions)]
    ).filter(col("session") != col("parent"))
    children = children.unique("session", keep="first", maintain_order=True)
    summaries = _sharing_a_named_childs_pool(summaries, children, files)
    summaries, unnamed = _pooled_with_unnamed_children(summaries, children, sessions)
    children = pl.concat([children, unnamed])
    pools = _with_descendants(children.select("session", "pool"), sessions)
    calls = looked_up(calls, pools, "session").with_columns(pl.when(~col("is_quoted")).then("pool"))
    calls = _with_their_summary(calls, summaries)
    left = _reduced(looked_up(summaries, calls.select("call", "pool"), "call"), calls)
    others = calls.filter(col("sums_up").is_null())
    counted = pl.concat(
        [others, left.select(*others.columns, "sums", "known_tokens")], how="diagonal"
    )
    return counted.sort("call").drop("call"), children.drop("pool")


def _with_pool(summaries: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    """`sums` is the pool that it stands for: a file's calls, one model's, or any child's."""
    key = of_row(sessions, "key", "session")
    of_model = pl.when(_is_entry).then(pl.format("{}:{}", key, col("model").fill_null("")))
    any_child = key + ":children"
    return summaries.with_columns(
        sums=pool_named(pl.coalesce("child_file", of_model, any_child)),
        any_child=pool_named(any_child),
    )


def _named(summaries: pl.DataFrame, files: pl.DataFrame) -> pl.DataFrame:
    named = summaries.sort("end").select(file="child_file", parent="session", pool="sums")
    return named.join(files, on="file", maintain_order="left").select("session", "parent", "pool")


def _sharing_a_named_childs_pool(
    summaries: pl.DataFrame, children: pl.DataFrame, files: pl.DataFrame
) -> pl.DataFrame:
    """A session can go by two files' names, and has one pool."""
    pools = files.join(children, on="session").group_by(child_file="file").agg(its=pl.min("pool"))
    return looked_up(summaries, pools, "child_file").with_columns(sums=pl.coalesce("its", "sums"))


def _lookalikes(
    summaries: pl.DataFrame, calls: pl.DataFrame, sessions: pl.DataFrame
) -> pl.DataFrame:
    """Sessions that ran just before a usage entry, with its model and tokens in one call or all."""
    entries = summaries.filter(_is_entry, total_tokens > 0).select(
        "model", *TOKENS, "family", parent="session", pool="sums", reported="end"
    )
    replies = calls.filter(col("purpose").is_null() & (entries.height > 0)).select(
        "session", "family", "model", "start", *TOKENS
    )
    runs = pl.concat([replies, replies.with_columns(col(TOKENS).cum_sum().over("session"))])
    age = col("reported") - col("start")
    is_younger = of_row(sessions, "header", "session") >= of_row(sessions, "header", "parent")
    return (
        runs.join(entries, on=["family", "model", *TOKENS])
        .filter(age.is_between(0, LOOKALIKE_MS), is_younger)
        .sort(age, "parent")
        .select("session", "parent", "pool")
    )


def _pooled_with_unnamed_children(
    summaries: pl.DataFrame, children: pl.DataFrame, sessions: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Sessions that name the parent and inherit nothing account for what no other does.

    One that lies in the parent's own folder is not the file that a summary misses.
    """
    unnamed = sessions.filter(
        ~col("inherits"), ~col("session").is_in(children["session"].implode())
    ).select("session", "parent", "header", lies_below=col("place").str.contains("/[^\n]*$"))
    firsts = unnamed.group_by(session="parent").agg(
        eldest=pl.min("header"), eldest_elsewhere=col("header").filter(~col("lies_below")).min()
    )
    has_file = col("child_file").is_not_null()
    is_open = ~col("sums").is_in(children["pool"].implode())
    has_a_child = pl.when(has_file).then("eldest_elsewhere").otherwise("eldest") <= col("end")
    summaries = looked_up(summaries, firsts, "session").with_columns(pooled=is_open & has_a_child)
    lasts = (
        summaries.filter("pooled")
        .group_by(parent="session", pool="any_child")
        .agg(last=pl.max("end"), last_with_no_file=col("end").filter(~has_file).max())
    )
    until = pl.when("lies_below").then("last_with_no_file").otherwise("last")
    found = unnamed.join(lasts, on="parent").filter(col("header") <= until)
    return (
        summaries.with_columns(sums=pl.when("pooled").then("any_child").otherwise("sums")),
        found.select("session", "parent", "pool"),
    )


def _with_descendants(pools: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    """A sum may cover the subagents of a child too, unless that child sums them up itself."""
    subagents, latest = sessions.filter("subagent").select("session", "parent"), pools
    while latest.height:
        free = subagents.filter(~col("session").is_in(pools["session"].implode()))
        latest = free.join(latest.rename({"session": "parent"}), on="parent").drop("parent")
        pools = pl.concat([pools, latest])
    return pools


def _with_their_summary(calls: pl.DataFrame, summaries: pl.DataFrame) -> pl.DataFrame:
    """A child's call is in the next summary of its pool."""
    stamps = summaries.select(pool="sums", reported="end", next_summary="summary").sort("reported")
    found = (
        calls.filter(col("pool").is_not_null())
        .select("call", "pool", "start")
        .sort("start")
        .join_asof(
            stamps,
            left_on="start",
            right_on="reported",
            by="pool",
            strategy="forward",
            check_sortedness=False,
        )
    )
    calls = looked_up(calls, found.select("call", "next_summary"), "call")
    return calls.with_columns(summary=pl.coalesce("summary", "next_summary")).drop("next_summary")


def _reduced(summaries: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """A child counts whole if it began before a summary, so its late calls go to the last one."""
    amounts = {"tokens": total_tokens, "picodollars": picodollars.cast(pl.Int64, strict=False)}
    lasts = summaries.group_by(pool="sums").agg(last=pl.max("end"))
    known = calls.select("pool", "start", *TOKENS, **amounts).join(lasts, on="pool")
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
