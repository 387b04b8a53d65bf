"""The columns of the cached facts. Each row sums up some spans of one session and quarter hour."""

from datetime import date, timedelta
from typing import Any

from replay.keys import COUNTS
from replay.model.tokens import TOKENS

Row = dict[str, Any]
#: Every zone's days begin on a quarter hour, so sums this fine serve any `--tz`.
QUARTER_MS = 15 * 60_000
#: `parent` is the trace id of a subagent's parent.
OF_SESSION = ("family", "session", "cwd", "agent", "user", "repo", "labels", "parent")
#: `priced` tells calls with a cost from those recorded as free.
DIMENSIONS = (
    *("trace_id", "quarter", "branch", "model", "provider", "response_model", "purpose", "priced"),
)
SUMS = (*COUNTS, *TOKENS, "cache_write_1h_tokens", "picodollars", "read_picodollars")
#: Details multiply the rows, so they have a cache of their own, made on request.
DETAIL_DIMENSIONS = (
    *("prompt_index", "tool", "error_kind", "failed", "aborted", "miss", "loops", "recovers"),
)
DETAIL_SUMS = (
    *("recovered", "lost_ms"),
    *("missed_tokens", "missed_picodollars", "missed_unrated", "missed_unpriced"),
)
#: Milliseconds, with commas between.
DETAIL_LISTS = ("latencies", "ttfts")


def columns(in_detail: bool) -> tuple[str, ...]:
    details = (*DETAIL_DIMENSIONS, *DETAIL_SUMS, *DETAIL_LISTS) if in_detail else ()
    return (*OF_SESSION, *DIMENSIONS, *SUMS, "last_activity", *details)


def periods_of(day: date) -> dict[str, str]:
    """The names of a day, its week and its month. A week is named by its Monday."""
    return {"day": str(day), "week": str(day - timedelta(day.weekday())), "month": str(day)[:7]}
