"""Loads whole families out of the parts, in batches of bounded size."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from replay import events, spans
from replay.store.catalog import Catalog
from replay.store.content import ContentPolicy

BATCH_EVENTS = 60_000
#: Content makes an event about this many times larger.
CONTENT_WEIGHT = 6
_COPIES = {"copy": pl.Int64, "family": pl.Int64, "shows": pl.Boolean}


class Batch(NamedTuple):
    """Parquet data with the copies wanted from it. It can travel to a worker as it is."""

    families: list[int]
    event_parts: list[bytes]
    bundle_parts: list[bytes]
    #: Each copy's `family`, and whether it `shows` its content.
    copies: pl.DataFrame

    def events(self) -> pl.DataFrame | None:
        return self._load(self.event_parts, events.CONTENT_COLUMNS)

    def bundled_spans(self) -> pl.DataFrame | None:
        return self._load(self.bundle_parts, spans.CONTENT_COLUMNS)

    def _load(self, parts: list[bytes], content: tuple[str, ...]) -> pl.DataFrame | None:
        if not parts:
            return None
        showing = self.copies.filter("shows")["copy"]
        shown = pl.col("copy").is_in(showing.implode())
        rows = pl.scan_parquet(parts).filter(pl.col("copy").is_in(self.copies["copy"].implode()))
        return rows.with_columns(
            (pl.when(shown).then(name) if len(showing) else pl.lit(None, pl.String)).alias(name)
            for name in content
        ).collect()


class _Member(NamedTuple):
    family: int
    copy: int
    part: str
    is_bundle: bool
    shows: bool
    rows: int


def batches(catalog: Catalog, families: list[int], policy: ContentPolicy) -> Iterator[Batch]:
    members = defaultdict(list)
    for family, copy, part, form, has_content, rows in catalog.db.execute(
        "SELECT family, id, part, form, has_content, rows FROM copies"
        " WHERE family IN (SELECT value FROM json_each(?))",
        [json.dumps(families)],
    ):
        shows = bool(has_content) and policy.allows(form)
        members[family].append(_Member(family, copy, part, form == "bundle", shows, rows))
    group: list[_Member] = []
    size = 0
    for family in families:
        group += members[family]
        size += sum(m.rows * (CONTENT_WEIGHT if m.shows else 1) for m in members[family])
        if size >= BATCH_EVENTS or family == families[-1]:
            yield _loaded(catalog, group)
            group, size = [], 0


def _loaded(catalog: Catalog, group: list[_Member]) -> Batch:
    parts = {member.part: member.is_bundle for member in group}
    return Batch(
        list(dict.fromkeys(member.family for member in group)),
        [catalog.read_part(part) for part, is_bundle in parts.items() if not is_bundle],
        [catalog.read_part(part) for part, is_bundle in parts.items() if is_bundle],
        pl.DataFrame([(m.copy, m.family, m.shows) for m in group], _COPIES, orient="row"),
    )
