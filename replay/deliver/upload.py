"""The upload job. With nothing new it ends here, before anything heavy is imported."""

from contextlib import closing, nullcontext

from replay.deliver.account import Account
from replay.deliver.destination import Destination
from replay.deliver.ledger import Ledger
from replay.deliver.scope import Scope
from replay.deliver.terms import Terms
from replay.job import Job


def upload(job: Job, destination: Destination, terms: Terms) -> Account:
    account = Account(repr(destination), terms.dry_run, job.intake)
    with closing(Ledger(destination.ledger_file(job.config))) as ledger:
        scope = Scope(job, destination, ledger, terms)
        complete = scope.complete()
        has_open_questions = not terms.dry_run and (
            ledger.open_requests(readable=bool(destination.read_url))
            or ledger.knows_other_credentials(destination.headers)
        )
        if len(complete) == len(scope.families) and not has_open_questions:
            return account.concluded(complete.values())

        from replay.deliver.run import Run

        with nullcontext() if terms.dry_run else ledger.exclusive():
            return Run(scope).upload(account)
