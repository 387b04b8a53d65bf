"""Usage records that are no reply in the conversation, and compactions that have none."""

import polars as pl

from replay.model import ids
from replay.model.columns import REAL, WHOLE, earlier_alike, filled_out, looked_up
from replay.model.entries import Entries
from replay.model.spans import total_tokens
from replay.model.summaries import AMOUNTS, repriced
from replay.model.tokens import TOKENS
from replay.normalize.recorded import summary_starts
from replay.normalize.usage import with_model, with_usage

col = pl.col
#: omp's ways to compact that ask no model.
FREE_COMPACTIONS = ("snapcompact", "shake")


def side_calls_of(entries: Entries) -> pl.DataFrame:
    """A tool's usage has its message's stamp, as a recording cannot know the entry's time."""
    if entries.charges.is_empty():
        return entries.charges
    charges = entries.charges.sort("line", maintain_order=True).with_columns(
        reported="stamp", stamp=pl.coalesce("quoted_stamp", "stamp"), is_reply=True
    )
    children = with_usage(charges.filter(origin="child"))
    calls = with_usage(with_model(charges.filter(col("origin") != "child"), entries))
    calls = ids.with_call_ids(filled_out(calls, {"fingerprint": pl.UInt64(), "tie": WHOLE}))
    quotes = calls.filter(total_tokens > 0, origin="quote")
    own = looked_up(calls.filter(col("origin") != "quote"), summary_starts(entries.signals), "line")
    summed_up = col("line").is_in(own.filter(origin="summary")["line"].implode())
    calls = pl.concat([own, _each_once(quotes).with_columns(quoted=True)], how="diagonal")
    calls = calls.with_columns(
        occurrence=earlier_alike(calls, "copy", "stamp", "purpose"),
        summary=pl.when(summed_up).then("reported"),
        ended=col("stamp") + col("duration").round().cast(pl.Int64),
    )
    is_summary = col("origin") == "summary"
    shares = _less_quotes(_divided(calls.filter(is_summary), children), quotes, children)
    return pl.concat([calls.filter(~is_summary), shares], how="diagonal_relaxed")


def _each_once(quotes: pl.DataFrame) -> pl.DataFrame:
    """A later result may quote a reply again. Within one result, look-alikes are distinct."""
    reply = ("copy", "stamp", "provider", "model", "response_id", *TOKENS)
    numbered = quotes.with_columns(nth=earlier_alike(quotes, "line", *reply))
    return numbered.filter(pl.struct("nth", *reply).is_first_distinct()).drop("nth")


def _with_share(children: pl.DataFrame) -> pl.DataFrame:
    """Children of one result have one share if nothing tells them apart."""
    first_alike = col("child").min().over("line", "child_file", "provider", "model")
    return children.with_columns(share=first_alike).with_columns(
        (col("share").rank("dense").over("line") - 1).cast(pl.Int64)
    )


def _divided(summaries: pl.DataFrame, children: pl.DataFrame) -> pl.DataFrame:
    """A share for each child's file and model, where the children's own sums make up the whole."""
    named = ("child_file", "provider", "model")
    parts = _with_share(children).group_by("line", "share").agg(pl.first(*named), pl.sum(*AMOUNTS))
    parts = parts.rename({name: f"its_{name}" for name in (*named, *AMOUNTS)})
    its_tokens = pl.sum_horizontal(f"its_{kind}" for kind in TOKENS)
    adds_up = pl.all_horizontal(col(f"its_{k}").sum().over("line") == col(k) for k in TOKENS)
    is_alone = pl.len().over("line") == 1
    weight = pl.when(col("its_cost").sum().over("line") > 0).then("its_cost").otherwise(its_tokens)
    fraction = (weight / weight.sum().over("line")).fill_nan(0)
    shares = (
        summaries.join(parts, on="line", how="left", maintain_order="left")
        .with_columns(col("share").fill_null(0), fraction=fraction.cast(REAL))
        .with_columns(
            divides=~is_alone & adds_up & (total_tokens > 0),
            # Pooled usage may be other children's too.
            is_its=adds_up | (is_alone & (its_tokens == 0)),
            of_one_model=col("its_model").n_unique().over("line") == 1,
        )
        .filter(col("divides") | (col("share") == 0))
    )
    has_model = (col("divides") | col("of_one_model")) & col("its_model").is_not_null()
    return shares.with_columns(
        *(pl.when("divides").then(f"its_{k}").otherwise(k).alias(k) for k in TOKENS),
        *repriced(pl.when("divides").then(col("cost") * col("fraction")).otherwise("cost")),
        provider=pl.when(has_model).then("its_provider").otherwise("provider"),
        model=pl.when(has_model).then("its_model").otherwise("model"),
        child_file=pl.when("is_its").then("its_child_file"),
        fingerprint=ids.numbered(col("fingerprint"), col("share")),
        share=col("share").replace(0, None),
        sums_up=True,
    )


def _less_quotes(
    shares: pl.DataFrame, quotes: pl.DataFrame, children: pl.DataFrame
) -> pl.DataFrame:
    """Replies that a result quotes whole are calls of their own, so its sum leaves them out."""
    if quotes.is_empty():
        return shares
    divided = shares.filter("divides")["line"].implode()
    owners = (
        _with_share(children).filter(col("line").is_in(divided)).select("line", "child", "share")
    )
    quoted = (
        looked_up(quotes, owners, ["line", "child"])
        .group_by("line", nth=col("share").fill_null(0))
        .agg(col(AMOUNTS).sum().name.prefix("quoted_"), all_quoted=total_tokens.sum())
    )
    shares = looked_up(shares.with_columns(nth=col("share").fill_null(0)), quoted, ["line", "nth"])
    rest = {name: (col(name) - col(f"quoted_{name}").fill_null(0)).clip(0) for name in AMOUNTS}
    return shares.with_columns(
        *(rest[kind] for kind in TOKENS),
        *repriced(rest["cost"]),
        void=pl.when(col("all_quoted") >= total_tokens).then(True),
    )


def unmetered_of(entries: Entries) -> pl.DataFrame:
    """An extension that writes its own summary may have made no call."""
    compactions = entries.notes.filter(col("type") == "compaction", ~col("by_extension"))
    metered = col("line").is_in(entries.charges["line"].implode())
    free = col("method").is_in(FREE_COMPACTIONS)
    return compactions.with_columns(occurrence=0, void=pl.when(metered | free).then(True))
