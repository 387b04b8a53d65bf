"""replay for Python callers. The commands do their work through these functions too.

Each takes PATHs, or none for the agents' usual folders, and the `Options` by keyword.
Functions that return a frame raise `ReplayError` if a file could not be read, since a frame has
no place to say so.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from replay.config import Config
from replay.errors import ReplayError
from replay.job import AnyPath, Job, Options, start
from replay.rollup.filters import resolve_filters
from replay.rollup.prices import Prices
from replay.rollup.usage import parse_keys, usage

if TYPE_CHECKING:
    import polars as pl

    from replay.deliver.account import Account
    from replay.deliver.export import Export
    from replay.deliver.verify import Verification

__all__ = [
    *("sessions", "spans", "rollup", "errors", "upload", "verify", "export"),
    *("Config", "Options", "ReplayError", "TryLater", "UsageError"),
]
Where = Mapping[str, str | Sequence[str]] | None


def rollup(
    *paths: AnyPath,
    by: str | Sequence[str] = "day",
    where: Where = None,
    prices: AnyPath | None = None,
    **options: Unpack[Options],
) -> "pl.DataFrame":
    """The rows of `replay report`. `where` is as in `{"model": "acme-*"}`."""
    keys, table = parse_keys(by), Prices(Path(prices)) if prices else None
    with _reading_all(paths, options) as job:
        return usage(job, keys, resolve_filters(job, where or {}), table).frame()


def sessions(*paths: AnyPath, **options: Unpack[Options]) -> "pl.DataFrame":
    """A row of totals for each session."""
    return rollup(*paths, by=("session", "agent", "project", "user"), **options)


def errors(*paths: AnyPath, where: Where = None, **options: Unpack[Options]) -> "pl.DataFrame":
    """The rows of `replay report --errors`, told apart by `section`."""
    from replay.rollup.health import health

    with _reading_all(paths, options) as job:
        return health(job, resolve_filters(job, where or {})).frame()


def spans(*paths: AnyPath, **options: Unpack[Options]) -> "pl.DataFrame":
    """Every span that an upload would send if all were final, held in memory at once."""
    import polars as pl

    from replay.deliver.outgoing import outgoing
    from replay.spans import SCHEMA, in_order

    with _reading_all(paths, options) as job:
        batches = outgoing(job, job.families(), None, "Rebuilding")
        frames = [
            part.select(SCHEMA.names()) for batch in batches for part in in_order(batch.spans)
        ]
    return pl.concat([pl.DataFrame(schema=SCHEMA), *frames])


def upload(
    *paths: AnyPath,
    to: str = "futureagi",
    destination: str | None = None,
    dry_run: bool = False,
    list_fields: bool = False,
    settle: float = 15,
    retry_for: float = 600,
    resend: bool = False,
    include_live: bool = False,
    same_account: bool = False,
    **options: Unpack[Options],
) -> "Account":
    """Sends what the destination lacks. Check the account's `exit_code` and `problems`."""
    from replay.deliver import upload as uploading
    from replay.deliver.destination import destination_of

    target = destination_of(options.setdefault("config", Config()), to, destination)
    if not dry_run:
        target.require_complete()
    terms = uploading.Terms(
        settle, retry_for, include_live, same_account, resend, dry_run, list_fields
    )
    with start(paths, options) as job:
        return uploading.upload(job, target, terms)


def verify(
    *paths: AnyPath,
    repair: bool = False,
    destination: str | None = None,
    settle: float = 15,
    retry_for: float = 600,
    include_live: bool = False,
    same_account: bool = False,
    **options: Unpack[Options],
) -> "Verification":
    """Asks Future AGI what it has stored, and with `repair` sends what is missing."""
    from replay.deliver import verify as verifying
    from replay.deliver.destination import destination_of
    from replay.deliver.upload import Terms

    target = destination_of(options.setdefault("config", Config()), name=destination)
    verifying.require_readable(target)
    terms = Terms(settle, retry_for, include_live, same_account)
    with start(paths, options) as job:
        return verifying.verify(job, target, terms, repair)


def export(
    *paths: AnyPath,
    output: AnyPath,
    otlp_json: bool = False,
    settle: float = 15,
    **options: Unpack[Options],
) -> "Export":
    """Writes a bundle, or OTLP's file format, to a path or a URL."""
    from replay.deliver import export as exporting

    with start(paths, options) as job:
        job.check_output(os.fspath(output))
        return exporting.export(job, os.fspath(output), otlp_json, settle)


@contextmanager
def _reading_all(paths: Sequence[AnyPath], options: Options) -> Iterator[Job]:
    with start(paths, options) as job:
        if problems := job.store.intake.problems:
            raise ReplayError("\n".join(problems))
        yield job
