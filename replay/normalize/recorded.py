"""What the recorder's events show of the steps between them: boundaries, times and signals."""

import polars as pl

from replay.model.columns import looked_up
from replay.normalize.timeline import is_reply, is_step, latest

col = pl.col


def _is(*events: str) -> pl.Expr:
    return col("event").is_in(events)


def _before(value: pl.Expr) -> pl.Expr:
    """The value on the previous row, as it stood when this event came."""
    return value.shift()


_begins = _is("recording") & (col("copy") != _before(col("copy"))).fill_null(True)
#: A recording begins here, or a write failed before this event, so a boundary may be missing.
_follows_a_gap = _begins | (col("seq") != _before(col("seq")) + 1)


def with_recorded_facts(steps: pl.DataFrame, signals: pl.DataFrame) -> pl.DataFrame:
    failures = steps.filter(stop_reason="error")["line"]
    signals = _with_runs(signals).with_columns(
        # The agent has reported the end of a prompt, as Pi does since 0.80.
        settles=latest(_begins | _is("agent_settled"), ~_begins),
        after_failure=col("step").is_in(failures.implode()),
    )
    for facts in (_lead_ups(signals), _aftermaths(signals), _turn_ends(signals)):
        steps = looked_up(steps, facts, "line")
    steps = steps.with_columns(
        ended=pl.when("is_reply").then(pl.coalesce("ended", "seen")),
        # Old Pi writes a cancelled call as an error.
        error_kind=pl.when(col("signalled") & col("error_kind").is_not_null())
        .then(pl.lit("aborted"))
        .otherwise("error_kind"),
        opens=pl.when(_merely_goes_on).then(False).otherwise("opens"),
        run_ended=pl.coalesce("run_ended", "run_seen_ending"),
        exited=pl.coalesce("exited", "shut_down"),
    )
    return _with_first_prompt_whole(steps, signals)


#: A reply that nothing asked for, and that follows no known end of a prompt.
_merely_goes_on = (
    col("seen").is_not_null()
    & col("is_reply")
    & (col("position") > 0)
    & col("cued").is_null()
    & col("opens").is_null()
)


def _with_runs(signals: pl.DataFrame) -> pl.DataFrame:
    """Adds `runs`: how many agent runs are under way after each event.

    omp can start the next before it ends the last.
    """
    stretch = (_follows_a_gap | _is("agent_settled")).cum_sum()
    balance = _is("agent_start").cast(pl.Int32) - _is("agent_end").cast(pl.Int32)
    unseen_starts = -balance.cum_sum().cum_min().clip(upper_bound=0)
    return signals.with_columns(stretch=stretch).with_columns(
        runs=(balance.cum_sum() + unseen_starts).over("stretch")
    )


_ends_last_run = _is("agent_end") & (col("runs") == 0) & (col("position") > 0)
#: A run's end that ends the prompt, where no `agent_settled` will. A failure may yet be retried.
_ends_prompt = _ends_last_run & ~(col("settles") | col("will_continue") | col("after_failure"))


def _opens_prompt() -> pl.Expr:
    """Whether a message after this event opens a prompt. Null leaves it to the rules for files."""
    at_rest = _is("session_start", "session_switch", "session_branch", "agent_settled")
    at_rest |= _ends_prompt
    retrying = latest(_begins | is_step | _is("auto_retry_start"), _is("auto_retry_start"))
    turning_point = at_rest | is_step | _follows_a_gap
    opens = latest(turning_point, at_rest)
    new_run = _is("agent_start") & ~col("settles") & ~retrying
    # The start of a run may have gone unseen.
    goes_on = latest(turning_point | new_run, is_step & (col("runs") > 0))
    return pl.when(opens).then(True).when(goes_on).then(False)


def _since_last(consumer: pl.Expr, event: pl.Expr) -> pl.Expr:
    """The time of the latest such event, unless an earlier consumer has taken it."""
    return _before(latest(_begins | consumer | event, pl.when(event).then("time").otherwise(0)))


def _lead_ups(signals: pl.DataFrame) -> pl.DataFrame:
    return signals.select(
        "line",
        "local_branch",
        seen="time",
        signalled="signal_aborted",
        opens=pl.when(~_follows_a_gap).then(_before(_opens_prompt())),
        run_started=_since_last(is_step, _is("agent_start")).replace(0, None),
        started=pl.when(is_reply).then(_since_last(is_reply, _is("turn_start")).replace(0, None)),
    )


def _aftermaths(signals: pl.DataFrame) -> pl.DataFrame:
    """For each step, whether a run ended, settled, was cancelled or shut down before the next."""
    shuts_down = _is("session_shutdown")
    cut_off = shuts_down & (col("runs") > 0)
    settles = _is("agent_settled") | shuts_down
    cancels = (_ends_last_run & col("signal_aborted")) | (_is("agent_settled") & col("aborted"))
    facts = signals.filter(settles | _ends_last_run).select(
        line="step",
        run_seen_ending=pl.when(_ends_last_run | cut_off).then("time"),
        settled=pl.when(settles | _ends_prompt).then(True),
        cancelled=pl.when(cancels).then(True),
        shut_down=pl.when(shuts_down).then(True),
        cut_off=pl.when(cut_off).then(True),
    )
    return facts.group_by("line").agg(pl.all().last(ignore_nulls=True))


def _turn_ends(signals: pl.DataFrame) -> pl.DataFrame:
    ends = signals.filter(_is("turn_end")).select(line="reply", turn_ended="time")
    return ends.unique("line", keep="last")


def _with_first_prompt_whole(steps: pl.DataFrame, signals: pl.DataFrame) -> pl.DataFrame:
    """Makes one prompt of all the steps before a recording's first `agent_settled`.

    Only that event shows that they were one.
    """
    firsts = signals.filter(_is("agent_settled")).group_by("copy").agg(last=pl.min("step"))
    return (
        looked_up(steps, firsts, "copy")
        .with_columns(
            opens=pl.when(col("line") <= col("last"), col("position") > 0)
            .then(False)
            .otherwise("opens"),
            settled=pl.when(col("line") < col("last")).then(None).otherwise("settled"),
        )
        .drop("last")
    )


def summary_starts(signals: pl.DataFrame) -> pl.DataFrame:
    """When the call behind a compaction or a branch summary began, which no entry says."""
    written = _is("session_compact", "session_tree") & (col("type") != "event")
    asked = _is("session_before_compact", "session_before_tree")
    started = pl.when(written).then(_since_last(written, asked).replace(0, None))
    return signals.select("line", started=started).drop_nulls()
