"""Picks the sessions that may leave the machine. Upload, verify and export all go through here."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import polars as pl

from replay.job import Job
from replay.privacy.exclusion import Exclusion
from replay.privacy.gate import Gate
from replay.privacy.names import gated
from replay.trace.finality import Horizon


class Outgoing(NamedTuple):
    families: list[int]
    #: Whole sessions, in no order. Only the `final` spans may be sent.
    spans: pl.DataFrame
    #: The families with a session that `--since` or `--until` left out.
    out_of_range: set[int]
    #: How many of each family's sessions the config file keeps home.
    excluded: dict[int, int]


class _Rules(NamedTuple):
    start: int
    end: int
    agent: str | None
    exclusion: Exclusion
    user: str | None
    gate: Gate
    with_content: bool


def outgoing(job: Job, families: list[int], settle: float, title: str) -> Iterator[Outgoing]:
    start, end, agent = job.selection[:3]
    gate = Gate(job.config.redact, job.config.keys)
    rules = _Rules(start, end, agent, job.exclusion, job.user, gate, bool(job.policy.forms))
    horizon = Horizon.at(job.began, settle)
    for done, batch in job.over_spans(partial(_pick, rules), families, horizon, title):
        yield batch._replace(families=done)


def _pick(rules: _Rules, rebuilt: pl.LazyFrame) -> Outgoing:
    spans = rebuilt.collect(engine="in-memory")
    sessions = spans.select("trace_id", "family", "agent", "folders", "end").rechunk()
    sessions = sessions.group_by("trace_id").agg(
        pl.col("family", "agent", "folders").first(),
        last_activity=pl.max("end"),
    )
    folders = sessions["folders"].unique() if rules.exclusion else ()
    held_back = list(filter(rules.exclusion.holds_back, folders))
    sessions = sessions.with_columns(
        in_range=pl.col("last_activity").is_between(rules.start, rules.end, "left"),
        excluded=pl.col("folders").is_in(held_back).fill_null(False),
    ).filter(pl.col("agent") == rules.agent if rules.agent else True)
    picked = sessions.filter("in_range", ~pl.col("excluded"))["trace_id"]
    spans = spans.filter(pl.col("trace_id").is_in(picked.implode()))
    spans = spans.with_columns(pl.col("user").fill_null(pl.lit(rules.user, pl.String)))
    return Outgoing(
        [],
        gated(spans, rules.gate, rules.with_content),
        set(sessions.filter(~pl.col("in_range"))["family"]),
        dict(sessions.filter("excluded").group_by("family").len().iter_rows()),
    )
