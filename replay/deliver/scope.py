"""The families that an upload covers, and which of them need no look."""

import hashlib

from replay import __version__
from replay.deliver.destination import Destination
from replay.deliver.ledger import Complete, Ledger
from replay.deliver.live import Stay, live_stays
from replay.deliver.terms import Terms
from replay.job import Job


class Scope:
    def __init__(self, job: Job, destination: Destination, ledger: Ledger, terms: Terms) -> None:
        self.job, self.destination, self.ledger, self.terms = job, destination, ledger, terms
        self.families = job.covered()
        #: None where live tracing is of no concern.
        self.stays: list[Stay] | None = None
        if destination.is_future_agi and not terms.include_live:
            self.stays = live_stays(job.config, job.store.working_directories())
        conditions = __version__, job.selection.agent, job.config.exclude, self.stays
        #: All that decides which of a family's spans are due, the clock aside.
        self.signature = hashlib.sha256(repr(conditions).encode()).hexdigest()[:16]

    def complete(self) -> dict[int, Complete]:
        known = {} if self.terms.resend else self.ledger.complete(self.signature)
        return {family.id: known[family.id] for family in self.families if family.id in known}
