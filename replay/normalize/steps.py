"""The user's messages and the model's replies."""

import polars as pl

from replay.model.columns import earlier_alike, looked_up
from replay.model.entries import Entries
from replay.model.error_kinds import ERROR_KINDS
from replay.model.spans import is_delivery_note
from replay.model.tokens import TOKENS
from replay.normalize.recorded import with_recorded_facts
from replay.normalize.timeline import is_reply, upcoming
from replay.normalize.usage import with_model, with_usage

col = pl.col
_failed = col("stop_reason").eq_missing("error")


def steps_of(entries: Entries) -> pl.DataFrame:
    steps = entries.messages.with_columns(is_reply=is_reply)
    steps = steps.with_columns(occurrence=earlier_alike(steps, "copy", "is_reply", "stamp"))
    steps = _with_reply_facts(steps, entries)
    exits = _exits(entries.notes)
    steps = looked_up(steps, exits.drop("marker"), "line")
    steps = looked_up(steps, _cues(entries.lines, exits), "line")
    return with_recorded_facts(steps, entries.signals) if entries.signals.height else steps


def _with_reply_facts(steps: pl.DataFrame, entries: Entries) -> pl.DataFrame:
    called, lines = entries.tool_calls["line"], steps["line"]
    edits = entries.notes.filter(col("target_id").is_not_null())
    steps = with_usage(with_model(steps, entries)).with_columns(
        pl.when(_failed).then(col("http_status", "error")),
        ended=pl.coalesce("ended", col("stamp") + col("duration").round().cast(pl.Int64)),
        ttft_ms=col("ttft").round(),
        tool_count=called.search_sorted(lines, "right") - called.search_sorted(lines, "left"),
        paused=pl.when(stop_detail="pause_turn").then(True),
        void=pl.when(is_delivery_note).then(True),
        retried=pl.coalesce("retried", _is_hidden_for_a_retry(edits)),
    )
    failures = steps.select("line", "stop_reason", "http_status", "error_text", "error_kind")
    kinds = _error_kinds(failures.filter(_failed))
    return looked_up(steps.drop("error_kind"), kinds, "line").with_columns(
        pl.when("is_reply").then(col(*TOKENS, "cost", "tool_count"))
    )


def _error_kinds(failures: pl.DataFrame) -> pl.DataFrame:
    """Classes each failure as an `error_kind`, by its HTTP status and text.

    The recorder has classed its own already, since it keeps no text.
    """
    text = pl.concat_str(
        col("http_status").replace(0, None), "error_text", separator=" ", ignore_nulls=True
    ).str.strip_chars()
    kinds = (
        pl.when(text.str.contains(f"(?i){pattern}")).then(pl.lit(kind))
        for kind, pattern in ERROR_KINDS
        if failures.height
    )
    return failures.select("line", error_kind=pl.coalesce("error_kind", *kinds, pl.lit("other")))


def _is_hidden_for_a_retry(edits: pl.DataFrame) -> pl.Expr:
    """True for a failed reply that was retried, and else null.

    Before it tries again, Pi edits the failed reply out of the context.
    """
    if edits.is_empty():
        return pl.lit(None)
    targets = edits.select(pl.struct(line="reply", id="target_id")).to_series()
    return pl.when(_failed & pl.struct("line", "id").is_in(targets.implode())).then(True)


def _exits(notes: pl.DataFrame) -> pl.DataFrame:
    """The steps after which omp marked its exit. Tools that it left running ended then."""
    markers = notes.filter(col("type") == "session_exit", col("position") > 0)
    return markers.unique("step", keep="first").select(
        line="step", marker="line", exited=True, run_ended=pl.when("at_work").then("written")
    )


def _cues(lines: pl.DataFrame, exits: pl.DataFrame) -> pl.DataFrame:
    """For a reply, when a message that is not the user's first asked for it since any exit."""
    is_cue = (col("type") == "custom_message") | col("role").is_in(
        ["custom", "hookMessage", "developer"]
    )
    answered = upcoming(is_reply | col("line").is_in(exits["marker"].implode()))
    cues = lines.select(line=answered.filter(is_cue), cued=col("written").filter(is_cue))
    return cues.unique("line", keep="first")
