"""The families that an upload covers, and how many spans of each are in which state."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from replay import __version__
from replay.deliver.destination import Destination
from replay.deliver.ledger import Complete, State
from replay.deliver.live import Stay, live_stays
from replay.deliver.result import UploadResult
from replay.job import Job

if TYPE_CHECKING:
    import polars as pl


class Progress:
    def __init__(self, job: Job, destination: Destination) -> None:
        self._job, self._destination, self._ledger = job, destination, destination.ledger
        self._families = job.covered()
        #: None where live tracing is of no concern.
        self.stays: list[Stay] | None = None
        if destination.backend.has_live_extension and not destination.options.include_live:
            self.stays = live_stays(job.config, job.store.working_directories())
        picked = job.selection.agent, job.where.names, job.exclusion
        selection = picked, self.stays, destination.reads_back
        #: A hash of all that decides which of a family's spans are due, the clock aside.
        self._signature = hashlib.sha256(repr((__version__, selection)).encode()).hexdigest()[:16]
        #: For each family that this run has looked at: `plan.counts`, kept up to date.
        self._counts: dict[int, Counter[str]] = {}
        self._may_change: set[int] = set()

    def unfinished(self) -> list[int]:
        complete = self._complete_earlier()
        return [
            family.id
            for family in self._families
            if family.id not in complete and not self._is_finished(family.id)
        ]

    def planned(self, counts: Mapping[int, Counter[str]], out_of_range: Iterable[int]) -> None:
        self._counts |= counts
        self._may_change.update(out_of_range)

    def moved(self, moved: "pl.DataFrame", state: State) -> None:
        """Counts these due spans as now in `state`. Accepted spans count as stored."""
        for family, spans in moved["family"].value_counts().iter_rows():
            if counts := self._counts.get(family):
                counts.update({State.DUE: -spans, state: spans})
                counts["sent_now"] += spans * (state == State.STORED)

    def save(self) -> None:
        """Notes the families that a later run need not look at while their files stay the same."""
        complete = {
            family: Complete(
                sessions=counts["sessions"],
                spans=counts[State.STORED],
                live=counts[State.LIVE],
                rejected=counts[State.REJECTED],
                excluded=counts["excluded"],
            )
            for family, counts in self._counts.items()
            if self._is_finished(family) and not (counts[State.HELD] or family in self._may_change)
        }
        self._ledger.mark_complete(self._signature, self._families, complete)

    def result(self) -> UploadResult:
        """Builds the upload's result, without the counts that only the sender knows."""
        seen: Counter[str] = Counter()
        for counts in self._counts.values():
            seen.update(counts)
        earlier = self._complete_earlier().values()
        unseen = Complete._make(map(sum, zip(Complete(0, 0, 0, 0, 0), *earlier, strict=True)))
        dry_run = self._destination.options.dry_run
        set_aside = self._ledger.spans_in(State.SET_ASIDE)
        return UploadResult(
            str(self._destination.backend),
            dry_run,
            self._job.intake,
            sessions=seen["sessions"] + unseen.sessions,
            sent=seen[State.DUE if dry_run else "sent_now"],
            already_there=seen[State.STORED] - seen["sent_now"] + unseen.spans,
            held_back=seen[State.HELD],
            traced_live=seen[State.LIVE] + unseen.live,
            newly_live=seen[State.LIVE],
            rejected_earlier=seen[State.REJECTED] + unseen.rejected,
            changed=seen["changed"],
            in_doubt=max(seen[State.DOUBT], self._ledger.spans_in(State.DOUBT)) + set_aside,
            set_aside=set_aside,
            unchecked=seen["unread"],
            unsent=0 if dry_run else seen[State.DUE] + seen[State.DOUBT],
            elsewhere=seen["elsewhere"],
            large_traces=seen["large"],
            excluded_sessions=seen["excluded"] + unseen.excluded,
            read_back=self._destination.reads_back,
            url=self._destination.page,
            warnings=self._destination.warnings,
        )

    def _is_finished(self, family: int) -> bool:
        counts = self._counts.get(family)
        return counts is not None and not (counts[State.DUE] or counts[State.DOUBT])

    def _complete_earlier(self) -> dict[int, Complete]:
        known = {} if self._destination.options.resend else self._ledger.complete(self._signature)
        unseen = (family.id for family in self._families if family.id not in self._counts)
        return {family: known[family] for family in unseen if family in known}
