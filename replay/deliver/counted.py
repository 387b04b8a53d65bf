"""Finds the spans that a destination has been sent already in another form.

A call can change its session as files turn up. And a subagent's calls and its parent's summary of
them are the same tokens: whichever goes out first stands for the other.
"""

import polars as pl

from replay.model import spans as table
from replay.model import summaries
from replay.model.columns import is_row_among, looked_up
from replay.model.summaries import is_summary, own_pool, pool_among
from replay.model.versions import SPANS_WITH_WHOLE_SUMMARIES

col = pl.col


def with_counted(spans: pl.DataFrame, delivered: pl.DataFrame) -> pl.DataFrame:
    """Adds `counted`: whether the destination already has a span's usage in some form.

    It also takes out of each summary the calls that were sent without it.
    """
    if delivered.is_empty():
        return spans.with_columns(counted=False)
    calls = delivered.filter(col("fingerprint").is_not_null())
    counted = (
        _is_among(spans, calls) | _is_in_a_whole_summary(calls) | _is_withdrawn(spans, delivered)
    )
    spans = spans.with_columns(counted=counted)
    if spans["stands_for"].count():
        spans = _with_summaries_less_absent_calls(spans, calls)
    if calls["stands_for"].count():
        spans = _with_summed_up_calls_counted(spans, calls)
    return spans


def _is_among(spans: pl.DataFrame, calls: pl.DataFrame) -> pl.Expr:
    """Whether each span is one of the delivered `calls`, by fingerprint.

    Calls with different responses are never the same. Ledger format 1 noted no response, so that of
    our span with the same id is used.
    """
    ours = spans.select("span_id", "fingerprint", "response").with_row_index()
    ours = ours.filter(col("fingerprint").is_in(calls["fingerprint"].implode()))
    theirs = calls.join(ours.select("span_id", own="response"), on="span_id", how="left")
    theirs = theirs.select("fingerprint", other=pl.coalesce("response", "own"))
    may_be_one = (col("response") == col("other")).fill_null(True)
    same = ours.join(theirs, on="fingerprint").filter(may_be_one)
    return is_row_among(same["index"])


def _is_in_a_whole_summary(calls: pl.DataFrame) -> pl.Expr:
    """Whether each call is covered by a summary that was sent under version 1 of the rules.

    Those rules sent every summary whole, with no known call taken out.
    """
    sent_whole = calls.filter(rules=SPANS_WITH_WHOLE_SUMMARIES)["called"]
    return col("summed_at").is_in(sent_whole.implode()).fill_null(False)


def _is_withdrawn(spans: pl.DataFrame, delivered: pl.DataFrame) -> pl.Expr:
    """Whether each span is one that the newer rules of its delivered trace no longer make.

    An old bundle may be uploaded after the same session was sent under newer rules.
    """
    if not (spans["rules"] < delivered["rules"].max()).any():
        return pl.lit(False)
    newest = delivered.filter(col("rules") == pl.max("rules").over("trace_id"))
    root_start = col("start").filter(col("covers").is_not_null()).min()
    reach = newest.group_by("trace_id").agg(pl.max("rules"), root_start, end=pl.max("start"))
    return table.is_withdrawn(looked_up(spans.select("trace_id"), reach, "trace_id"))


def _with_summaries_less_absent_calls(spans: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """Takes out of each unsent summary its pool's calls that were sent and are not in `spans`."""
    absent = calls.join(spans.select("span_id"), on="span_id", how="anti").unique("span_id")
    absent = absent.filter(~col("fingerprint").is_in(spans["fingerprint"].implode()))
    absent = absent.select("start", pool=pool_among(spans), sent=col("tokens").fill_null(0))
    is_due = is_summary & ~col("counted")
    found = summaries.with_known(spans.filter(is_due), absent, ["sent"])
    left = summaries.less(found, col("known_sent")).with_columns(counted="used_up")
    left = left.with_columns(tokens=table.total_tokens).select(spans.columns)
    return pl.concat([spans.filter(~is_due), left])


def _with_summed_up_calls_counted(spans: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """Marks as `counted` the unsent calls whose tokens went out in a summary.

    If a summary was sent with more tokens than are left of it now, the surplus covers the calls
    found since. Replies are covered first, the latest first, and then the side calls, which a
    summary may leave out.
    """
    sent = calls.filter(is_summary).unique("fingerprint")
    now = spans.filter(is_summary).select("fingerprint", left="tokens").unique("fingerprint")
    surplus = (
        looked_up(sent, now, "fingerprint")
        .group_by(pool=own_pool)
        .agg(
            surplus=(col("tokens") - col("left").fill_null(0)).clip(0).sum(), until=pl.max("start")
        )
    )
    unsent = spans.select("span_id", "start", "tokens", "purpose", "counted", pool=pool_among(sent))
    covered = (
        looked_up(unsent.filter(~col("counted"), col("tokens") > 0), surplus, "pool")
        .filter(col("start") <= col("until"))
        .sort(col("purpose").is_null(), "start", "span_id", descending=True)
        .filter(col("tokens").cum_sum().over("pool") <= col("surplus"))
    )
    return spans.with_columns(col("counted") | col("span_id").is_in(covered["span_id"].implode()))
