"""Pairs each tool call with its start, its end and its result."""

import polars as pl

from replay.model.columns import earlier_alike, looked_up, of_row
from replay.model.entries import Entries
from replay.normalize.timeline import is_reply, latest, upcoming

col = pl.col
#: A tool event has these of its reply, and a nested call has them of the call above it.
_OF_REPLY = ("copy", "stamp", "occurrence", "written")


def tools_of(entries: Entries, steps: pl.DataFrame) -> pl.DataFrame:
    calls = looked_up(entries.tool_calls, steps.select("line", "occurrence"), "line")
    row = pl.int_range(pl.len(), dtype=pl.UInt32)
    first = (col("line") != col("line").shift()).fill_null(True)
    calls = calls.with_columns(call=row, position=row - latest(first, row), suffix=pl.lit(""))
    outcomes = entries.results.with_columns(col("duration").round().cast(pl.Int64))
    results = _paired(outcomes.filter(role="toolResult"), calls)
    calls = looked_up(calls, _answers(results), "call")
    if (ends := outcomes.filter(type="event")).height:
        calls = _with_ends(calls, _paired(ends, calls))
    if entries.tool_starts.height:
        calls = _with_starts(calls, entries.tool_starts, entries.lines)
    if entries.children.height:
        calls = looked_up(calls, _children(entries.children), "answer_line")
    if entries.nested_calls.height:
        return pl.concat([calls, _nested(entries.nested_calls, outcomes, calls)], how="diagonal")
    return calls


def _in_turn(events: pl.DataFrame, calls: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """Adds `call`, pairing the nth event with the nth call that has the same keys.

    The order matters because call ids can repeat.
    """
    ours, theirs = (t.select(*keys, nth=earlier_alike(t, *keys)) for t in (events, calls))
    theirs = theirs.with_columns(calls["call"])
    found = ours.join(theirs, [*keys, "nth"], "left", nulls_equal=True, maintain_order="left")
    return events.with_columns(found["call"])


def _paired(events: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """The events that have a call, each with the row number of its own in `call`."""
    calls = calls.select("call", "copy", "reply", "call_id")
    found = []
    for attempt in (_by_id, _by_id_in_an_earlier_reply, _lacking_an_id, _whose_call_lacks_an_id):
        events = attempt(events, calls)
        found.append(events.drop_nulls("call"))
        if (events := events.filter(col("call").is_null())).is_empty():
            break
        calls = calls.filter(~col("call").is_in(found[-1]["call"].implode()))
    return pl.concat(found)


def _by_id(events: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    return _in_turn(events, calls, "reply", "call_id")


def _by_id_in_an_earlier_reply(events: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    late = events.select("line", "copy", "call_id").join_asof(
        calls, left_on="line", right_on="reply", by=["copy", "call_id"], check_sortedness=False
    )
    return events.with_columns(_by_id(late, calls)["call"])


def _lacking_an_id(events: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    nameless = events.select(pl.when(col("call_id").is_null()).then("reply"))
    return events.with_columns(_in_turn(nameless, calls, "reply")["call"])


def _whose_call_lacks_an_id(events: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    return _in_turn(events, calls.filter(col("call_id").is_null()), "reply")


def _answers(results: pl.DataFrame) -> pl.DataFrame:
    """The columns that each result adds to its call.

    A pruned result gives no text or size, since its text is omp's placeholder.
    """
    return results.select(
        *("call", "failed", "duration", pl.when(~col("pruned")).then(col("size", "text"))),
        answer_line="line",
        answered="stamp",
        answer_written="written",
    )


def _children(names: pl.DataFrame) -> pl.DataFrame:
    files = pl.struct(col("name").alias("file"), "run", "agent").filter("is_file")
    return names.group_by(answer_line="line").agg(
        spawned=col("name").drop_nulls().unique(maintain_order=True), child_files=files
    )


def _before_the_result(events: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    too_late = col("line") > of_row(calls, "answer_line", "call")
    return events.filter(col("call").is_not_null(), ~too_late.fill_null(False))


def _with_ends(calls: pl.DataFrame, ends: pl.DataFrame) -> pl.DataFrame:
    """Adds `ended` from the recorder's end events, and fills in a missing outcome from them.

    The recorder has the outcome also of a tool whose result was never written.
    """
    outcome = ("failed", "duration", "size", "text")
    seen = _before_the_result(ends, calls).select(
        "call", col(outcome).name.suffix("_seen"), ended="written"
    )
    return looked_up(calls, seen, "call").with_columns(
        pl.coalesce(name, f"{name}_seen") for name in outcome
    )


def _with_starts(calls: pl.DataFrame, starts: pl.DataFrame, lines: pl.DataFrame) -> pl.DataFrame:
    """Adds `started` to each call, from its start marker.

    A start follows its call, but omp 18.2 marks it before the reply that makes the call.
    """
    starts = starts.with_columns(started=pl.coalesce("started", "written"))
    timely = _before_the_result(_by_id(starts.filter(col("step") == col("reply")), calls), calls)
    next_replies = lines.select(reply=upcoming(is_reply))
    early = (
        starts.filter(~col("line").is_in(timely["line"].implode()))
        .select("call_id", of_row(next_replies, "reply", "line"), early="started")
        .unique(["reply", "call_id"], keep="last")
    )
    calls = looked_up(calls, timely.select("call", "started"), "call")
    return looked_up(calls, early, ["reply", "call_id"]).with_columns(
        started=pl.coalesce("early", "started")
    )


def _nested(nested: pl.DataFrame, outcomes: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """A row for each nested call, merged from results' lists and the recorder's events.

    A nested call's id is that of the call at the top, with `/n/m` after it.
    """
    tops = calls.select("call", "reply", "answer_line", top_id=col("call_id").fill_null(""))
    sightings = pl.concat(
        [_listed_in_a_result(nested, tops), _seen_running(nested, outcomes, tops)], how="diagonal"
    )
    own_id = pl.coalesce("call_id", pl.format("/{}", pl.int_range(pl.len()).over("call")))
    suffix = own_id.str.strip_prefix(col("top_id")).replace("", "/")
    merged = (
        sightings.with_columns(suffix=suffix)
        .group_by("call", "suffix", maintain_order=True)
        .agg(
            col("call_id", "tool", "input_size", "arguments", "intent").first(),
            col("failed", "duration", "size", "text", "started", "ended").last(ignore_nulls=True),
        )
    )
    above = col("suffix").str.replace("/[^/]*$", "")
    is_known = pl.struct("call", suffix=above).is_in(pl.struct("call", "suffix").implode())
    return merged.with_columns(
        *(of_row(calls, name, "call") for name in (*_OF_REPLY, "position")),
        parent_suffix=pl.when(is_known).then(above).otherwise(pl.lit("")),
    )


def _listed_in_a_result(nested: pl.DataFrame, tops: pl.DataFrame) -> pl.DataFrame:
    finished = col("status").ne_missing("unfinished")
    return nested.join(
        tops, left_on="line", right_on="answer_line", maintain_order="left"
    ).with_columns(
        failed=pl.when(finished).then(col("status").eq_missing("error")),
        duration=pl.when(finished).then(col("duration").fill_null(0).round().cast(pl.Int64)),
        text=pl.when(finished).then("text"),
    )


def _seen_running(nested: pl.DataFrame, outcomes: pl.DataFrame, tops: pl.DataFrame) -> pl.DataFrame:
    ends = outcomes.select("line", "failed", "duration", "size", "text", ended="written")
    events = looked_up(nested.filter(type="nested_event").drop("duration", "text"), ends, "line")
    return (
        events.join(tops, on="reply", maintain_order="left_right")
        .filter(
            col("call_id").str.starts_with(col("top_id") + "/"),
            (col("line") < col("answer_line")).fill_null(True),
        )
        .unique("line", keep="first", maintain_order=True)
        .with_columns(started=pl.when(col("ended").is_null()).then("written"))
    )
