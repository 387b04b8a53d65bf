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
    """Each call's pool, under the name that these summaries use for it.

    A child that came without its parent is in the pool named after its file.
    """
    names = summaries.filter(is_summary).select(name="stands_for", own=own_pool).explode("name")
    names = names.sort("own").unique("name", keep="first")
    return pl.coalesce("pool", "trace_id").replace(names["name"], names["own"])


def with_known(
    summaries: pl.DataFrame, calls: pl.DataFrame, amounts: Sequence[str]
) -> pl.DataFrame:
    """Adds `known_*` to each summary: the sums of the calls in its pool up to its end.

    The result is sorted by time.
    """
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
    """The part of each summary's amount that known calls do not cover. Needs `with_known`.

    Calls beyond one summary's amount count against the next.
    """
    left_so_far = (stated.cum_sum() - known).cum_max().clip(0)
    return left_so_far.diff().fill_null(left_so_far).over("own_pool")


def less(summaries: pl.DataFrame, known: pl.Expr) -> pl.DataFrame:
    """Subtracts `known` tokens of their pools from the summaries, and adds `used_up`.

    The kinds and cost of those tokens are not known, so all shrink in proportion.
    """
    summaries = summaries.with_columns(left=unaccounted(total_tokens, known))
    ratio = pl.when(total_tokens > 0).then(col("left") / total_tokens).otherwise(1)
    return summaries.with_columns(
        *shrunk_to(col("left")),
        *repriced(col("cost") * ratio),
        used_up=(col("left") == 0) & (total_tokens > 0),
    ).drop("left")


def repriced(cost: pl.Expr) -> Iterator[pl.Expr]:
    """Sets the cost to `cost`, and scales its parts in proportion."""
    ratio = pl.when(col("cost") > 0).then(cost / col("cost")).otherwise(1)
    yield cost.alias("cost")
    yield from (col(part) * ratio for part in COSTS[1:])


def shrunk_to(tokens: pl.Expr) -> Iterator[pl.Expr]:
    """Scales the token counts down in proportion, so that they total at most `tokens`."""
    ratio = pl.when(total_tokens > tokens).then(tokens / total_tokens).otherwise(1)
    before = pl.lit(0)
    for number, kind in enumerate(TOKENS, 1):
        so_far = (pl.sum_horizontal(TOKENS[:number]) * ratio).round().cast(pl.Int64)
        yield (so_far - before).alias(kind)
        before = so_far
