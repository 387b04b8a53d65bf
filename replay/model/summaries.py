"""The arithmetic of summaries: usage that a parent states for its subagents.

A summary stands for a pool of calls. The calls that are known count themselves, and the summary
counts the rest. Rebuilding, merging bundles and planning an upload each come to know more calls.
"""

from collections.abc import Iterator, Sequence

import polars as pl

from replay.model.spans import total_tokens
from replay.model.tokens import COSTS, TOKENS

col = pl.col
is_summary = col("stands_for").is_not_null()
own_pool = col("stands_for").list.first()


def pool_among(summaries: pl.DataFrame) -> pl.Expr:
    """A call's pool, as these summaries know it. A child that came alone is in its file's."""
    names = summaries.filter(is_summary).select(name="stands_for", own=own_pool).explode("name")
    names = names.sort("own").unique("name", keep="first")
    return pl.coalesce("pool", "trace_id").replace(names["name"], names["own"])


def with_known(
    summaries: pl.DataFrame, calls: pl.DataFrame, amounts: Sequence[str]
) -> pl.DataFrame:
    """Sorts by time, and adds as `known_*` the sums of the calls in each one's pool until then."""
    sums = calls.sort("start").select(
        col(amounts).cum_sum().over("pool").name.prefix("known_"), own_pool="pool", until="start"
    )
    return (
        summaries.sort("end", maintain_order=True)
        .with_columns(own_pool=own_pool)
        .join_asof(sums, left_on="end", right_on="until", by="own_pool", check_sortedness=False)
        .with_columns(col(f"known_{name}").fill_null(0) for name in amounts)
        .drop("until")
    )


def unaccounted(stated: pl.Expr, known: pl.Expr) -> pl.Expr:
    """What is left of each summary, after `with_known`. Calls that it leaves go to the next."""
    left_so_far = (stated.cum_sum() - known).cum_max().clip(0)
    return left_so_far.diff().fill_null(left_so_far).over("own_pool")


def less(summaries: pl.DataFrame, known: pl.Expr) -> pl.DataFrame:
    """Without this many tokens of their pools, where their kinds and cost are not known."""
    summaries = summaries.with_columns(left=unaccounted(total_tokens, known))
    ratio = pl.when(total_tokens > 0).then(col("left") / total_tokens).otherwise(1)
    return summaries.with_columns(
        *shrunk_to(col("left")),
        *repriced(col("cost") * ratio),
        used_up=(col("left") == 0) & (total_tokens > 0),
    ).drop("left")


def repriced(cost: pl.Expr) -> Iterator[pl.Expr]:
    """A new cost, with its parts in the same proportions."""
    ratio = pl.when(col("cost") > 0).then(cost / col("cost")).otherwise(1)
    yield cost.alias("cost")
    yield from (col(part) * ratio for part in COSTS[1:])


def shrunk_to(tokens: pl.Expr) -> Iterator[pl.Expr]:
    """No more than this many tokens, of the kinds in the same proportions."""
    ratio = pl.when(total_tokens > tokens).then(tokens / total_tokens).otherwise(1)
    before = pl.lit(0)
    for number, kind in enumerate(TOKENS, 1):
        so_far = (pl.sum_horizontal(TOKENS[:number]) * ratio).round().cast(pl.Int64)
        yield (so_far - before).alias(kind)
        before = so_far
