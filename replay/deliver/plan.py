"""The rules that give each span its state, from the ledger and from what the backend has."""

from collections import Counter
from collections.abc import Mapping

import polars as pl

from replay.deliver.counted import with_counted
from replay.deliver.ledger import COLUMNS, DELIVERED, State
from replay.deliver.live import Stay
from replay.model import ids
from replay.model import spans as table
from replay.model.columns import is_row_among, looked_up
from replay.model.versions import SPANS_WITH_WHOLE_SUMMARIES
from replay.selection import END_OF_TIME

col = pl.col
LARGE_TRACE_SPANS = 1000
_PROMPT = ["trace_id", "prompt_index"]
_NO_TRACE = pl.lit(None, pl.String)
_SHARES_LIVE_IDS = table.agent_is(lambda agent: agent.shares_live_trace_ids)
is_grown_root = col("again") & col("covers").is_not_null()


def in_state(*states: State) -> pl.Expr:
    return col("state").is_in([state.value for state in states])


def among(name: str, rows: pl.DataFrame) -> pl.Expr:
    return col(name).is_in(rows[name].drop_nulls().implode()).fill_null(False)


def _becomes(state: State, which: pl.Expr) -> pl.Expr:
    return pl.when(which).then(pl.lit(state.value))


def with_ledger_columns(spans: pl.DataFrame) -> pl.DataFrame:
    return spans.with_columns(
        called=col("tie") // ids.TIE_BASE,
        tokens=table.total_tokens,
        digest=ids.digest,
        covers=pl.when(table.is_root).then(table.coverage),
        again=False,
        prompt_trace_id=_NO_TRACE,
    )


def made_due(history: pl.DataFrame, which: pl.Expr) -> pl.DataFrame:
    """Makes the history's entries that match `which` due again, except those left to live.

    They are not removed, since a root's first start must not be lost.
    """
    which = which & ~in_state(State.LIVE)
    return history.with_columns(
        state=pl.coalesce(_becomes(State.DUE, which), "state"),
        attempts=pl.when(which).then(0).otherwise("attempts"),
    )


def with_states(
    spans: pl.DataFrame, history: pl.DataFrame, include_live: bool, earlier: int
) -> pl.DataFrame:
    """Adds `state` and some flags, and gives a root the start it was first sent with.

    `sent_now` is for what this run has sent, after request `earlier`.
    """
    delivered = standing(history)
    sent = delivered.group_by("span_id").agg(
        pl.last("state", "digest", "request", "attempts").name.prefix("sent_"),
        covered=pl.max("covers"),
    )
    roots = history.filter(col("covers").is_not_null())
    roots = roots.group_by("span_id").agg(first_start=pl.first("start"))
    was_sent = col("sent_state").is_not_null()
    is_there = was_sent & ~(col("covers") > col("covered")).fill_null(False)
    is_unsure = col("sent_state").is_in([State.DOUBT.value, State.SET_ASIDE.value])
    was_found = col("sent_attempts") == 0
    live = history.filter(in_state(State.LIVE) & (not include_live))
    state = pl.coalesce(
        pl.when(is_there & is_unsure).then("sent_state"),
        _becomes(State.STORED, is_there | col("counted")),
        _becomes(State.HELD, ~col("final")),
        _becomes(State.REJECTED, among("span_id", history.filter(in_state(State.REJECTED)))),
        _becomes(State.LIVE, among("span_id", live)),
        pl.lit(State.DUE.value),
    )
    start = pl.coalesce("first_start", "start")
    return (
        looked_up(looked_up(with_counted(spans, delivered), sent, "span_id"), roots, "span_id")
        .with_columns(
            state=state,
            was_tried=among("span_id", _tried_once(history)),
            changed=was_sent & ~table.is_root & (col("sent_digest") != col("digest")),
            again=was_sent,
            sent_now=is_there & ~is_unsure & ~was_found & (col("sent_request") > earlier),
            start=start,
            end=pl.max_horizontal(start, "end"),
        )
        .drop("counted", "first_start", *sent.columns[1:])
    )


def standing(history: pl.DataFrame) -> pl.DataFrame:
    """The history's deliveries that no later entry has found missing.

    A root can be sent more than once, and its `covers` count tells the versions apart.
    """
    delivered, covers = history.filter(in_state(*DELIVERED)), col("covers").fill_null(0)
    missed = history.filter(in_state(State.DUE)).select("span_id", at="request", least=covers)
    if missed.is_empty():
        return delivered
    both = delivered.with_row_index().join(missed, on="span_id")
    void = both.filter(col("at") > col("request"), covers >= col("least"))["index"]
    return delivered.filter(~is_row_among(void))


def bearing_on(spans: pl.DataFrame, entries: pl.DataFrame) -> pl.DataFrame:
    """The entries that may stand for one of these spans: itself, its call, or a summary of it."""
    names = pl.concat([spans["trace_id"], spans["pool"], spans["stands_for"].explode()])
    ours = names.drop_nulls().unique().implode()
    return entries.filter(
        pl.any_horizontal(
            among("fingerprint", spans),
            col("trace_id", "pool").is_in(ours),
            col("stands_for").list.eval(pl.element().is_in(ours)).list.any(),
        )
    )


def _tried_once(history: pl.DataFrame) -> pl.DataFrame:
    """The spans whose latest entry has used up an attempt."""
    tried = in_state(State.DUE) & (col("attempts") > 0)
    entries = history.filter(among("span_id", history.filter(tried)))
    return entries.unique("span_id", keep="last").filter(tried)


def counts(
    spans: pl.DataFrame, families: list[int], excluded: Mapping[int, int]
) -> dict[int, Counter[str]]:
    """For each family, its spans by state, and some other counts."""
    found = {family: Counter({"excluded": excluded.get(family, 0)}) for family in families}
    for family, state, number in spans.group_by("family", "state").len().iter_rows():
        found[family][state] = number
    others = spans.group_by("family").agg(
        pl.sum("changed", "sent_now"),
        unread=(col("unread") & in_state(State.DUE)).sum(),
        elsewhere=(col("holder").is_not_null() & in_state(State.DUE)).sum(),
        sessions=col("trace_id").n_unique(),
    )
    is_sent_to = (in_state(State.DUE) | col("sent_now")).any()
    traces = (
        spans.filter("final")
        .group_by(table.sent_in)
        .agg(pl.first("family"), pl.len(), is_sent_to=is_sent_to)
    )
    for family in traces.filter("is_sent_to", col("len") > LARGE_TRACE_SPANS)["family"]:
        found[family]["large"] += 1
    for row in others.iter_rows(named=True):
        found[row.pop("family")].update(row)
    return found


def adopted(spans: pl.DataFrame, stored: pl.DataFrame) -> pl.DataFrame:
    """Ledger entries for what the backend has, though this ledger never sent it."""
    unsent = spans.filter(~in_state(State.LIVE, *DELIVERED), ~(table.is_root & col("again")))
    found = stored.select(
        "span_id", stored_in="trace_id", stored_start="start", others=pl.len().over("trace_id") - 1
    )
    same_id = unsent.join(found, on="span_id").with_columns(
        prompt_trace_id=pl.when(col("stored_in") != col("trace_id")).then("stored_in"),
        start=pl.when(table.is_root).then(pl.coalesce("stored_start", "start")).otherwise("start"),
        covers=pl.when(table.is_root).then(pl.min_horizontal("covers", "others")),
    )
    # The call went out under another id: while another session owned it, or traced live.
    foreign = stored.filter(~among("span_id", spans))
    same_call = (
        unsent.filter(col("fingerprint").is_not_null(), ~among("span_id", stored))
        .drop("trace_id", "span_id")
        .join(foreign, on=["start", "tokens"])
    )
    others = pl.concat(
        rows.select(COLUMNS) for rows in (same_call, _whole_summaries(spans, stored))
    )
    return pl.concat([same_id.select(COLUMNS), others.with_columns(prompt_trace_id=_NO_TRACE)])


def _whole_summaries(spans: pl.DataFrame, stored: pl.DataFrame) -> pl.DataFrame:
    """Ledger entries for the summaries that the backend has with more tokens than ours.

    They are entered as the old rules entered a summary, which they always sent whole. So `counted`
    takes the calls that they cover as sent.
    """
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
            *(
                pl.lit(None, covered.schema[name]).alias(name)
                for name in ("response", "pool", "stands_for")
            ),
            rules=pl.lit(SPANS_WITH_WHOLE_SUMMARIES, pl.Int64),
            start="summed_at",
            called="summed_at",
            fingerprint=pl.lit(0, pl.UInt64),
        )
    )


def seen_live(spans: pl.DataFrame, stored: pl.DataFrame, history: pl.DataFrame) -> pl.DataFrame:
    """The due spans of the prompts that the backend shows were traced live.

    Those are the prompts during which it has someone else's spans, and none of ours.
    """
    foreign = stored.filter(~among("span_id", spans), ~among("span_id", history))
    ours = spans.filter(among("span_id", stored))
    prompts = spans.filter(col("kind") == "prompt", in_state(State.DUE), _SHARES_LIVE_IDS)
    prompts = prompts.join(ours, on=_PROMPT, how="anti").select(*_PROMPT, "start", "end")
    times = foreign.select("trace_id", at="start")
    during = prompts.join(times, on="trace_id").filter(
        col("at").is_between(col("start"), col("end")).fill_null(True)
    )
    return spans.filter(in_state(State.DUE)).join(during, on=_PROMPT, how="semi")


def with_live_extension(spans: pl.DataFrame, stays: list[Stay]) -> pl.DataFrame:
    """Sets `live_extension` on local prompts that began while the extension was installed.

    A bundle keeps the mark.
    """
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
    """Gives the state `LIVE` to the prompts that began while the live extension was installed.

    This applies only where reading back cannot tell whether they were traced.
    """
    spans = with_live_extension(spans, stays)
    if spans["live_extension"].any():
        told = _SHARES_LIVE_IDS & col("trace_id").is_in(read)
        spans = _turned_live(
            spans, (col("live_extension").fill_null(False) & ~told).any().over(_PROMPT)
        )
    if spans.select(in_state(State.LIVE).any()).item():
        nothing_below = (table.is_root | in_state(State.LIVE, State.HELD)).all()
        spans = _turned_live(spans, nothing_below.over("trace_id"))
    return spans


def _turned_live(spans: pl.DataFrame, which: pl.Expr) -> pl.DataFrame:
    live = _becomes(State.LIVE, which & in_state(State.DUE))
    return spans.with_columns(state=pl.coalesce(live, "state"))
