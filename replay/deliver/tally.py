"""Counts each family's spans by fate, over the rounds of an upload."""

from collections import Counter
from collections.abc import Mapping

import polars as pl

from replay.deliver.account import Account
from replay.deliver.ledger import Complete
from replay.deliver.outgoing import Outgoing
from replay.deliver.plan import Fate, is_fate


class Tally:
    def __init__(self) -> None:
        #: As each family was first planned.
        self.counts: dict[int, Counter[str]] = {}
        #: How many of each family's spans are still to send.
        self.remaining: Counter[int] = Counter()
        self._may_change: set[int] = set()
        self._in_doubt = 0

    def planned(self, batch: Outgoing, spans: pl.DataFrame, unread: list[str]) -> None:
        due = is_fate(Fate.SEND)
        per_family = spans.group_by("family").agg(
            *(is_fate(fate).sum().alias(fate.value) for fate in Fate),
            pl.sum("changed"),
            unchecked=(due & pl.col("trace_id").is_in(unread)).sum(),
            sessions=pl.col("trace_id").n_unique(),
        )
        counted = {row.pop("family"): row for row in per_family.iter_rows(named=True)}
        self._in_doubt += spans.select((due & pl.col("blind")).sum()).item()
        self._may_change |= batch.out_of_range
        for family in batch.families:
            counts = Counter(counted.get(family, {}) | {"excluded": batch.excluded.get(family, 0)})
            self.counts.setdefault(family, counts)
            self.remaining[family] = counts[Fate.SEND]
            if counts[Fate.HELD] or (unread and counts[Fate.LIVE]):
                self._may_change.add(family)

    def delivered(self, done: Mapping[int, int]) -> None:
        self.remaining.subtract(done)

    def is_finished(self, family: int) -> bool:
        return family in self.counts and not self.remaining[family]

    def complete(self) -> dict[int, Complete]:
        """The families that a later run need not look at, as long as their files stay the same."""
        return {
            family: Complete(
                sessions=counts["sessions"],
                spans=counts[Fate.THERE] + counts[Fate.SEND],
                live=counts[Fate.LIVE],
                set_aside=counts[Fate.SET_ASIDE],
                excluded=counts["excluded"],
            )
            for family, counts in self.counts.items()
            if self.is_finished(family) and family not in self._may_change
        }

    def entered_in(self, account: Account) -> Account:
        total: Counter[str] = Counter()
        for counts in self.counts.values():
            total.update(counts)
        unsent = 0 if account.dry_run else self.remaining.total()
        return account._replace(
            sessions=total["sessions"],
            sent=total[Fate.SEND] - unsent - account.rejected,
            already_there=total[Fate.THERE],
            held_back=total[Fate.HELD],
            traced_live=total[Fate.LIVE],
            newly_live=total[Fate.LIVE],
            rejected_earlier=total[Fate.SET_ASIDE],
            changed=total["changed"],
            in_doubt=self._in_doubt,
            unchecked=total["unchecked"],
            unsent=unsent,
            excluded_sessions=total["excluded"],
        )
