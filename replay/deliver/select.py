"""Picks the sessions that may leave the machine. Upload, verify and export all go through here."""

import os
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import polars as pl

from replay.job import Job
from replay.model import spans as table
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
    exclude: list[str]
    user: str | None
    gate: Callable[[str], str] | None


def outgoing(job: Job, families: list[int], settle: float, title: str) -> Iterator[Outgoing]:
    selection, config = job.selection, job.config
    # `shop/*` is meant to cover `shop` too.
    exclude = [config.expanded(re.sub(r"(/\*+)+/?$", "/", f)) for f in config.exclude]
    exclude += [os.path.realpath(folder) for folder in exclude if os.path.isabs(folder)]
    rules = _Rules(
        selection.start, selection.end, selection.agent, exclude, job.user, job.policy.gate
    )
    horizon = Horizon.at(job.began, settle)
    for done, batch in job.over_spans(partial(_pick, rules), families, horizon, title):
        yield batch._replace(families=done)


def _pick(rules: _Rules, rebuilt: pl.LazyFrame) -> Outgoing:
    spans = rebuilt.collect(engine="in-memory")
    sessions = spans.select(
        "trace_id", "family", "agent", "folders", "linked_trace_id", "end"
    ).rechunk()
    sessions = sessions.group_by("trace_id").agg(
        pl.col("family", "agent", "folders").first(),
        pl.col("linked_trace_id").max(),
        last_activity=pl.max("end"),
    )
    sessions = sessions.with_columns(
        in_range=pl.col("last_activity").is_between(rules.start, rules.end, "left"),
        excluded=_is_excluded(sessions, rules.exclude),
    ).filter(pl.col("agent") == rules.agent if rules.agent else True)
    picked = sessions.filter("in_range", ~pl.col("excluded"))["trace_id"]
    spans = spans.filter(pl.col("trace_id").is_in(picked.implode()))
    spans = spans.with_columns(pl.col("user").fill_null(pl.lit(rules.user, pl.String)))
    return Outgoing(
        [],
        table.gated(spans, rules.gate),
        set(sessions.filter(~pl.col("in_range"))["family"]),
        dict(sessions.filter("excluded").group_by("family").len().iter_rows()),
    )


def _is_excluded(sessions: pl.DataFrame, folders: list[str]) -> pl.Series:
    """A subagent may work in a folder of its own, and stays home with its parent."""
    rows = sessions.select("trace_id", "linked_trace_id", "folders").rows() if folders else []
    excluded = {
        trace
        for trace, _, cwds in rows
        if cwds is not None and any(_is_within(cwd, folders) for cwd in cwds.split("\0"))
    }
    while children := {trace for trace, parent, _ in rows if parent in excluded} - excluded:
        excluded |= children
    return sessions["trace_id"].is_in(list(excluded))


def _is_within(cwd: str, folders: list[str]) -> bool:
    """A folder that is not known might be any."""

    def plain(path: str) -> str:  # Windows and macOS do not tell capitals apart
        return path.replace("\\", "/").rstrip("/").casefold() + "/"

    return any(
        not cwd or plain(cwd).startswith(folder) or fnmatchcase(plain(cwd), f"{folder}*")
        for folder in map(plain, folders)
    )
