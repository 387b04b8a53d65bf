"""Finds the calls whose tokens a destination has been sent already, in other spans.

A call can change its session as files turn up. And a subagent's calls and its parent's summary of
them are the same tokens: whichever goes out first stands for the other.
"""

import polars as pl

from replay.model import spans as table
from replay.model import summaries
from replay.model.columns import looked_up

col = pl.col


def with_counted(spans: pl.DataFrame, delivered: pl.DataFrame) -> pl.DataFrame:
    """Adds `counted`, and takes out of each summary the calls that went out without it."""
    calls = delivered.filter(col("fingerprint").is_not_null())
    if calls.is_empty():
        return spans.with_columns(counted=False)
    spans = spans.with_columns(counted=_is_among(spans, calls) | _is_in_a_whole_summary(calls))
    if spans["sums"].count():
        spans = _with_summaries_reduced(spans, calls)
    if calls["sums"].count():
        spans = _with_summed_up_calls_counted(spans, calls)
    return spans


def _is_among(spans: pl.DataFrame, calls: pl.DataFrame) -> pl.Expr:
    """Calls with different responses are never one. Format 1 noted none, but its span may say."""
    ours = spans.select("span_id", "fingerprint", "response").with_row_index()
    ours = ours.filter(col("fingerprint").is_in(calls["fingerprint"].implode()))
    theirs = calls.join(ours.select("span_id", own="response"), on="span_id", how="left")
    theirs = theirs.select("fingerprint", other=pl.coalesce("response", "own"))
    same = ours.join(theirs, on="fingerprint").filter(
        (col("response") == col("other")).fill_null(True)
    )
    return pl.int_range(pl.len(), dtype=pl.UInt32).is_in(same["index"].implode())


def _is_in_a_whole_summary(calls: pl.DataFrame) -> pl.Expr:
    """Format 1 noted no tokens, and sent every summary whole."""
    stamps = calls.filter(col("tokens").is_null())["called"]
    return col("summary").is_in(stamps.implode()).fill_null(False)


def _with_summaries_reduced(spans: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """By the calls of their pools that were sent, and are not at hand now."""
    absent = calls.join(spans.select("span_id"), on="span_id", how="anti").unique("span_id")
    absent = absent.select("start", pool=table.pool, sent=col("tokens").fill_null(0))
    is_due = col("sums").is_not_null() & ~col("counted")
    found = summaries.with_known(spans.filter(is_due), absent, ["sent"])
    left = summaries.less(found, col("known_sent")).with_columns(counted="used_up")
    left = left.with_columns(tokens=table.total_tokens).select(spans.columns)
    return pl.concat([spans.filter(~is_due), left])


def _with_summed_up_calls_counted(spans: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """A summary went out with more than is left of it now. That covers the calls found since.

    Those are the latest, and replies before the side calls that a sum may leave out.
    """
    now = spans.filter(col("sums").is_not_null()).select("fingerprint", left="tokens")
    sent = calls.filter(col("sums").is_not_null()).unique("fingerprint")
    surplus = (
        sent.join(now.unique("fingerprint"), on="fingerprint", how="left")
        .group_by(of_pool="sums")
        .agg(
            surplus=(col("tokens") - col("left").fill_null(0)).clip(0).sum(), until=pl.max("start")
        )
    )
    unsent = spans.select("span_id", "start", "tokens", "purpose", "counted", of_pool=table.pool)
    covered = (
        looked_up(unsent.filter(~col("counted"), col("tokens") > 0), surplus, "of_pool")
        .filter(col("start") <= col("until"))
        .sort(col("purpose").is_null(), "start", "span_id", descending=True)
        .filter(col("tokens").cum_sum().over("of_pool") <= col("surplus"))
    )
    return spans.with_columns(col("counted") | col("span_id").is_in(covered["span_id"].implode()))
