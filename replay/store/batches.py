"""Loads whole families out of the parts, in batches of bounded size."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from replay.model import events, spans
from replay.model.columns import FLAG, TEXT, WHOLE, Columns, filled_out, typed
from replay.model.versions import EVENTS_WITH_CHECKED_TOOLS
from replay.privacy.names import safe_tool
from replay.sources.content import ContentPolicy
from replay.store.catalog import Catalog, Member
from replay.store.packing import unpack
from replay.store.parts import Parts

BATCH_EVENTS = 140_000
#: Whole spans, with ids, take about this many times the memory that summing them does.
SPAN_WEIGHT = 4
#: Content makes an event about this many times larger.
CONTENT_WEIGHT = 2
COPIES = typed(WHOLE, "copy family rules") | {"shows": FLAG}

#: Parquet data, and the copies wanted from it.
Extract = tuple[bytes, list[int]]


class Batch(NamedTuple):
    """Some whole families, as Parquet data that can be sent to a worker as it is."""

    families: list[int]
    event_parts: list[Extract]
    bundle_parts: list[Extract]
    #: Each copy's `family`, the `rules` that read it, and whether it `shows` its content.
    copies: pl.DataFrame
    #: Of today's redaction rules. Content that was `redacted_by` any others is left out.
    signature: str

    def events(self) -> pl.DataFrame | None:
        return self._load(self.event_parts, events.COLUMNS, events.CONTENT_COLUMNS)

    def bundled_spans(self) -> pl.DataFrame | None:
        return self._load(self.bundle_parts, {}, spans.CONTENT_COLUMNS)

    def _load(
        self, parts: list[Extract], columns: Columns, content: tuple[str, ...]
    ) -> pl.DataFrame | None:
        if not parts:
            return None
        rows = filled_out(unpack(parts), {"redacted_by": TEXT})
        shown = pl.col("copy").is_in(self.copies.filter("shows")["copy"].implode())
        shown &= pl.col("redacted_by") == self.signature
        rows = rows.with_columns(pl.when(shown).then(name) for name in content if name in rows)
        rows = rows.drop("redacted_by")
        if "tool" in rows and (self.copies["rules"] < EVENTS_WITH_CHECKED_TOOLS).any():
            rows = rows.with_columns(safe_tool)
        return filled_out(rows, columns)


def batches(
    catalog: Catalog, parts: Parts, families: list[int], policy: ContentPolicy, whole_spans: bool
) -> Iterator[Batch]:
    members = defaultdict(list)
    for member in catalog.members(families):
        shows = bool(member.has_content) and policy.allows(member.form)
        members[member.family].append(member._replace(has_content=shows))
    group: list[Member] = []
    size = 0
    for family in families:
        group += members[family]
        for member in members[family]:
            weight = SPAN_WEIGHT if whole_spans or member.form == "bundle" else 1
            size += member.rows * weight * (CONTENT_WEIGHT if member.has_content else 1)
        if size >= BATCH_EVENTS or family == families[-1]:
            yield _loaded(parts, group, policy.signature)
            group, size = [], 0


def _loaded(parts: Parts, group: list[Member], signature: str) -> Batch:
    def extracts(of_bundles: bool) -> list[Extract]:
        wanted = defaultdict(list)
        for member in group:
            if (member.form == "bundle") == of_bundles:
                wanted[member.part].append(member.copy)
        return [(parts.read(name), copies) for name, copies in wanted.items()]

    copies = [(m.copy, m.family, m.rules, m.has_content) for m in group]
    return Batch(
        families=list(dict.fromkeys(member.family for member in group)),
        event_parts=extracts(of_bundles=False),
        bundle_parts=extracts(of_bundles=True),
        copies=pl.DataFrame(copies, COPIES, orient="row"),
        signature=signature,
    )
