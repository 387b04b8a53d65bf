"""Usage records that are no reply in the conversation, and compactions that have none."""

import polars as pl

from replay.model import ids
from replay.model.columns import TEXT, WHOLE, earlier_alike, filled_out, looked_up
from replay.model.entries import Entries
from replay.model.spans import total_tokens
from replay.model.summaries import repriced
from replay.model.tokens import TOKENS
from replay.normalize.recorded import summary_starts
from replay.normalize.usage import with_model, with_usage

col = pl.col
#: omp's ways to compact that ask no model.
FREE_COMPACTIONS = ("snapcompact", "shake")


def side_calls_of(entries: Entries) -> pl.DataFrame:
    """The side call events: compactions' usage, summaries of subagents, quoted replies and such.

    A tool's usage has its message's stamp, as a recording cannot know the entry's time.
    """
    if entries.charges.is_empty():
        return entries.charges
    charges = entries.charges.sort("line", maintain_order=True)
    charges = charges.with_columns(stamp=pl.coalesce("quoted_stamp", "stamp"), is_reply=True)
    calls = with_usage(with_model(charges.filter(col("origin") != "child"), entries))
    own = looked_up(calls.filter(col("origin") != "quote"), summary_starts(entries.signals), "line")
    calls = pl.concat([own, _quotes(calls.filter(origin="quote"))], how="diagonal")
    calls = calls.with_columns(occurrence=earlier_alike(calls, "copy", "stamp", "purpose"))
    is_summary = col("origin") == "summary"
    if not calls.select(is_summary.any()).item():
        return calls
    children = with_usage(charges.filter(origin="child"))
    summaries = _divided(_with_named_files(calls.filter(is_summary), entries.children), children)
    return pl.concat([calls.filter(~is_summary), summaries], how="diagonal_relaxed")


def _quotes(quotes: pl.DataFrame) -> pl.DataFrame:
    """The subagents' replies with tokens that results quote, each once.

    A later result may quote a reply again. Within one result, look-alikes are distinct.
    """
    reply = ("copy", "quoted_stamp", "provider", "model", "response_id", *TOKENS)
    numbered = quotes.with_columns(nth=earlier_alike(quotes, "line", *reply))
    return numbered.filter(
        total_tokens > 0, pl.struct("nth", *reply).is_first_distinct()
    ).with_columns(quoted=True, ended=col("stamp") + col("duration").round().cast(pl.Int64))


def _with_named_files(summaries: pl.DataFrame, names: pl.DataFrame) -> pl.DataFrame:
    files = names.filter("is_file").group_by("line").agg(named_files=col("name").unique().sort())
    return looked_up(summaries, files, "line").with_columns(is_summary=True, summed_at="stamp")


def _shares(children: pl.DataFrame) -> pl.DataFrame:
    """The children of a result, numbered. Those that nothing tells apart have one share."""
    alike = ("child_file", "run", "provider", "model")
    shares = children.with_columns(pl.when(col("child_file").is_not_null()).then("run"))
    shares = shares.group_by("line", *alike, maintain_order=True).agg(pl.sum(*TOKENS, "cost"))
    weight = pl.when(col("cost").sum().over("line") > 0).then("cost").otherwise(total_tokens)
    return shares.select(
        "line",
        col(*alike, *TOKENS).name.prefix("its_"),
        share=pl.int_range(pl.len()).over("line"),
        fraction=weight / weight.sum().over("line"),
    )


def _divided(summaries: pl.DataFrame, children: pl.DataFrame) -> pl.DataFrame:
    """A row for each child's share, where the children's own sums make up the whole."""
    adds_up = pl.all_horizontal(col(f"its_{k}").sum().over("line") == col(k) for k in TOKENS)
    summaries = ids.with_call_ids(filled_out(summaries, {"fingerprint": pl.UInt64(), "tie": WHOLE}))
    rows = summaries.join(_shares(children), on="line", how="left", maintain_order="left")
    rows = rows.with_columns(
        divides=adds_up & (total_tokens > 0),
        one_model=col("its_model").n_unique().over("line") == 1,
    ).filter(col("divides") | (col("share").fill_null(0) == 0))
    has_model = (col("divides") | col("one_model")) & col("its_model").is_not_null()
    rows = rows.with_columns(
        *(pl.when("divides").then(f"its_{kind}").otherwise(kind).alias(kind) for kind in TOKENS),
        *repriced(pl.when("divides").then(col("cost") * col("fraction")).otherwise("cost")),
        provider=pl.when(has_model).then("its_provider").otherwise("provider"),
        model=pl.when(has_model).then("its_model").otherwise("model"),
        child_file=pl.when("divides").then("its_child_file"),
    )
    # Each wait for a finished run reports its usage again.
    of_run = ids.run_fingerprint(pl.concat_str("child_file", col("its_run").fill_null("")))
    has_file = col("child_file").is_not_null()
    return rows.with_columns(
        fingerprint=pl.when(has_file)
        .then(of_run)
        .otherwise(ids.numbered(col("fingerprint"), col("share"))),
        named_files=pl.when(~col("divides")).then("named_files").cast(pl.List(TEXT)),
        share=col("share").replace(0, None),
    )


def unmetered_of(entries: Entries) -> pl.DataFrame:
    """An event for each compaction, `void` if it has a usage record or asked no model.

    Those by an extension are left out: one that writes its own summary may have made no call.
    """
    compactions = entries.notes.filter(col("type") == "compaction", ~col("by_extension"))
    metered = col("line").is_in(entries.charges["line"].implode())
    free = col("method").is_in(FREE_COMPACTIONS)
    return compactions.with_columns(occurrence=0, void=pl.when(metered | free).then(True))
