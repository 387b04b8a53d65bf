"""Turns the names that a user typed into the exact values to keep."""

import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from replay.config import Config
from replay.errors import UsageError
from replay.job import Job
from replay.rollup.cache import cached_facts

FILTER_KEYS = ("session", "project", "model", "provider", "tool", "purpose")
#: Keeps the rows whose key has one of the values.
Filters = Mapping[str, Sequence[str]]


def resolve_filters(job: Job, typed: Mapping[str, str | Sequence[str]]) -> Filters:
    exact = {"agent": [job.selection.agent]} if job.selection.agent else {}
    for key, names in typed.items():
        if key not in FILTER_KEYS:
            raise UsageError(f"unknown filter {key!r}. Accepted: {', '.join(FILTER_KEYS)}")
        with cached_facts(job, by_tool=key == "tool") as db:
            values = db.execute(f"SELECT DISTINCT {key} FROM facts WHERE {key} NOT NULL").fetchall()
        wanted = [names] if isinstance(names, str) else names
        exact[key] = [v for (v,) in values if any(matches(job.config, key, v, n) for n in wanted)]
    return exact


def matches(config: Config, key: str, value: str, name: str) -> bool:
    if key == "project" and name.startswith((".", "~")):
        name = os.path.abspath(config.expanded(name))
    if key == "session":
        return value.startswith(name)
    folder = value.replace("\\", "/").rpartition("/")[2] if key == "project" else value
    return name.rstrip("/") in (value, folder) or fnmatchcase(value, name)
