"""Which prompts can no longer change."""

from typing import NamedTuple

import polars as pl

MID_WORK_MINUTES = 24 * 60


class Horizon(NamedTuple):
    """The cut-off times: a session has gone quiet if its last activity is before them."""

    after_reply: int
    mid_work: int

    @classmethod
    def at(cls, now: float, settle_minutes: float) -> "Horizon | None":
        """The horizon at `now`. With no settle time it is None, which makes everything final."""
        waits = settle_minutes, max(settle_minutes, MID_WORK_MINUTES)
        return cls(*(round((now - wait * 60) * 1000) for wait in waits)) if settle_minutes else None


def is_final(horizon: Horizon | None) -> pl.Expr:
    """Whether each prompt can no longer change.

    The prompts must be in order, each with its session's `last_activity`.
    """
    if horizon is None:
        return pl.lit(True)
    followed = (pl.col("session") == pl.col("session").shift(-1)).fill_null(False)
    quiet_since = pl.when("finished").then(horizon.after_reply).otherwise(horizon.mid_work)
    return followed | pl.col("settled").fill_null(False) | (pl.col("last_activity") <= quiet_since)
