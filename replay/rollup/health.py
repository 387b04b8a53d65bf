"""The error report: what fails, how often, what that costs, and how slow things are."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from replay.rollup.fields import Row
from replay.rollup.query import ALL_TOKENS, Query, count, dollars
from replay.rollup.usage import Layout, Usage, cost_fields, estimate_fields, grouped
from replay.rollup.waste import whole_calls

if TYPE_CHECKING:
    import polars as pl

WORST_SESSIONS = 10
_CALLS = "model_calls", "provider_errors", "provider_error_rate", "recovered", "aborts"
_RUNS = "tool_calls", "tool_errors", "tool_error_rate"
_LOST = "lost_seconds", "lost_cost", "lost_unpriced_tokens"
_RECOVERY = "recovery_calls", "recovery_cost", "recovery_unpriced_tokens"


class Health(NamedTuple):
    #: With rows only if keys were asked for.
    usage: Usage
    models: list[Row]
    tools: list[Row]
    error_kinds: list[Row]
    #: Those with the most failures.
    sessions: list[Row]

    @property
    def total(self) -> Row:
        return self.usage.total

    @property
    def rows(self) -> list[Row]:
        """The rows for the keys that were asked for, or else all sections in one table."""
        sections = {"total": [self.total], "model": self.models, "tool": self.tools}
        sections |= {"error_kind": self.error_kinds, "session": self.sessions}
        flat = [{"section": name, **row} for name, rows in sections.items() for row in rows]
        return self.usage.rows if self.usage.by else flat

    @property
    def columns(self) -> list[str]:
        named = (field for row in self.rows for field in row)
        return self.usage.columns if self.usage.by else [*dict.fromkeys(named)]

    def frame(self) -> "pl.DataFrame":
        import polars as pl

        if self.usage.by:
            return self.usage.frame()
        return pl.DataFrame(self.rows, infer_schema_length=None)


def error_fields(query: Query) -> dict[str, str]:
    counted = "prompts", "failed_prompts", "model_calls", "provider_errors", "recovered", "aborts"
    inputs = f"{ALL_TOKENS} - output_tokens"
    return {
        **{name: count(name) for name in (*counted, "tool_calls", "tool_errors")},
        "provider_error_rate": "TOTAL(provider_errors) / SUM(model_calls)",
        "tool_error_rate": "TOTAL(tool_errors) / SUM(tool_calls)",
        "lost_seconds": "TOTAL(lost_ms) / 1000",
        "lost_cost": dollars(query.spend, "failed"),
        "lost_unpriced_tokens": count(ALL_TOKENS, f"failed AND {query.is_unpriced}"),
        **whole_calls(query, "recovery", "recovers"),
        # A retry that fails too stands under both.
        "error_cost": dollars(query.spend, "failed OR recovers"),
        "error_unpriced_tokens": count(ALL_TOKENS, f"(failed OR recovers) AND {query.is_unpriced}"),
        "aborted_cost": dollars(query.spend, "aborted"),
        "aborted_unpriced_tokens": count(ALL_TOKENS, f"aborted AND {query.is_unpriced}"),
        "cache_hit_rate": f"TOTAL(cache_read_tokens) / SUM({inputs})",
        **cost_fields(query),
    }


def health(query: Query, layout: Layout) -> Health:
    fields, period = error_fields(query), layout.period(query.job.selection)

    def section(keys: Sequence[str], only: str, names: Sequence[str], **lists: str) -> list[Row]:
        wanted = {name: fields[name] for name in names} | estimate_fields(query)
        wanted |= {name: f"GROUP_CONCAT({column})" for name, column in lists.items()}
        rows = query.rows(wanted, keys, in_detail=True, only=only, period=period)
        for row in rows:
            for name in lists:
                row |= _percentiles(name, row.pop(name))
        return sorted(rows, key=lambda row: [-row.get("failed_prompts", 0), -_errors(row)])

    usage = grouped(query, fields, layout, in_detail=True, lead="errors")
    failures = "failed_prompts", "provider_errors", "tool_errors"
    models = section(
        ["model"],
        "tool IS NULL",
        (*_CALLS, *_LOST, "cache_hit_rate"),
        latency="latencies",
        ttft="ttfts",
    )
    return Health(
        usage if layout.by else usage._replace(rows=[]),
        [row for row in models if row["model_calls"]],
        section(["tool"], "tool_calls", (*_RUNS, _LOST[0]), latency="latencies"),
        section(["error_kind"], "failed", ("provider_errors", "recovered", *_LOST)),
        section(
            ["session", "trace_id", "project"],
            " OR ".join((*failures, "recovers")),
            (*failures, *_LOST, *_RECOVERY),
        )[: (not layout.by and layout.top) or WORST_SESSIONS],
    )


def _errors(row: Row) -> int:
    return int(row.get("provider_errors", 0) + row.get("tool_errors", 0))


def _percentiles(name: str, listed: str | None) -> Row:
    """The median and the 95th percentile of comma-separated times, by nearest rank."""
    times = sorted(json.loads(f"[{listed or ''}]"))
    ranks = {rank: -(-len(times) * rank // 100) for rank in (50, 95)}
    return {f"{name}_p{rank}_ms": times[nth - 1] if times else None for rank, nth in ranks.items()}
