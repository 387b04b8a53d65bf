"""Events in, spans out."""

from collections.abc import Iterable

import polars as pl

from replay.model import events as event
from replay.model import spans as table
from replay.model.columns import compacted, declared, filled_out, looked_up, of_row
from replay.model.versions import SPAN_RULES
from replay.trace import duplicates, ownership, twins
from replay.trace.bundles import merged_with_bundles
from replay.trace.finality import Horizon, is_final
from replay.trace.links import identified
from replay.trace.prompts import is_reply, prompts_of, timeline, with_turns
from replay.trace.roots import roots_of
from replay.trace.sessions import (
    files_of,
    headers_of,
    merged_sessions,
    ranked_copies,
    with_ancestors_folders,
)
from replay.trace.subagents import with_subagents
from replay.trace.tables import OF_EVERY_SPAN, Rebuilt
from replay.trace.tools import TURN, is_unfinished, timed_tools

YEAR_MS = 365 * 86_400_000
#: A span's names for an event's columns.
_AS_OUTPUT = {"text": "output", "size": "output_bytes"}
_AS_INPUT = {"arguments": "input", "input_size": "input_bytes"}
_NO_SPANS = pl.LazyFrame(schema=table.FULL_SCHEMA)


def rebuild(
    events: Iterable[pl.DataFrame],
    bundled: Iterable[pl.DataFrame],
    copies: pl.DataFrame,
    horizon: Horizon | None,
    *,
    with_ids: bool,
) -> pl.LazyFrame:
    """Builds the spans of a batch from its events, and merges in those from bundles.

    Args:
        events: Slices of whole copies, which can be gone through twice. Falsy if there are none.
        bundled: Slices of bundles' spans, likewise.
        copies: Each copy's `family` and `rules`.
        with_ids: Span ids are costly, and sums need none.
    """
    if not (with_ids or bundled):  # sums read few of the columns, and no other is ever made
        return _of_events(events, copies, horizon, with_ids=False)
    spans = compacted(
        pl.concat(
            [_of_events(events, copies, horizon, with_ids=True), _of_bundles(bundled, copies)]
        ).collect(engine="in-memory")
    )
    return (merged_with_bundles(spans) if bundled else spans).lazy()


def _of_events(
    slices: Iterable[pl.DataFrame], copies: pl.DataFrame, horizon: Horizon | None, *, with_ids: bool
) -> pl.LazyFrame:
    if not slices:
        return _NO_SPANS
    rebuilt = _rebuilt(slices, copies.select("copy", "family", "rules"), horizon)
    return pl.concat([_NO_SPANS, *_as_spans(identified(rebuilt) if with_ids else rebuilt)])


def _of_bundles(slices: Iterable[pl.DataFrame], copies: pl.DataFrame) -> pl.LazyFrame:
    if not slices:
        return _NO_SPANS
    ignoring, latest_first = ("copy", "exported"), -pl.col("exported").fill_null(0)
    spans = twins.gathered(slices, key="span_id", ignoring=ignoring, rank=latest_first)
    spans = looked_up(spans, copies.select("copy", "family"), "copy")
    return declared(spans.lazy().with_columns(final=True), table.FULL_SCHEMA)


def _rebuilt(
    slices: Iterable[pl.DataFrame], origins: pl.DataFrame, horizon: Horizon | None
) -> Rebuilt:
    copies = ranked_copies(pl.concat(map(headers_of, slices)).join(origins, on="copy"))
    sessions = merged_sessions(copies)
    events = ownership.traced(slices, ownership.holders_of(copies, sessions), sessions)

    def owned(kind: str, key: list[str]) -> pl.DataFrame:
        rows = ownership.owned(event.of_kind(events, kind, *ownership.TRACED), key)
        return _with_sound_times(rows)

    tools = timed_tools(owned("Tool", ownership.TOOL_KEY))
    side_calls = owned("SideCall", ownership.SIDE_KEY)
    steps = with_turns(timeline(owned("Step", ownership.STEP_KEY), tools, sessions))
    prompts = _with_finality(prompts_of(steps), side_calls, horizon)
    turns = steps.filter(is_reply).with_columns(
        of_row(prompts, "final", pl.col("prompt") - 1), turn=pl.int_range(pl.len())
    )
    tools = _tools_that_ran(tools, turns)
    calls, quoted = duplicates.counted_once(_calls(turns, side_calls, sessions))
    if calls["is_summary"].any() or tools["spawned"].count():
        sessions, calls = with_subagents(sessions, calls, tools, files_of(copies, sessions), quoted)
    sessions = with_ancestors_folders(sessions)
    roots = roots_of(sessions, prompts, calls, tools, owned("Unmetered", ownership.EVENT_KEY))
    return Rebuilt(
        sessions=sessions,
        roots=roots,
        prompts=prompts,
        turns=turns.rename({"unanswered": "incomplete"}),
        calls=calls.rename(_AS_OUTPUT),
        tools=tools.rename(_AS_OUTPUT | _AS_INPUT),
    ).as_declared()


def _with_sound_times(events: pl.DataFrame) -> pl.DataFrame:
    """Adds `at`, and discards times that are over a year from their entry's time.

    `at` is the stamp or, if that is so far off (as one in seconds is), the entry's time. The stamp
    itself stays, since ids are made of it.
    """

    def sound(time: str, entry: str = "written") -> pl.Expr:
        return pl.when((pl.col(time) - pl.col(entry)).abs() <= YEAR_MS).then(time)

    times = {"at": pl.coalesce(sound("stamp"), "written")}
    if "ended" in events.columns:
        times["ended"] = sound("ended")
    if "answered" in events.columns:
        times["answered"] = pl.coalesce(sound("answered", "answer_written"), "answer_written")
    return events.with_columns(**times)


def _calls(turns: pl.DataFrame, side_calls: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    calls = turns.with_columns(start="at", end="chat_end", estimated=pl.col("ended").is_null())
    if side_calls.height:
        stop = pl.col("stop_reason")
        side_calls = side_calls.with_columns(
            start=pl.min_horizontal("started", "at"),
            end=pl.max_horizontal("ended", "at"),
            estimated=pl.col("started").is_null() & pl.col("ended").is_null(),
            failed=stop.eq_missing("error"),
            aborted=stop.eq_missing("aborted"),
            final=True,
        )
        if turns["local_branch"].count():  # that of the nearest reply
            replies = turns.select("session", "at", "local_branch").sort("at")
            nearest = (
                side_calls.select("session", "at")
                .with_row_index()
                .sort("at")
                .join_asof(
                    replies, on="at", by="session", strategy="nearest", check_sortedness=False
                )
            )
            side_calls = side_calls.with_columns(nearest.sort("index")["local_branch"])
        calls = pl.concat([calls, side_calls], how="diagonal_relaxed")
    return filled_out(calls, event.SIDE_CALL).with_columns(of_row(sessions, "family", "session"))


def _with_finality(
    prompts: pl.DataFrame, side_calls: pl.DataFrame, horizon: Horizon | None
) -> pl.DataFrame:
    latest = side_calls.group_by("session").agg(last_side_call=pl.max("at"))
    return (
        looked_up(prompts, latest, "session")
        .with_columns(last_activity=pl.max_horizontal("end", "last_side_call"))
        .with_columns(final=is_final(horizon))
    )


def _tools_that_ran(tools: pl.DataFrame, turns: pl.DataFrame) -> pl.DataFrame:
    """Joins tool calls to their turns, and drops those that never ran.

    A call with no result never ran if its reply failed or was cancelled.
    """
    replies = turns.select(
        *(*TURN, "turn", "final", "provider", "model", "prompt_index", "local_branch"),
        stopped=pl.col("failed") | pl.col("aborted"),
        turn_end="end",
    )
    never_ran = pl.col("stopped") & is_unfinished & pl.col("started").is_null()
    return (
        looked_up(tools, replies, TURN)
        .filter(pl.col("turn").is_not_null(), ~never_ran)
        .with_columns(
            incomplete=is_unfinished,
            failed=pl.col("failed").fill_null(False),
            end=pl.max_horizontal(pl.coalesce("end", "turn_end"), "start"),
        )
    )


def _as_spans(rebuilt: Rebuilt) -> list[pl.LazyFrame]:
    """The spans of each kind. They are lazy, so that only the columns a job asks for are made."""
    shared = [of_row(rebuilt.sessions, name, "session") for name in OF_EVERY_SPAN]
    kinds = rebuilt.roots, rebuilt.prompts, rebuilt.turns, rebuilt.calls, rebuilt.tools
    return [
        declared(
            rows.lazy().with_columns(*shared, kind=pl.lit(kind), rules=SPAN_RULES),
            table.FULL_SCHEMA,
        )
        for kind, rows in zip(table.KINDS, kinds, strict=True)
    ]
