"""Picks the sessions that may leave the machine. Upload, verify and export all go through here."""

import json
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import polars as pl

from replay.job import Job
from replay.model import spans as table
from replay.model.columns import FLAG, TEXT, looked_up, typed
from replay.privacy.exclusion import Exclusion
from replay.privacy.gate import Gate
from replay.privacy.names import gated
from replay.teams.attribution import Attribution, SessionFacts, Where
from replay.trace.finality import Horizon


class Outgoing(NamedTuple):
    families: list[int]
    #: Whole sessions, in no order. Only the `final` spans may be sent.
    spans: pl.DataFrame
    #: The families with a session that `--since`, `--until` or `--where` left out.
    out_of_range: set[int]
    #: How many of each family's sessions the config file keeps home.
    excluded: dict[int, int]


class _Rules(NamedTuple):
    start: int
    end: int
    agent: str | None
    where: Where
    exclusion: Exclusion
    attribution: Attribution
    share: list[str]
    gate: Gate
    with_content: bool


def outgoing(job: Job, families: list[int], settle: float, title: str) -> Iterator[Outgoing]:
    config, gate = job.config, Gate.of(job.config)
    rules = _Rules(
        start=job.selection.start,
        end=job.selection.end,
        agent=job.selection.agent,
        where=job.where,
        exclusion=job.exclusion,
        attribution=job.attribution,
        share=config.share,
        gate=gate,
        with_content=bool(job.policy.forms),
    )
    horizon = Horizon.at(job.began, settle)
    for done, batch in job.over_spans(partial(_pick, rules), families, horizon, title):
        yield batch._replace(families=done)


def _pick(rules: _Rules, rebuilt: pl.LazyFrame) -> Outgoing:
    spans = rebuilt.collect(engine="in-memory")
    stated = "family", "agent", "folders", "cwd", "user", "repo", "labels"
    sessions = spans.group_by("trace_id").agg(
        pl.col(stated).first(), session=pl.first("session_id"), last_activity=pl.max("end")
    )
    sessions = _attributed(sessions, rules)
    folders = sessions["folders"].unique() if rules.exclusion else ()
    held_back = list(filter(rules.exclusion.holds_back, folders))
    is_asked = pl.col("is_asked") & _worked_on_branch(spans, rules.where)
    sessions = sessions.with_columns(
        in_range=is_asked & pl.col("last_activity").is_between(rules.start, rules.end, "left"),
        excluded=is_asked & pl.col("folders").is_in(held_back).fill_null(False),
    ).filter(pl.col("agent") == rules.agent if rules.agent else True)
    picked = sessions.filter("in_range", ~pl.col("excluded"))
    spans = spans.filter(pl.col("trace_id").is_in(picked["trace_id"].implode()))
    if told := [name for name in ("user", "repo", "labels") if picked[name].count()]:
        spans = looked_up(spans.drop(told), picked.select("trace_id", *told), "trace_id")
    if "branch" in rules.share:
        spans = spans.with_columns(table.known_branch)
    return Outgoing(
        [],
        gated(spans, rules.gate, rules.with_content),
        set(sessions.filter(~pl.col("in_range"))["family"]),
        dict(sessions.filter("excluded").group_by("family").len().iter_rows()),
    )


def _attributed(sessions: pl.DataFrame, rules: _Rules) -> pl.DataFrame:
    """Adds `is_asked` (it passes `--where`), and the user, repo and labels that may be sent.

    Those that came in a bundle have left their machine already.
    """
    rows = []
    for facts in map(SessionFacts._make, sessions.select(SessionFacts._fields).iter_rows()):
        keys, labels = rules.attribution.keys(facts), rules.attribution.labels(facts)
        repo = keys["repo"] if "repo" in rules.share else facts.repo
        as_text = json.dumps(labels, sort_keys=True, ensure_ascii=False) if labels else None
        rows.append((keys["user"], repo, as_text, rules.where.keeps_session(keys)))
    schema = typed(TEXT, "user repo labels") | {"is_asked": FLAG}
    return sessions.with_columns(*pl.DataFrame(rows, schema, orient="row"))


def _worked_on_branch(spans: pl.DataFrame, where: Where) -> pl.Expr:
    if "branch" not in where.names:
        return pl.lit(True)
    pairs = spans.select("trace_id", table.known_branch).unique().iter_rows()
    return pl.col("trace_id").is_in([trace for trace, name in pairs if where.keeps("branch", name)])
