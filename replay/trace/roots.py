"""The session span, which sums up the spans below it."""

import polars as pl

from replay.model import spans as table


def roots_of(
    sessions: pl.DataFrame,
    prompts: pl.DataFrame,
    calls: pl.DataFrame,
    tools: pl.DataFrame,
    unmetered: pl.DataFrame,
) -> pl.DataFrame:
    """A root span for each session, with the totals of the spans below it.

    Only final spans count, so a root tells of nothing that has not gone out.
    """
    of_prompts = (
        prompts.lazy()
        .filter("final")
        .group_by("session")
        .agg(
            pl.sum("turn_count"),
            pl.max("failed"),
            prompt_count=pl.len(),
            prompts_start=pl.min("start"),
            prompts_end=pl.max("end"),
            input=pl.col("input").first(ignore_nulls=True),
            output=pl.col("output").last(ignore_nulls=True),
            local_branch=pl.col("local_branch").first(ignore_nulls=True),
        )
    )
    of_calls = (
        calls.lazy()
        .filter("final")
        .with_columns(inputs=table.input_tokens, price=table.picodollars.cast(pl.Int128))
        .group_by("session")
        .agg(
            chat_count=pl.len(),
            session_input_tokens=pl.sum("inputs"),
            session_output_tokens=pl.sum("output_tokens"),
            # Parsed, because how Polars rounds a division depends on the column's length.
            session_cost=pl.format("{}e-12", pl.sum("price")).cast(pl.Float64),
            calls_start=pl.min("start"),
            calls_end=pl.max("end"),
        )
    )
    of_tools = (
        tools.lazy()
        .filter("final")
        .group_by("session")
        .agg(tool_count=pl.len(), tool_error_count=pl.sum("failed"))
    )
    of_unmetered = unmetered.lazy().group_by("session").agg(unmetered_times=pl.col("stamp").sort())
    parent = pl.when("subagent").then("parent")
    roots = sessions.lazy().with_columns(
        linked_trace_id=pl.col("trace_id").gather(parent),
        parent_session_id=pl.col("session_id").gather(parent),
    )
    for summary in (of_prompts, of_calls, of_tools, of_unmetered):
        roots = roots.join(summary, on="session", how="left", maintain_order="left")
    counts = pl.col("^.*_count$", "session_input_tokens", "session_output_tokens")
    return (
        roots.with_columns(
            counts.fill_null(0),
            start=pl.min_horizontal("header", "prompts_start", "calls_start"),
            end=pl.max_horizontal("prompts_end", "calls_end"),
        )
        .filter(table.coverage > 0)
        .with_columns(pl.col("failed").fill_null(False), final=True)
        .collect(engine="in-memory")
    )
