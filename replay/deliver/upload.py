"""The upload job. With nothing new it ends here, before anything heavy is imported."""

import hashlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import NamedTuple

from replay import __version__, disk
from replay.deliver.account import Account
from replay.deliver.destination import Destination
from replay.deliver.ledger import Ledger, State
from replay.deliver.live import Stay, live_stays
from replay.job import Job


class Terms(NamedTuple):
    """How to upload. The names are the command line's."""

    settle: float
    retry_for: float
    include_live: bool
    same_account: bool
    resend: bool = False
    dry_run: bool = False
    list_fields: bool = False


class Progress:
    """The families that a job covers, and which of them the ledger has as complete."""

    def __init__(self, job: Job, destination: Destination, ledger: Ledger, terms: Terms) -> None:
        self.ledger = ledger
        self.stays: list[Stay] = []
        if destination.is_future_agi:
            stays = live_stays(job.store.config, job.store.working_directories())
            self.stays = [] if terms.include_live else stays
        #: All that decides which of a family's spans are due, the clock aside.
        conditions = job.selection.agent, job.store.config.exclude, terms.include_live, self.stays
        self.signature = hashlib.sha256(repr((__version__, conditions)).encode()).hexdigest()[:16]
        self.families = [family for family in job.store.families() if job.may_hold(family.last)]

    def complete(self) -> dict[int, list[int]]:
        known = self.ledger.complete(self.signature)
        return {family.id: known[family.id] for family in self.families if family.id in known}


def upload(job: Job, destination: Destination, terms: Terms) -> Account:
    account = Account(repr(destination), terms.dry_run, job.store.intake)
    file = destination.ledger_file(job.store.config)
    with closing(Ledger(file)) as ledger:
        progress = Progress(job, destination, ledger, terms)
        complete = progress.complete()
        unsettled = not terms.dry_run and (
            ledger.requests(State.DOUBT, *([State.UNCHECKED] if destination.read_url else []))
            or ledger.knows_other_credentials(destination.headers)
        )
        if terms.resend or unsettled or len(complete) < len(progress.families):
            from replay.deliver.run import Run

            with nullcontext() if terms.dry_run else exclusive(ledger):
                return Run(job, destination, progress, terms).upload(account)
    return closed(account, complete)


@contextmanager
def exclusive(ledger: Ledger) -> Iterator[None]:
    disk.private_folder(ledger.file.parent)
    with disk.locked(ledger.file.with_suffix(".lock"), 0, "this destination"):
        ledger.create()
        yield


def closed(account: Account, complete: dict[int, list[int]]) -> Account:
    """Adds the families that needed no look, and settles the exit code."""
    sessions, spans, live, set_aside, excluded = map(
        sum, zip([0] * 5, *complete.values(), strict=True)
    )
    needs_a_person = account.intake.problems or account.rejected
    return account._replace(
        sessions=account.sessions + sessions,
        already_there=account.already_there + spans,
        traced_live=account.traced_live + live,
        rejected_earlier=account.rejected_earlier + set_aside,
        excluded_sessions=account.excluded_sessions + excluded,
        exit_code=1 if needs_a_person else account.exit_code or int(bool(account.problems)),
    )
