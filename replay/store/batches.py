"""Loads whole families out of the parts, in batches of bounded size."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, NoReturn

import polars as pl

from replay.model import events, spans
from replay.model.columns import FLAG, TEXT, WHOLE, Columns, compacted, filled_out, typed
from replay.model.versions import EVENTS_WITH_CHECKED_TOOLS
from replay.privacy.names import safe_tool
from replay.sources.content import ContentPolicy
from replay.store.catalog import Catalog, Member
from replay.store.packing import unpack
from replay.store.parts import DamagedPart, Parts

#: The weight of a batch, or of a slice of one. An event that is only to be summed weighs 1.
BATCH_EVENTS = 105_000
#: Whole spans, with ids, take about this many times the memory that summing them does.
SPAN_WEIGHT = 3
#: Content makes an event about this many times larger.
CONTENT_WEIGHT = 3
COPIES = typed(WHOLE, "copy family rules") | {"shows": FLAG}


class Extract(NamedTuple):
    """Some copies in a part. It is read when it is needed, or when it is sent to a worker."""

    read: Callable[[], bytes]
    copies: list[int]
    weight: int = 0

    def __reduce__(self) -> tuple[object, ...]:
        read: Callable[[], bytes]
        try:
            read = partial(bytes, self.read())
        except DamagedPart as damage:  # raised from here, it would look like a fault of pickling
            read = partial(_fail, damage)
        return Extract, (read, self.copies, self.weight)


def _fail(error: Exception) -> NoReturn:
    raise error


class Batch(NamedTuple):
    """Some whole families. Their rows come in slices, and each copy is whole in one of those."""

    families: list[int]
    event_parts: list[Extract]
    bundle_parts: list[Extract]
    #: In the columns of `COPIES`: the `rules` that read each, and whether it `shows` its content.
    copies: pl.DataFrame
    #: Of today's redaction rules. Content that was `redacted_by` any others is left out.
    signature: str

    def events(self) -> Iterable[pl.DataFrame]:
        load = partial(self._load, events.COLUMNS, events.CONTENT_COLUMNS)
        return _sliced(self.event_parts, load)

    def bundled_spans(self) -> Iterable[pl.DataFrame]:
        load = partial(self._load, {"exported": WHOLE}, spans.CONTENT_COLUMNS)
        return _sliced(self.bundle_parts, load)

    def _load(
        self, columns: Columns, content: tuple[str, ...], parts: list[Extract]
    ) -> pl.DataFrame:
        rows = compacted(unpack((part.read(), part.copies) for part in parts))
        rows = filled_out(rows, {"redacted_by": TEXT})
        shown = pl.col("copy").is_in(self.copies.filter("shows")["copy"].implode())
        shown &= pl.col("redacted_by") == self.signature
        rows = rows.with_columns(pl.when(shown).then(name) for name in content if name in rows)
        if "tool" in rows and (self.copies["rules"] < EVENTS_WITH_CHECKED_TOOLS).any():
            rows = rows.with_columns(safe_tool)
        return filled_out(rows.drop("redacted_by"), columns)


class _Slices:
    """Loads one slice at a time, and again each time that it is gone through."""

    def __init__(self, parts: list[Extract], load: Callable[[list[Extract]], pl.DataFrame]) -> None:
        self._parts, self._load = parts, load

    def __iter__(self) -> Iterator[pl.DataFrame]:
        first = weight = 0
        for end, part in enumerate(self._parts, 1):
            if (weight := weight + part.weight) >= BATCH_EVENTS or end == len(self._parts):
                yield self._load(self._parts[first:end])
                first, weight = end, 0


def _sliced(
    parts: list[Extract], load: Callable[[list[Extract]], pl.DataFrame]
) -> Iterable[pl.DataFrame]:
    """The parts' rows: none, one slice as is usual, or several for a family of many copies."""
    if len(parts) > 1 and sum(part.weight for part in parts) > 2 * BATCH_EVENTS:
        return _Slices(parts, load)
    return [load(parts)] if parts else []


def batches(
    catalog: Catalog, parts: Parts, families: list[int], policy: ContentPolicy, whole_spans: bool
) -> Iterator[Batch]:
    """Groups the families in their order. Of a session's copies, only the largest adds weight."""

    def weight(member: Member) -> int:
        each = SPAN_WEIGHT if whole_spans or member.form == "bundle" else 1
        return member.rows * each * (CONTENT_WEIGHT if member.has_content else 1)

    def extracts(members: Iterable[Member]) -> list[Extract]:
        wanted = defaultdict(list)
        for member in members:
            wanted[member.part].append(member)
        return [
            Extract(partial(parts.read, name), [m.copy for m in own], sum(map(weight, own)))
            for name, own in wanted.items()
        ]

    by_family = defaultdict(list)
    for member in catalog.members(families):
        shows = bool(member.has_content) and policy.allows(member.form)
        by_family[member.family].append(member._replace(has_content=shows))
    group: list[Member] = []
    size = 0
    for family in families:
        group += by_family[family]
        size += sum({m.trace_id: weight(m) for m in sorted(by_family[family], key=weight)}.values())
        if size >= BATCH_EVENTS or family == families[-1]:
            copies = [(m.copy, m.family, m.rules, m.has_content) for m in group]
            yield Batch(
                families=list(dict.fromkeys(member.family for member in group)),
                event_parts=extracts(m for m in group if m.form != "bundle"),
                bundle_parts=extracts(m for m in group if m.form == "bundle"),
                copies=pl.DataFrame(copies, COPIES, orient="row"),
                signature=policy.signature,
            )
            group, size = [], 0
