"""Merges the spans of bundles with each other, and with those that were just rebuilt."""

import polars as pl

from replay.model import spans as table
from replay.model import summaries
from replay.model.columns import looked_up
from replay.model.summaries import is_summary, pool_among
from replay.model.versions import SPANS_WITH_OPAQUE_STAND_INS, SPANS_WITH_WHOLE_SUMMARIES
from replay.trace.duplicates import repeats, without
from replay.trace.sessions import unless_chosen

col = pl.col


def merged_with_bundles(spans: pl.DataFrame) -> pl.DataFrame:
    if (spans["rules"] < SPANS_WITH_OPAQUE_STAND_INS).any():
        spans = _without_names_of_files(spans)
    spans = spans.with_columns(
        col("cwd", "folders").min().over("trace_id"),
        *(_as_last_exported(name) for name in ("user", "repo", "labels") if spans[name].count()),
        *(
            col(name).min().over("span_id")
            for name in ("branch", "local_branch")
            if spans[name].count()
        ),
        session_start=pl.min("start").over("trace_id"),
    )
    spans = without(spans, _beaten_versions(spans))
    if spans["rules"].n_unique() > 1:
        spans = _without_withdrawn(spans)
    spans = spans.with_columns(is_side_call=col("purpose").is_not_null())
    precedence = "is_side_call", "session_start", "trace_id", "span_id"
    spans = without(spans, repeats(spans, "response", *precedence)["row"])
    spans = spans.drop("session_start", "is_side_call")
    return _with_summaries_less_children(spans) if spans["stands_for"].count() else spans


def _as_last_exported(name: str) -> pl.Expr:
    """A column's value for each trace, from the latest bundle that has one.

    A later bundle corrects an earlier one, but does not take back what it leaves out.
    """
    exported = pl.when(col(name).is_not_null()).then(col("exported").fill_null(0))
    return pl.when(exported == exported.max()).then(name).min().over("trace_id")


def _without_names_of_files(spans: pl.DataFrame) -> pl.DataFrame:
    """Replaces session ids that older rules took from a file's name with the trace id.

    Those rules named a missing parent's stand-in by its file. A stand-in has no header, so it
    begins with its first entry.
    """
    is_opaque = col("rules") >= SPANS_WITH_OPAQUE_STAND_INS
    first_entry = col("start").filter(~table.is_root).min().over("trace_id")
    real = spans.filter(table.is_root, is_opaque | (col("start") < first_entry))
    return spans.with_columns(
        pl.when(col(trace).is_in(real["trace_id"].implode()) | is_opaque)
        .then(name)
        .otherwise(unless_chosen(name, trace))
        for name, trace in (("session_id", "trace_id"), ("parent_session_id", "linked_trace_id"))
    )


def _beaten_versions(spans: pl.DataFrame) -> pl.Series:
    """The row numbers of duplicate spans that lose to a better version.

    Of each span, the version by the newest rules that saw the most wins.
    """
    merit = [
        *map(col, ("final", "rules", "known_tokens")),
        table.coverage,
        ~col("incomplete").fill_null(False),
        ~col("estimated").fill_null(False),
        pl.any_horizontal(col(table.CONTENT_COLUMNS).is_not_null()),
        *map(col, ("end", "start", "parent_span_id", "user", "pool", "summed_at")),
    ]
    versions = (
        spans.select("span_id", *(value.alias(f"{rank}") for rank, value in enumerate(merit)))
        .with_row_index()
        .filter(col("span_id").is_duplicated())
    )
    best_first = versions.sort(pl.exclude("index", "span_id"), descending=True, nulls_last=True)
    return best_first.filter(~col("span_id").is_first_distinct())["index"]


def _without_withdrawn(spans: pl.DataFrame) -> pl.DataFrame:
    roots = spans.filter(table.is_root).select("trace_id", "rules", "start", "end")
    # A summary can be the last thing in its session, and so lie after the new root's end.
    was_summary = (col("rules") == SPANS_WITH_WHOLE_SUMMARIES) & col("purpose").is_not_null()
    was_summary &= col("end").is_in(col("summed_at").implode()).fill_null(False)
    newer = looked_up(spans.select("trace_id"), roots, "trace_id")
    spans = spans.filter(~table.is_withdrawn(newer), ~was_summary)
    has_lost_its_turns = (col("kind") == "prompt") & (col("turn_count") > 0)
    has_lost_its_turns &= ~col("span_id").is_in(col("parent_span_id").implode())
    return spans.filter(~has_lost_its_turns.fill_null(False))


def _with_summaries_less_children(spans: pl.DataFrame) -> pl.DataFrame:
    """Subtracts from each summary the children's calls that it did not yet know of.

    A child may come in another bundle than the summary that stood for it.
    """
    calls = spans.filter(table.is_chat).select(
        "start", pool=pool_among(spans), now=table.total_tokens
    )
    found = summaries.with_known(spans.filter(is_summary), calls, ["now"])
    left = summaries.less(found, (col("known_now") - col("known_tokens")).clip(0))
    left = left.filter(~col("used_up")).with_columns(
        known_tokens=pl.max_horizontal("known_tokens", "known_now")
    )
    return pl.concat([spans.filter(~is_summary), left.select(spans.columns)])
