"""Decides what to do with each span, from the ledger and from what the backend says it has."""

from enum import StrEnum

import polars as pl

from replay.deliver.counted import with_counted
from replay.deliver.ledger import COLUMNS, State
from replay.deliver.live import Stay
from replay.model import ids
from replay.model import spans as table
from replay.model.columns import looked_up
from replay.selection import END_OF_TIME

col = pl.col
_PROMPT = ["trace_id", "prompt_index"]
_SHARES_LIVE_IDS = table.agent_is(lambda agent: agent.shares_live_trace_ids)


class Fate(StrEnum):
    SEND = "send"
    THERE = "there"
    #: Not final yet.
    HELD = "held"
    LIVE = "live"
    #: Rejected in an earlier run.
    SET_ASIDE = "set_aside"


def is_fate(fate: Fate) -> pl.Expr:
    return col("fate") == fate.value


def _in_state(*states: State) -> pl.Expr:
    return col("state").is_in([state.value for state in states])


def _among(name: str, rows: pl.DataFrame) -> pl.Expr:
    return col(name).is_in(rows[name].drop_nulls().implode()).fill_null(False)


is_delivered = _in_state(State.ACCEPTED, State.UNCHECKED, State.DOUBT)


def with_ledger_columns(spans: pl.DataFrame) -> pl.DataFrame:
    return spans.with_columns(
        called=col("tie") // ids.TIE_BASE,
        tokens=table.total_tokens,
        digest=ids.digest,
        covers=pl.when(table.is_root).then(table.coverage),
        again=False,
    )


def forgetting(history: pl.DataFrame, which: pl.Expr) -> pl.DataFrame:
    """Makes these entries due again. They stay, since a root's first start must not be lost."""
    due = pl.when(which & ~_in_state(State.LIVE)).then(pl.lit(State.GAP.value))
    return history.with_columns(state=due.otherwise("state"))


def with_fates(spans: pl.DataFrame, history: pl.DataFrame, include_live: bool) -> pl.DataFrame:
    """Adds `fate` and some flags, and gives a root the start that it was first sent with."""
    delivered = history.filter(is_delivered)
    sent = delivered.group_by("span_id").agg(covered=pl.max("covers"), was=pl.last("digest"))
    roots = history.filter(col("covers").is_not_null())
    roots = roots.group_by("span_id").agg(first_start=pl.first("start"))
    was_sent = col("was").is_not_null()
    has_grown = (col("covers") > col("covered")).fill_null(False)
    live = history.filter(_in_state(State.LIVE) & (not include_live))
    fate = pl.coalesce(
        pl.when(condition).then(pl.lit(fate.value))
        for condition, fate in (
            ((was_sent & ~has_grown) | col("counted"), Fate.THERE),
            (~col("final"), Fate.HELD),
            (_among("span_id", history.filter(_in_state(State.REJECTED))), Fate.SET_ASIDE),
            (_among("span_id", live), Fate.LIVE),
            (pl.lit(True), Fate.SEND),
        )
    )
    start = pl.coalesce("first_start", "start")
    return (
        looked_up(looked_up(with_counted(spans, delivered), sent, "span_id"), roots, "span_id")
        .with_columns(
            fate=fate,
            changed=was_sent & ~table.is_root & (col("was") != col("digest")),
            again=was_sent | _among("span_id", history.filter(_in_state(State.GAP))),
            blind=~was_sent & _among("span_id", history.filter(_in_state(State.BLIND_RETRY))),
            doubted=_among("span_id", history.filter(_in_state(State.RETRY, State.BLIND_RETRY))),
            start=start,
            end=pl.max_horizontal(start, "end"),
        )
        .drop("counted", "covered", "was", "first_start")
    )


def adopted(spans: pl.DataFrame, stored: pl.DataFrame) -> pl.DataFrame:
    """Ledger entries for what the backend has, though this ledger never sent it."""
    unsent = spans.filter(
        ~is_fate(Fate.THERE), ~is_fate(Fate.LIVE), ~(table.is_root & col("again"))
    )
    found = stored.select("span_id", stored_start="start", others=pl.len().over("trace_id") - 1)
    same_id = unsent.join(found, on="span_id").with_columns(
        start=pl.when(table.is_root).then(pl.coalesce("stored_start", "start")).otherwise("start"),
        covers=pl.when(table.is_root).then(pl.min_horizontal("covers", "others")),
    )
    # The call went out under another id: while another session owned it, or traced live.
    foreign = stored.filter(~_among("span_id", spans))
    same_call = (
        unsent.filter(col("fingerprint").is_not_null(), ~_among("span_id", stored))
        .drop("trace_id", "span_id")
        .join(foreign, on=["start", "tokens"])
    )
    entries = same_id, same_call, _whole_summaries(spans, stored)
    return pl.concat(found.select(COLUMNS) for found in entries)


def _whole_summaries(spans: pl.DataFrame, stored: pl.DataFrame) -> pl.DataFrame:
    """Summaries that the backend has with more tokens than ours, entered as sent whole."""
    covered = spans.filter(col("summed_at").is_not_null()).unique("summed_at")
    ours = spans.select("span_id", left="tokens")
    larger = stored.join(ours, on="span_id", how="left").filter(
        col("tokens") > col("left").fill_null(0)
    )
    return (
        covered.select(*COLUMNS, "summed_at")
        .drop("trace_id", "span_id", "start")
        .join(larger.drop("tokens"), left_on="summed_at", right_on="start")
        .with_columns(
            pl.when(False).then(col("response", "pool", "stands_for")),
            rules=pl.lit(1, pl.Int64),
            start="summed_at",
            called="summed_at",
            fingerprint=pl.lit(0, pl.UInt64),
        )
    )


def seen_live(spans: pl.DataFrame, stored: pl.DataFrame, history: pl.DataFrame) -> pl.DataFrame:
    """The prompts during which the backend has another's spans, and none of ours."""
    foreign = stored.filter(~_among("span_id", spans), ~_among("span_id", history))
    ours = spans.filter(_among("span_id", stored))
    prompts = spans.filter(col("kind") == "prompt", is_fate(Fate.SEND), _SHARES_LIVE_IDS)
    prompts = prompts.join(ours, on=_PROMPT, how="anti").select(*_PROMPT, "start", "end")
    times = foreign.select("trace_id", at="start")
    during = prompts.join(times, on="trace_id").filter(
        col("at").is_between(col("start"), col("end")).fill_null(True)
    )
    return spans.filter(is_fate(Fate.SEND)).join(during, on=_PROMPT, how="semi")


def with_live_extension(spans: pl.DataFrame, stays: list[Stay]) -> pl.DataFrame:
    """Marks the prompts of this machine that began while it was there. A bundle keeps the mark."""
    if not stays:
        return spans
    installed = pl.any_horizontal(
        (col("agent") == stay.agent)
        & (col("cwd") == stay.project if stay.project else col("cwd").is_not_null())
        & col("start").is_between(stay.since, stay.until or END_OF_TIME)
        for stay in stays
    )
    marked = pl.when((col("kind") == "prompt") & installed).then(True)
    return spans.with_columns(live_extension=pl.coalesce("live_extension", marked))


def with_presumed_live(spans: pl.DataFrame, stays: list[Stay], read: list[str]) -> pl.DataFrame:
    """Where reading cannot tell, hold back the prompts that began while the extension was there."""
    spans = with_live_extension(spans, stays)
    if spans["live_extension"].any():
        told = _SHARES_LIVE_IDS & col("trace_id").is_in(read)
        spans = _turned_live(
            spans, (col("live_extension").fill_null(False) & ~told).any().over(_PROMPT)
        )
    if spans.select(is_fate(Fate.LIVE).any()).item():
        nothing_below = (table.is_root | is_fate(Fate.LIVE) | is_fate(Fate.HELD)).all()
        spans = _turned_live(spans, nothing_below.over("trace_id"))
    return spans


def _turned_live(spans: pl.DataFrame, which: pl.Expr) -> pl.DataFrame:
    live = pl.when(which & is_fate(Fate.SEND)).then(pl.lit(Fate.LIVE.value))
    return spans.with_columns(fate=live.otherwise("fate"))
