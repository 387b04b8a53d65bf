"""When each tool call ran."""

import polars as pl

from replay.model.columns import looked_up

#: Tools carry the key of their reply.
TURN = ["session", "stamp", "occurrence"]

_answered, _duration = pl.col("answered"), pl.col("duration")
is_unfinished = pl.col("failed").is_null()


def timed_tools(tools: pl.DataFrame) -> pl.DataFrame:
    """Adds `start`, `end` and `estimated`. An unfinished call has no end yet."""
    is_nested = pl.col("suffix") != ""
    top = _timed(_with_batch_facts(tools.filter(~is_nested)))
    nested = tools.filter(is_nested)
    return pl.concat([top, _timed_nested(nested, top)], how="diagonal") if nested.height else top


def _with_batch_facts(tools: pl.DataFrame) -> pl.DataFrame:
    """Adds whether a reply's tool calls ran in `parallel`, and their `batch_start`.

    Pi stamps all results of a parallel batch when its slowest call ends.
    """
    overlaps = _answered - _duration < _answered.shift() - 1
    # A reply's calls stand together, so each call after the first has its siblings just above it.
    several = tools.select(*TURN, "position", "answered", "duration").filter(
        (pl.col("position") > 0) | (pl.col("position").shift(-1) > 0)
    )
    batches = (
        several.with_columns(overlaps=overlaps & (pl.col("position") > 0))
        .group_by(TURN)
        .agg(
            parallel=pl.col("overlaps").any() | _duration.is_null().all(),
            batch_start=_answered.min() - _duration.max(),
        )
    )
    return looked_up(tools, batches, TURN)


def _timed(tools: pl.DataFrame) -> pl.DataFrame:
    in_parallel = pl.when("parallel").then(pl.col("batch_start") + _duration)
    end = pl.coalesce("ended", in_parallel, _answered)
    start = pl.coalesce("started", end - _duration, "written")
    return tools.with_columns(
        # A rejected call's result can be older than the mark of its start.
        start=pl.max_horizontal(pl.min_horizontal(start, end), "at"),
        end=pl.when(end.is_not_null()).then(pl.max_horizontal(end, "at")),
        estimated=end.is_null()
        | (pl.col("started").is_null() & (_duration.is_null() | pl.col("parallel"))),
    ).drop("parallel", "batch_start")


def _timed_nested(nested: pl.DataFrame, top: pl.DataFrame) -> pl.DataFrame:
    """Adds `start`, `end`, `estimated` and `parent_call_id` to nested calls.

    A file knows only how long a nested call took, so it is drawn from the outer call's start.
    """
    outer = top.select(*TURN, "position", outer_start="start", outer_call_id="call_id")
    start = pl.coalesce("started", "outer_start")
    return (
        nested.join(outer, on=[*TURN, "position"], maintain_order="left")
        .with_columns(
            start=start,
            end=pl.coalesce("ended", start + _duration),
            estimated=pl.col("started").is_null() | is_unfinished,
            parent_call_id=pl.col("outer_call_id") + pl.col("parent_suffix"),
        )
        .drop("outer_start", "outer_call_id")
    )
