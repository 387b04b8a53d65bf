"""New keys mean a rotation or another account, and only after a rotation is the ledger true."""

import time

import polars as pl

from replay.deliver import plan
from replay.deliver.link import Link
from replay.deliver.outgoing import outgoing
from replay.deliver.readback import Reader
from replay.deliver.scope import Scope
from replay.errors import ReplayError
from replay.model import spans as table


def check_credentials(scope: Scope, link: Link, may_send: bool = True) -> None:
    ledger, destination, reader = scope.ledger, scope.destination, link.reader
    if ledger.knows_other_credentials(destination.headers) and not scope.terms.same_account:
        if reader:
            reader.wait_for_storing(ledger.last_sent())
        if not (reader and (reader.finds_traces() or (may_send and _moved(scope, link, reader)))):
            if reader and reader.keys_refused:
                raise ReplayError(
                    f"{destination.address}: the keys were refused ({reader.failure})"
                )
            raise ReplayError(
                f"the credentials for {destination.address} have changed."
                " If they are for the same account, run once with --same-account."
                " If for another, give it a ledger of its own with --destination NAME"
            )
    ledger.remember_credentials(destination.headers)


def _moved(scope: Scope, link: Link, reader: Reader) -> bool:
    """Starts a new ledger if our traces are not found although reading works.

    A failing backend finds nothing either. So one root, which has no usage to double, is sent
    and read back first.
    """
    ledger, job = scope.ledger, scope.job
    if reader.failure or not ledger.stored_traces():
        return False
    batches = outgoing(job, job.families()[:20], scope.terms.settle, "Checking")
    roots = [batch.spans.filter(table.is_root) for batch in batches]
    if not any(map(len, roots)):
        return False
    kept, reading_works = ledger.start_over(), False
    try:
        link.send([plan.with_ledger_columns(pl.concat(roots).sort("start").head(1))])
        reader.wait_for_storing(time.time())
        reading_works = reader.finds_traces()
    finally:
        if not reading_works:
            ledger.go_back_to(kept)
    if reading_works:
        job.watcher.note(f"The new keys are another account's. The old ledger is now {kept}")
    return reading_works
