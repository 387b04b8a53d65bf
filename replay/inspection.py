"""Checks bundles, and tells what they hold, who sent them, and who has stopped."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from datetime import date, timedelta
from typing import NamedTuple

import polars as pl

from replay.agents.folders import Places
from replay.errors import Unreadable, cause
from replay.formats.bundle import PART_SPANS, Bundle, Manifest
from replay.otlp.fields import Field, fields_of
from replay.runtime.watcher import Watcher
from replay.sources.discovery import Listing
from replay.sources.files import is_bundle, open_source
from replay.teams.attribution import Where

DAY = timedelta(1)


class Checked(NamedTuple):
    path: str
    manifest: Manifest


class Sender(NamedTuple):
    user: str | None
    #: All are None for someone in the people file who has sent nothing.
    last_export: date | None = None
    first_day: date | None = None
    last_day: date | None = None
    days_covered: int = 0
    #: The first and last day of each stretch between those that no bundle covers whole.
    gaps: tuple[tuple[date, date], ...] = ()
    #: The replay version of the latest export. None if the bundle does not say, and its days are
    #: then those of its spans.
    version: str | None = None
    bundles: int = 0
    overdue: bool = False


class Inspection(NamedTuple):
    bundles: list[Checked]
    senders: list[Sender]
    fields: list[Field]
    problems: list[str]

    def judged(
        self, people: Collection[str] | None, silent_since: date | None, where: Where
    ) -> "Inspection":
        """Marks overdue senders, adds the `people` who sent nothing, and filters by `where`.

        A sender is overdue with no export on or after `silent_since`. If `people` is given, only
        they can be.
        """
        known = {(sender.user or "").casefold() for sender in self.senders}
        senders = [*self.senders, *(Sender(user) for user in people or () if user not in known)]

        def is_overdue(sender: Sender) -> bool:
            is_expected = people is None or (sender.user or "").casefold() in people
            return is_expected and (sender.last_export or date.min) < (silent_since or date.min)

        senders.sort(key=lambda sender: (sender.last_export or date.min, sender.user or ""))
        picked = (sender for sender in senders if where.keeps_session({"user": sender.user}))
        return self._replace(senders=[s._replace(overdue=is_overdue(s)) for s in picked])


class _Delivery(NamedTuple):
    """The days that one bundle covers for one user."""

    exported: date
    first_day: date
    last_day: date
    version: str | None
    #: It was asked for all days up to its last.
    is_from_the_start: bool = False

    @property
    def last_whole_day(self) -> date:
        """The last day that the bundle covers in full, which the day of its export is not."""
        return min(self.last_day, self.exported - DAY) if self.version else self.last_day


def inspect(paths: list[str], list_fields: bool, watcher: Watcher) -> Inspection:
    listing = Listing(Places(paths), any_name=True, skip="")
    checked, problems = list[Checked](), listing.problems
    deliveries: dict[str | None, list[_Delivery]] = defaultdict(list)

    def parts() -> Iterator[pl.DataFrame]:
        with watcher.stage("Checking", len(listing.stamps)) as advance:
            for path in sorted(listing.stamps):
                try:
                    yield from _checked_parts(path, path in paths, checked, deliveries)
                except (Unreadable, OSError) as error:
                    problems.append(f"{path}: {cause(error)}")
                advance(1)

    fields = fields_of(_in_batches(part for part in parts() if list_fields), {})
    senders = [_sender(user, own) for user, own in deliveries.items()]
    return Inspection(checked, senders, fields, problems)


def _checked_parts(
    path: str, is_named: bool, checked: list[Checked], deliveries: dict[str | None, list[_Delivery]]
) -> Iterator[pl.DataFrame]:
    """Yields a bundle's parts, and then adds it to `checked` and `deliveries`.

    So only a bundle that is whole counts for its sender. A file that is no bundle is skipped unless
    the user named it, as a folder may hold other files too.
    """
    with open_source(path) as file:
        bundle = Bundle(file) if is_named or is_bundle(file, path.lower()) else None
        if not (bundle and (manifest := bundle.manifest)):
            if is_named:
                raise Unreadable("not a replay bundle")
            return
        extents = []
        for part in bundle.parts():
            extents.append(part.group_by("user").agg(pl.min("start"), pl.max("end")))
            yield part
    checked.append(Checked(path, manifest))
    for user, delivery in _deliveries_of(manifest, extents):
        deliveries[user].append(delivery)


def _deliveries_of(
    manifest: Manifest, extents: list[pl.DataFrame]
) -> Iterator[tuple[str | None, _Delivery]]:
    """Yields each user in a bundle, with the days that it covers for them.

    For an old bundle, or one that passes on others' sessions, the days come from the spans alone.
    """
    days = (
        pl.from_epoch(pl.min("start"), "ms").dt.date(),
        pl.from_epoch(pl.max("end"), "ms").dt.date(),
    )
    rows = pl.concat(extents).group_by("user").agg(days).rows() if extents else []
    active = {user: (first, last) for user, first, last in rows}
    if (export := manifest.export) and (export.user or active.keys() <= {None}):
        first_day = export.first_day or min(active.get(export.user, ()), default=export.last_day)
        stated = export.day, min(first_day, export.last_day), export.last_day, export.version
        yield export.user, _Delivery(*stated, is_from_the_start=not export.first_day)
        active.pop(export.user, None)
    yield from (
        (user, _Delivery(last, first, last, None)) for user, (first, last) in active.items()
    )


def _sender(user: str | None, deliveries: list[_Delivery]) -> Sender:
    first, last = min(d.first_day for d in deliveries), max(d.last_day for d in deliveries)
    stretches = (
        (first if d.is_from_the_start else d.first_day, d.last_whole_day) for d in deliveries
    )
    gaps, next_day = [], first
    for begins, ends in sorted(stretches):
        if begins > next_day:
            gaps.append((next_day, begins - DAY))
        next_day = max(next_day, begins, min(ends, last) + DAY)
    covered = (last - first).days + 1 - sum((end - begin).days + 1 for begin, end in gaps)
    latest = max(deliveries, key=lambda delivery: (delivery.exported, delivery.version or ""))
    return Sender(
        user,
        last_export=latest.exported,
        first_day=first,
        last_day=last,
        days_covered=covered,
        gaps=tuple(gaps),
        version=latest.version,
        bundles=len(deliveries),
    )


def _in_batches(parts: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Joins small parts into batches of at least `PART_SPANS` spans, except for the last.

    Listing attributes costs about the same for a small part as for a full one.
    """
    waiting, spans = [], 0
    for part in parts:
        waiting.append(part)
        if (spans := spans + part.height) >= PART_SPANS:
            yield pl.concat(waiting, rechunk=True)
            waiting, spans = [], 0
    if waiting:
        yield pl.concat(waiting, rechunk=True)
