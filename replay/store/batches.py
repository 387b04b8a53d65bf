"""Loads whole families out of the parts, in batches of bounded size."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from replay.model import events, spans
from replay.store.catalog import Catalog
from replay.store.content import ContentPolicy

BATCH_EVENTS = 100_000
#: Whole spans, with ids, take about this many times the memory that summing them does.
SPAN_WEIGHT = 4
#: Content makes an event about this many times larger.
CONTENT_WEIGHT = 2
_EVENTS = pl.Schema(events.COLUMNS)
_COPIES = {"copy": pl.Int64, "family": pl.Int64, "shows": pl.Boolean}


#: Parquet data, and the copies wanted from it. An outdated twin of one may be in another part.
Extract = tuple[bytes, list[int]]


class Batch(NamedTuple):
    """It can travel to a worker as it is."""

    families: list[int]
    event_parts: list[Extract]
    bundle_parts: list[Extract]
    #: Each copy's `family`, and whether it `shows` its content.
    copies: pl.DataFrame

    def events(self) -> pl.DataFrame | None:
        return self._load(self.event_parts, _EVENTS, events.CONTENT_COLUMNS)

    def bundled_spans(self) -> pl.DataFrame | None:
        return self._load(self.bundle_parts, spans.SCHEMA, spans.CONTENT_COLUMNS)

    def _load(
        self, parts: list[Extract], schema: pl.Schema, content: tuple[str, ...]
    ) -> pl.DataFrame | None:
        if not parts:
            return None
        shown = pl.col("copy").is_in(self.copies.filter("shows")["copy"].implode())
        rows = pl.concat(
            (pl.read_parquet(data).filter(pl.col("copy").is_in(ids)) for data, ids in parts),
            how="diagonal",
        )
        present = rows.schema
        return rows.with_columns(
            *(pl.when(shown).then(name) for name in content if name in present),
            *(
                pl.lit(None, dtype).alias(name)
                for name, dtype in schema.items()
                if name not in present
            ),
        )


class _Member(NamedTuple):
    family: int
    copy: int
    part: str
    is_bundle: bool
    shows: bool
    rows: int


def batches(
    catalog: Catalog, families: list[int], policy: ContentPolicy, whole_spans: bool
) -> Iterator[Batch]:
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
        for member in members[family]:
            weight = SPAN_WEIGHT if whole_spans or member.is_bundle else 1
            size += member.rows * weight * (CONTENT_WEIGHT if member.shows else 1)
        if size >= BATCH_EVENTS or family == families[-1]:
            yield _loaded(catalog, group)
            group, size = [], 0


def _loaded(catalog: Catalog, group: list[_Member]) -> Batch:
    def extracts(of_bundles: bool) -> list[Extract]:
        wanted = defaultdict(list)
        for member in group:
            if member.is_bundle == of_bundles:
                wanted[member.part].append(member.copy)
        return [(catalog.read_part(part), copies) for part, copies in wanted.items()]

    return Batch(
        list(dict.fromkeys(member.family for member in group)),
        extracts(of_bundles=False),
        extracts(of_bundles=True),
        pl.DataFrame([(m.copy, m.family, m.shows) for m in group], _COPIES, orient="row"),
    )
