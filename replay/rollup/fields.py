"""The names in a usage report."""

from datetime import date, timedelta
from typing import Any

from replay.keys import COUNTS
from replay.model.tokens import TOKENS

Row = dict[str, Any]
#: Every zone's days begin on a quarter hour, so sums this fine serve any `--tz`.
QUARTER_MS = 15 * 60_000
#: The columns of a row of facts. `priced` tells calls with a cost from those recorded as free.
DIMENSIONS = (
    *("family", "trace_id", "session", "cwd", "agent", "user", "repo", "labels"),
    *("quarter", "branch", "model", "provider", "purpose", "tool", "priced"),
)
MEASURES = (*COUNTS, *TOKENS, "picodollars", "last_activity")


def periods_of(day: date) -> dict[str, str]:
    """A week is named by its Monday."""
    return {"day": str(day), "week": str(day - timedelta(day.weekday())), "month": str(day)[:7]}
