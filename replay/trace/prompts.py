"""Cuts a session's messages into prompts and turns."""

import polars as pl

from replay.agents import AGENTS
from replay.model.columns import looked_up, of_row
from replay.model.spans import agent_is
from replay.trace.tools import TURN, is_unfinished

is_reply = pl.col("is_reply")
is_input = ~is_reply
_begins_session = (pl.col("session") != pl.col("session").shift()).fill_null(True)


def timeline(steps: pl.DataFrame, tools: pl.DataFrame, sessions: pl.DataFrame) -> pl.DataFrame:
    """User messages and replies in order, each with the number of its `prompt` in the batch."""
    steps = _with_outcome(steps)
    steps = _with_tool_facts(steps, tools, sessions)
    return steps.with_columns(opens=_opens_prompt()).with_columns(prompt=pl.col("opens").cum_sum())


def _with_outcome(steps: pl.DataFrame) -> pl.DataFrame:
    """Adds `failed` and `aborted`, and keeps the error only of a step that failed.

    Cancelling is no error, also where old Pi wrote it as one.
    """
    stop = pl.col("stop_reason")
    aborted = stop.eq_missing("aborted") | pl.col("error_kind").eq_missing("aborted")
    failed = stop.eq_missing("error") & ~aborted
    return steps.with_columns(
        aborted=aborted,
        failed=failed,
        error_kind=pl.when(failed).then("error_kind"),
        error=pl.when(failed).then("error"),
    )


def _with_tool_facts(
    steps: pl.DataFrame, tools: pl.DataFrame, sessions: pl.DataFrame
) -> pl.DataFrame:
    closers = {agent.name: agent.closing_tool for agent in AGENTS.values()}
    closer = sessions.select(pl.col("agent").replace_strict(closers, return_dtype=pl.String))
    closes = pl.col("tool") == of_row(closer, "agent", "session")
    facts = (
        tools.with_columns(closes=closes, open=is_unfinished & (pl.col("suffix") == ""))
        .group_by(TURN)
        .agg(
            tools_end=pl.col("end").max(),
            tools_start=pl.col("start").max(),
            tools_written=pl.col("answer_written").max(),
            unanswered=pl.col("open").max(),
            closed_by_tool=pl.col("closes").max(),
        )
    )
    steps = looked_up(steps, facts, TURN)
    stopped = pl.col("failed") | pl.col("aborted")
    return steps.with_columns(
        # A user message can share its stamp with a reply, but has no tools.
        *(pl.when(is_reply).then(name) for name in ("tools_end", "tools_start", "tools_written")),
        unanswered=(is_reply & pl.col("unanswered") & ~stopped).fill_null(False),
        closed_by_tool=(is_reply & pl.col("closed_by_tool")).fill_null(False),
        agent=of_row(sessions, "agent", "session"),
    )


def _before(value: pl.Expr) -> pl.Expr:
    """The previous step's value of a flag. False on the first row."""
    return value.shift().fill_null(False)


#: The agent's loop asks the model again after tool calls, whatever the stop reason, and a pause.
_goes_on = pl.col("stop_reason").eq_missing("toolUse") | (
    ((pl.col("tool_count") > 0) | pl.col("paused")) & ~(pl.col("failed") | pl.col("aborted"))
).fill_null(False)
#: The agent had nothing more to do after this step.
is_finished = is_reply & (~_goes_on | pl.col("closed_by_tool"))


def _opens_prompt() -> pl.Expr:
    by_rule = pl.when(is_input).then(_input_opens_prompt()).otherwise(_reply_opens_prompt())
    return _begins_session | pl.coalesce("opens", by_rule)


def _input_opens_prompt() -> pl.Expr:
    """Whether a user message opens a prompt: yes, unless typed while the agent was at work."""
    sent = pl.col("at")
    reply_written = pl.when(is_reply).then(pl.max_horizontal("written", "tools_written"))
    queued = (sent < reply_written.forward_fill().over("session")).fill_null(False)
    sent_together = _before(is_input) & (sent <= sent.shift())
    busy = _before(is_input | ~(is_finished | pl.col("unanswered")))
    joins = pl.col("steering").fill_null(False) | queued | sent_together
    joins |= agent_is(lambda agent: agent.input_joins_busy_prompt) & busy
    return _before(pl.col("exited")) | ~joins


def _reply_opens_prompt() -> pl.Expr:
    """Whether a reply opens a prompt with no user text, after the one before has ended."""
    ended = is_finished | pl.col("exited").fill_null(False)
    cued = pl.col("cued").is_not_null() & _before(ended)
    bare = agent_is(lambda agent: agent.bare_reply_opens_prompt)
    bare &= _before(is_reply & ~_goes_on)
    return (cued | bare) & ~_before(pl.col("retried"))


def with_turns(steps: pl.DataFrame) -> pl.DataFrame:
    """Adds each step's times and numbers. For a reply they are its turn's."""
    chat_end = pl.max_horizontal(pl.coalesce("ended", "written"), "at")
    asked = pl.when(_before(is_input) & ~pl.col("opens")).then(pl.col("written").shift())
    start = pl.min_horizontal(pl.coalesce("started", asked), "at")
    exit_time = pl.when("unanswered").then("run_ended")
    end = pl.max_horizontal(
        chat_end, "written", "tools_end", "tools_start", "tools_written", "turn_ended", exit_time
    )
    prompt = pl.col("prompt")
    return steps.with_columns(
        chat_end=chat_end,
        start=pl.when(is_reply).then(start),
        end=pl.when(is_reply).then(end).otherwise("written"),
        prompt_index=(prompt - _at_latest(_begins_session, prompt) + 1).cast(pl.Int64),
        turn_seq=_replies_since(_begins_session),
        # The agents count from 0 again at each retry.
        turn_index=_replies_since(pl.col("opens") | _before(pl.col("failed"))) - 1,
    )


def _at_latest(mark: pl.Expr, value: pl.Expr) -> pl.Expr:
    return pl.when(mark).then(value).forward_fill()


def _replies_since(mark: pl.Expr) -> pl.Expr:
    replies = is_reply.cast(pl.Int64)
    return replies.cum_sum() - _at_latest(mark, replies.cum_sum() - replies)


def prompts_of(steps: pl.DataFrame) -> pl.DataFrame:
    """A row for each prompt, in order. `steps` has been through `with_turns`."""
    late = is_input & agent_is(lambda agent: agent.writes_input_late)
    began = pl.when(late).then("at").otherwise(pl.coalesce("cued", "written"))
    openers = (
        steps.lazy()
        .filter("opens")
        .select(
            *("prompt", "session", "prompt_index", "stamp", "occurrence", "local_branch"),
            opener=pl.when(is_reply).then(pl.lit("reply")).otherwise(pl.lit("user")),
            began=pl.coalesce("run_started", began),
            input=pl.when(is_input).then("text"),
            first_input_bytes=pl.when(is_input).then("size"),
        )
    )
    closers = (
        steps.lazy()
        .filter(pl.col("opens").shift(-1, fill_value=True))
        .select(
            "run_ended",
            "settled",
            finished=is_finished,
            # A last error that was to be retried: the wait for the retry was cancelled.
            cancelled=pl.col("cancelled") | (pl.col("failed") & pl.col("retried")),
            incomplete=is_input | pl.col("unanswered") | pl.col("cut_off"),
        )
    )
    inputs = steps.lazy().select("prompt", input_bytes=pl.when(is_input).then("size"), end="end")
    inputs = inputs.group_by("prompt").agg(pl.sum("input_bytes"), pl.max("end"))
    turns = (
        steps.lazy()
        .filter(is_reply)
        .group_by("prompt")
        .agg(
            pl.col("provider", "model").first(),
            pl.col("stop_reason", "failed", "aborted").last(),
            pl.min("start"),
            turn_count=pl.len().cast(pl.Int64),
            failures=pl.sum("failed").cast(pl.Int64),
            output=pl.col("text").last(ignore_nulls=True),
        )
    )
    return (
        pl.concat([openers, closers], how="horizontal")
        .join(inputs, on="prompt", how="left", maintain_order="left")
        .join(turns, on="prompt", how="left", maintain_order="left")
        .with_columns(pl.col("failed").fill_null(False), pl.col("turn_count").fill_null(0))
        .with_columns(
            start=pl.min_horizontal("began", "start", "end"),
            end=pl.max_horizontal("end", "run_ended"),
            aborted=(pl.col("aborted") | pl.col("cancelled")).fill_null(False),
            attempts=1 + pl.col("failures").fill_null(0) - pl.col("failed").cast(pl.Int64),
        )
        .collect(engine="in-memory")
    )
