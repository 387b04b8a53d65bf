"""The error report: what fails, how often, what that costs, and how slow things are."""

from functools import partial
from typing import NamedTuple

import polars as pl

from replay.job import Job
from replay.keys import COUNTS
from replay.model import spans as table
from replay.rollup.facts import with_dimensions
from replay.rollup.fields import Row
from replay.rollup.filters import Filters

WORST_SESSIONS = 10
col = pl.col

_KEYS = ("session", "trace_id", "project", "model", "tool", "error_kind")
_duration = col("end") - col("start")
_is_error = col("provider_errors") | col("tool_errors")
_SUMMED = {
    **{name: col(name) for name in COUNTS},
    "recovered": col("provider_errors") & col("succeeds_later"),
    "lost_ms": _duration * _is_error,
    "lost_picodollars": col("picodollars") * col("provider_errors"),
    "aborted_picodollars": col("picodollars") * col("aborts"),
    "input_tokens": table.input_tokens,
    "cache_read_tokens": col("cache_read_tokens"),
}


class Health(NamedTuple):
    total: Row
    models: list[Row]
    tools: list[Row]
    error_kinds: list[Row]
    #: Those with the most failures.
    sessions: list[Row]
    timezone: str

    @property
    def rows(self) -> list[Row]:
        """All sections in one table."""
        sections = {"total": [self.total], "model": self.models, "tool": self.tools}
        sections |= {"error_kind": self.error_kinds, "session": self.sessions}
        return [{"section": name, **row} for name, rows in sections.items() for row in rows]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(field for row in self.rows for field in row))

    def frame(self) -> pl.DataFrame:
        return pl.DataFrame(self.rows, infer_schema_length=None)


def health(job: Job, where: Filters) -> Health:
    work = partial(_measure, job.selection.start, job.selection.end, dict(where))
    sums, times = work(pl.LazyFrame(schema=table.FULL_SCHEMA))
    for _, (more_sums, more_times) in job.over_spans(work, with_ids=False):
        sums = sums.vstack(more_sums)
        times = times.vstack(more_times).group_by(pl.exclude("count")).agg(pl.sum("count"))

    def summed(rows: pl.DataFrame, *keys: str) -> pl.DataFrame:
        totals = (
            rows.group_by(keys).agg(pl.sum(*_SUMMED)) if keys else rows.select(pl.sum(*_SUMMED))
        )
        return totals.with_columns(**_derived()).sort(
            "errors", *keys, descending=[True] + [False] * len(keys)
        )

    def with_times(rows: pl.DataFrame, key: str, **measures: str) -> pl.DataFrame:
        for prefix, measure in measures.items():
            found = _percentiles(times.filter(measure=measure).rename({"name": key}), key, prefix)
            rows = rows.join(found, on=key, how="left", maintain_order="left")
        return rows

    lost = "lost_seconds", "lost_cost"
    calls = "model_calls", "provider_errors", "provider_error_rate", "recovered", "aborts"
    runs = "tool_calls", "tool_errors", "tool_error_rate"
    models = summed(sums, "model").filter(col("model_calls") > 0)
    models = models.select("model", *calls, *lost, "cache_hit_rate")
    tools = summed(sums.filter(col("tool_calls") > 0), "tool").select("tool", *runs, lost[0])
    kinds = summed(sums.filter(col("provider_errors") > 0), "error_kind")
    sessions = summed(sums, "session", "trace_id", "project").filter(col("errors") > 0)
    sessions = sessions.sort("failed_prompts", descending=True, maintain_order=True)
    failures = "failed_prompts", "provider_errors", "tool_errors"
    total = summed(sums).select(
        "prompts", "failed_prompts", *calls, *runs, *lost, "aborted_cost", "cache_hit_rate"
    )
    return Health(
        total.row(0, named=True),
        with_times(models, "model", latency="model", ttft="ttft").to_dicts(),
        with_times(tools, "tool", latency="tool").to_dicts(),
        kinds.select("error_kind", "provider_errors", "recovered", *lost).to_dicts(),
        sessions.select(*_KEYS[:3], *failures, *lost).head(WORST_SESSIONS).to_dicts(),
        job.selection.zone_name,
    )


def _derived() -> dict[str, pl.Expr]:
    def share(part: str, whole: str) -> pl.Expr:
        return (col(part) / col(whole)).fill_nan(None)

    return {
        "errors": col("provider_errors") + col("tool_errors"),
        "provider_error_rate": share("provider_errors", "model_calls"),
        "tool_error_rate": share("tool_errors", "tool_calls"),
        "cache_hit_rate": share("cache_read_tokens", "input_tokens"),
        "lost_seconds": col("lost_ms") / 1000,
        "lost_cost": col("lost_picodollars") / 1e12,
        "aborted_cost": col("aborted_picodollars") / 1e12,
    }


def _measure(
    start: int, end: int, where: Filters, spans: pl.LazyFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Sums, and how often each duration occurs. Both add up across batches."""
    succeeded = col("model_calls") & ~col("failed") & ~col("aborted")
    last_success = pl.when(succeeded).then("start").max().over("trace_id", "prompt_index")
    rows = (
        with_dimensions(spans.filter(~col("kind").is_in(["session", "turn"])))
        .with_columns(succeeds_later=(last_success > col("start")).fill_null(False))
        .with_columns(project=pl.coalesce(col("cwd").replace("", None), "repo"))
        .filter(col("start").is_between(start, end, "left"))
        .filter(
            True,
            *(
                col(key).is_in(list(values)).fill_null("" in values)
                for key, values in where.items()
            ),
        )
    )
    ran = col("tool_calls") & ~col("incomplete")
    measured = rows.select(
        *_KEYS,
        **_SUMMED,
        model_ms=pl.when(succeeded).then(_duration),
        ttft_ms=pl.when(succeeded).then("ttft_ms"),
        tool_ms=pl.when(ran).then(_duration),
    ).collect()
    times = pl.concat(
        measured.select(measure=pl.lit(measure), name=key, ms=f"{measure}_ms")
        .drop_nulls("ms")
        .group_by(pl.all())
        .agg(count=pl.len().cast(pl.Int64))
        for measure, key in (("model", "model"), ("ttft", "model"), ("tool", "tool"))
    )
    return measured.group_by(_KEYS).agg(pl.sum(*_SUMMED)), times


def _percentiles(times: pl.DataFrame, key: str, prefix: str) -> pl.DataFrame:
    """Nearest rank."""

    def percentile(rank: int) -> pl.Expr:
        reached = col("count").cum_sum() * 100 >= col("count").sum() * rank
        return col("ms").filter(reached).first().alias(f"{prefix}_p{rank}_ms")

    return times.sort("ms").group_by(key).agg(percentile(50), percentile(95))
