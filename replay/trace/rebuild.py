"""Events in, spans out."""

import polars as pl

from replay import events as event
from replay import spans as table
from replay.trace import duplicates, ids, ownership
from replay.trace.finality import Horizon, is_final
from replay.trace.prompts import is_reply, prompts_of, timeline, with_order, with_turns
from replay.trace.roots import roots_of
from replay.trace.sessions import merged_sessions, ranked_copies
from replay.trace.tools import TURN, is_unfinished, timed_tools


def rebuild(
    events: pl.DataFrame | None,
    bundled: pl.DataFrame | None,
    families: pl.DataFrame,
    horizon: Horizon | None,
) -> pl.LazyFrame:
    """`families` maps each `copy` to its `family`.

    The result is lazy, so a report, which asks for no ids, does not pay for hashing them.
    """
    families = families.select("copy", "family")
    spans = pl.LazyFrame(schema=table.FULL_SCHEMA)
    if events is not None:
        spans = _Rebuild(events, families, horizon).spans()
    if bundled is not None:
        bundled = bundled.join(families, on="copy").with_columns(final=True)
        both = pl.concat([spans, _conformed(bundled.lazy())]).collect()
        spans = duplicates.merged_with_bundles(both).lazy()
    return spans


def _conformed(spans: pl.LazyFrame) -> pl.LazyFrame:
    present = spans.collect_schema()
    return spans.select(
        (pl.col(name) if name in present else pl.lit(None)).cast(dtype).alias(name)
        for name, dtype in table.FULL_SCHEMA.items()
    )


def _of_kind(events: pl.DataFrame, *kinds: type[event.Event]) -> pl.DataFrame:
    fields = dict.fromkeys(name for kind in kinds for name in kind.__struct_fields__)
    wanted = pl.col("kind").is_in([kind.__name__ for kind in kinds])
    return events.select("copy", "kind", *fields).filter(wanted)


class _Rebuild:
    def __init__(self, events: pl.DataFrame, families: pl.DataFrame, horizon: Horizon | None):
        sizes = events.group_by("copy").agg(events=pl.len(), latest=pl.max("written"))
        copies = ranked_copies(_of_kind(events, event.Session).join(families, on="copy"), sizes)
        self.sessions = sessions = merged_sessions(copies)

        def owned(rows: pl.DataFrame, key: list[str]) -> pl.DataFrame:
            return ownership.owned(rows, key, copies, sessions)

        steps = owned(with_order(_of_kind(events, event.Input, event.Reply)), ownership.STEP_KEY)
        tools = timed_tools(owned(_of_kind(events, event.Tool), ownership.TOOL_KEY))
        side_calls = owned(_of_kind(events, event.SideCall), ownership.SIDE_KEY)
        unmetered = owned(_of_kind(events, event.Unmetered), ownership.STEP_KEY)

        steps = with_turns(timeline(steps, tools, sessions))
        self.prompts = _with_finality(prompts_of(steps), side_calls, horizon)
        self.turns = steps.filter(is_reply).with_columns(
            final=pl.lit(self.prompts["final"]).gather(pl.col("prompt") - 1),
            turn=pl.int_range(pl.len()),
        )
        self.tools = _tools_that_ran(tools, self.turns)
        self.calls = self._calls(side_calls)
        self.roots = roots_of(sessions, self.prompts, self.calls, self.tools, unmetered)

    def _calls(self, side_calls: pl.DataFrame) -> pl.DataFrame:
        replies = self.turns.with_columns(
            start="stamp", end="chat_end", estimated=pl.col("ended").is_null()
        )
        side_calls = side_calls.with_columns(
            start=pl.min_horizontal("started", "stamp"),
            end="stamp",
            estimated=pl.col("started").is_null(),
            failed=False,
            aborted=False,
            final=True,
        )
        calls = pl.concat([replies, side_calls], how="diagonal_relaxed")
        calls = calls.with_columns(family=pl.lit(self.sessions["family"]).gather(pl.col("session")))
        return calls.filter(duplicates.is_first_of_its_call(calls, pl.col("stamp"), "session"))

    def spans(self) -> pl.LazyFrame:
        sessions = self.sessions.lazy().with_columns(
            pl.col("subagent").fill_null(False),
            pl.col("cwd").fill_null(""),
            root_id=ids.span_id(pl.col("agent") + ".session"),
        )
        shared = "key", "trace_id", "session_id", "agent", "subagent", "family", "cwd", "root_id"

        def in_session(rows: pl.DataFrame, kind: str) -> pl.LazyFrame:
            rows = rows.drop(shared, strict=False).with_columns(kind=pl.lit(kind))
            return rows.lazy().join(
                sessions.select("session", *shared), on="session", maintain_order="left"
            )

        prompts = in_session(self.prompts, "prompt").with_columns(
            span_id=ids.span_id("kind", "opener", "stamp", "occurrence"),
            parent_span_id="root_id",
        )
        turns = in_session(self.turns, "turn").with_columns(
            span_id=ids.span_id("kind", "stamp", "occurrence")
        )
        return pl.concat(
            map(
                _conformed,
                [
                    self._root_spans(in_session(self.roots, "session"), sessions),
                    prompts,
                    _turn_spans(turns, prompts),
                    _chat_spans(in_session(self.calls, "chat"), turns),
                    _tool_spans(in_session(self.tools, "tool"), turns),
                ],
            )
        )

    def _root_spans(self, roots: pl.LazyFrame, sessions: pl.LazyFrame) -> pl.LazyFrame:
        """A subagent's root links to the tool call that named it."""
        spawns = (
            self.tools.lazy()
            .filter(pl.col("spawned").is_not_null())
            .explode("spawned")
            .sort("stamp", "position")
            .unique(["session", "spawned"], keep="first")
            .join(sessions.select("session", "key"), on="session")
            .select(parent="session", agent_id="spawned", linked_span_id=_tool_id("suffix"))
        )
        parents = sessions.select(parent="session", linked_trace_id="trace_id")
        return (
            roots.with_columns(parent=pl.when("subagent").then("parent"))
            .join(parents, on="parent", how="left", maintain_order="left")
            .join(spawns, on=["parent", "agent_id"], how="left", maintain_order="left")
            .with_columns(
                span_id="root_id",
                parent_session_id=pl.when("subagent").then("parent_id"),
            )
        )


def _with_finality(
    prompts: pl.DataFrame, side_calls: pl.DataFrame, horizon: Horizon | None
) -> pl.DataFrame:
    latest = side_calls.group_by("session").agg(last_side_call=pl.max("stamp"))
    return (
        prompts.join(latest, on="session", how="left", maintain_order="left")
        .with_columns(last_activity=pl.max_horizontal("end", "last_side_call"))
        .with_columns(final=is_final(horizon))
    )


def _tools_that_ran(tools: pl.DataFrame, turns: pl.DataFrame) -> pl.DataFrame:
    """A call with no result never ran if its reply failed or was cancelled."""
    replies = turns.select(
        *(*TURN, "turn", "final", "provider", "model", "prompt_index"),
        stopped=pl.col("failed") | pl.col("aborted"),
        turn_end="end",
    )
    return (
        tools.join(replies, on=TURN, maintain_order="left")
        .filter(~(pl.col("stopped") & is_unfinished & pl.col("started").is_null()))
        .with_columns(
            incomplete=is_unfinished,
            failed=pl.col("failed").fill_null(False),
            end=pl.max_horizontal(pl.coalesce("end", "turn_end"), "start"),
        )
    )


def _with_parent(spans: pl.LazyFrame, parents: pl.LazyFrame, on: str) -> pl.LazyFrame:
    parents = parents.select(on, parent_span_id="span_id")
    return spans.join(parents, on=on, how="left", maintain_order="left")


def _turn_spans(turns: pl.LazyFrame, prompts: pl.LazyFrame) -> pl.LazyFrame:
    """Usage stands on chats alone."""
    return _with_parent(turns, prompts, "prompt").select(
        *("trace_id", "span_id", "parent_span_id", "kind", "agent", "session_id", "subagent"),
        *("start", "end", "failed", "aborted", "provider", "model", "stop_reason", "tool_count"),
        *("prompt_index", "turn_index", "turn_seq", *table.LOCAL_SCHEMA),
        incomplete="unanswered",
    )


def _chat_spans(calls: pl.LazyFrame, turns: pl.LazyFrame) -> pl.LazyFrame:
    what = pl.coalesce(pl.lit("side:") + pl.col("purpose"), "kind")
    return _with_parent(calls, turns, "turn").with_columns(
        span_id=ids.span_id(what, "stamp", "occurrence"),
        parent_span_id=pl.coalesce("parent_span_id", "root_id"),
        output_bytes="size",
        output="text",
    )


def _tool_id(suffix: str) -> pl.Expr:
    return ids.span_id(pl.lit("tool"), "stamp", "occurrence", pl.format("{}{}", "position", suffix))


def _tool_spans(tools: pl.LazyFrame, turns: pl.LazyFrame) -> pl.LazyFrame:
    return _with_parent(tools, turns, "turn").with_columns(
        span_id=_tool_id("suffix"),
        parent_span_id=pl.coalesce(_tool_id("parent_suffix"), "parent_span_id"),
        input_bytes="input_size",
        output_bytes="size",
        input="arguments",
        output="text",
    )
