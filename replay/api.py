"""replay for Python callers. The commands do their work through these functions too.

Each takes PATHs, or none for the agents' usual folders, and the `Options` by keyword.
Functions that return a frame raise `ReplayError` if a file could not be read, since a frame has
no place to say so.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, cast

from replay.config import Config
from replay.deliver import backends
from replay.deliver.options import (
    EXPORT_ENDINGS,
    RETRY_SECONDS,
    SET_ASIDE_CHOICES,
    SETTLE_MINUTES,
    TRACES_CHOICES,
    UploadOptions,
)
from replay.errors import ReplayError, TryLater, UsageError
from replay.job import AnyPath, ContentUse, Job, Options, start
from replay.keys import KEYS
from replay.output import check_output
from replay.rollup.cache import HEAD_START
from replay.rollup.filters import stated_users
from replay.rollup.listing import column_types
from replay.rollup.prices import Prices
from replay.rollup.query import Query
from replay.rollup.reporter import Reporter
from replay.rollup.usage import parse_keys
from replay.runtime.watcher import Watcher
from replay.selection import Selection
from replay.sources.discovery import resolved
from replay.teams.attribution import Where, require_known

if TYPE_CHECKING:
    import polars as pl

    from replay.deliver.export import Export
    from replay.deliver.result import UploadResult
    from replay.deliver.verify import Verification
    from replay.forget import Erasure
    from replay.inspection import Inspection
    from replay.rollup.tree import Tree

__all__ = [
    "Config", "Options", "ReplayError", "TryLater", "UsageError",
    "errors", "export", "forget", "inspect", "list_sessions", "reporting", "rollup", "sessions",
    "show", "spans", "upload", "verify", "waste",
]  # fmt: skip
#: As a list, or with commas between.
Keys = str | Sequence[str]


class Layout(TypedDict, total=False):
    """How a report's rows are ordered, cut and compared."""

    #: A field of the rows, or `cost`, `tokens`, `calls`, `errors` or `waste`.
    sort: str | None
    #: Keeps this many rows.
    top: int | None
    #: Adds `previous_*` fields, for the period before.
    compare: bool


class ReportOptions(Options, Layout, total=False):
    #: A price table in LiteLLM's format, for the calls that have no recorded cost.
    prices: AnyPath | None
    #: Applies that table to every call that it knows.
    reprice: bool


@contextmanager
def reporting(
    *paths: AnyPath,
    prices: AnyPath | None = None,
    reprice: bool = False,
    **options: Unpack[Options],
) -> Iterator[Reporter]:
    """Opens a `Reporter`, for several questions of one snapshot.

    `prices` and `reprice` are as in `ReportOptions`. What could not be read is in the reporter's
    `intake`, and raises nothing.
    """
    if reprice and not prices:
        raise UsageError("--reprice needs --prices FILE")
    expanded = _config_in(options).expanded
    table = Prices(Path(expanded(os.fspath(prices))), for_all=reprice) if prices else None
    with start(paths, options, head_start=HEAD_START) as job:
        _require_one_user(job, options)
        yield Reporter(job, table)


def rollup(*paths: AnyPath, by: Keys = "day", **options: Unpack[ReportOptions]) -> "pl.DataFrame":
    """The rows of `replay report`: usage and cost for each value of the keys in `by`."""
    with _whole_report(paths, options) as (reporter, layout):
        return reporter.usage(*parse_keys(by), **layout).frame()


def sessions(*paths: AnyPath, **options: Unpack[ReportOptions]) -> "pl.DataFrame":
    """A row of totals for each session, and for each subagent."""
    return rollup(*paths, by=("session", "agent", "project", "user"), **options)


def errors(*paths: AnyPath, by: Keys = (), **options: Unpack[ReportOptions]) -> "pl.DataFrame":
    """The rows of `replay report --errors`: by the keys in `by`, or else by `section`."""
    with _whole_report(paths, options) as (reporter, layout):
        return reporter.health(*parse_keys(by), **layout).frame()


def waste(*paths: AnyPath, by: Keys = (), **options: Unpack[ReportOptions]) -> "pl.DataFrame":
    """The rows of `replay report --waste`, by the keys in `by`. With none, one row of totals."""
    with _whole_report(paths, options) as (reporter, layout):
        return reporter.waste(*parse_keys(by), **layout).usage.frame()


def list_sessions(
    *paths: AnyPath, grep: str | None = None, **options: Unpack[ReportOptions]
) -> "pl.DataFrame":
    """The rows of `replay list`: one for each session, with its subagents folded in.

    `grep` keeps the sessions in which that text was said, in any letter case. Titles and matching
    lines come only `with_content`.
    """
    import polars as pl

    with _whole_report(paths, options) as (reporter, layout):
        order = layout.get("sort"), layout.get("top")
        found = reporter.listing(grep, *order, with_text=options.get("with_content", False))
    types = pl.Schema(column_types(reporter.query) | ({} if grep is None else {"match": str}))
    if not found.rows:
        return types.to_frame()
    return pl.DataFrame(found.rows, schema_overrides=types, infer_schema_length=None)


def show(session: str, *paths: AnyPath, **options: Unpack[Options]) -> "Tree":
    """The tree of one session, as `replay show` prints it.

    `session` is a unique prefix of its id, or `last`. Text comes only `with_content`.
    """
    with reporting(*paths, **options) as reporter:
        return reporter.tree(session, options.get("with_content", False))


@contextmanager
def _whole_report(
    paths: Sequence[AnyPath], options: ReportOptions
) -> Iterator[tuple[Reporter, Layout]]:
    rest: dict[str, Any] = dict(options)
    layout = cast(Layout, {key: rest.pop(key) for key in Layout.__optional_keys__ & rest.keys()})
    with reporting(*paths, **rest) as reporter:
        _require_all_read(reporter.job)
        yield reporter, layout


def spans(*paths: AnyPath, **options: Unpack[Options]) -> "pl.DataFrame":
    """Every span that an upload would send if all were final, held in memory at once."""
    import polars as pl

    from replay.deliver.select import outgoing
    from replay.model.spans import SCHEMA, in_order

    with _started(paths, options, "review") as job:
        _require_all_read(job)
        batches = outgoing(job, job.families(), 0, "Rebuilding")
        frames = [
            part.select(SCHEMA.names()) for batch in batches for part in in_order(batch.spans)
        ]
    return pl.concat([pl.DataFrame(schema=SCHEMA), *frames])


def upload(
    *paths: AnyPath,
    to: str = backends.DEFAULT,
    destination: str | None = None,
    traces: str | None = None,
    dry_run: bool = False,
    list_fields: bool = False,
    settle: float = SETTLE_MINUTES,
    retry_for: float = RETRY_SECONDS,
    resend: bool = False,
    include_live: bool = False,
    same_account: bool = False,
    read_back: bool | None = None,
    set_aside: str | None = None,
    **options: Unpack[Options],
) -> "UploadResult":
    """Sends what the destination lacks. Check the result's `exit_code` and `problems`.

    Args:
        to: The name of the backend, as `--to` takes it.
        destination: Names the ledger, in place of the backend's address and project.
        traces: `session` or `prompt`: what one trace holds. The default is the backend's.
        settle: Minutes of quiet after which a session's last prompt is final.
        retry_for: Seconds for which a temporary failure is retried.
        include_live: Also sends what Future AGI's live extension has traced.
        same_account: Says that changed keys, or a changed address, lead to the same place.
        dry_run: Counts by the ledger, and makes no request.
        list_fields: A dry run that fills the result's `fields` with every attribute.
        resend: Sends everything again, which doubles totals where deliveries add up.
        read_back: Whether to ask the backend what it has. None is as the ledger remembers.
        set_aside: `resend` or `dismiss`, for the spans that earlier runs set aside or had rejected.
    """
    from replay.deliver import upload as uploading

    backend = backends.configured(to, _config_in(options))
    if not (dry_run := dry_run or list_fields):
        backend.require_complete()
    how = UploadOptions(
        destination=destination,
        traces=_one_of("traces", traces, TRACES_CHOICES),
        settle=settle,
        retry_for=retry_for,
        include_live=include_live,
        same_account=same_account,
        read_back=read_back,
        resend=resend,
        set_aside=_one_of("set_aside", set_aside, SET_ASIDE_CHOICES),
        dry_run=dry_run,
        list_fields=list_fields,
    )
    use: ContentUse = "review" if list_fields else None if dry_run else "send"
    with _started(paths, options, use) as job:
        return uploading.upload(job, backend, how)


def verify(
    *paths: AnyPath,
    repair: bool = False,
    to: str = backends.DEFAULT,
    destination: str | None = None,
    traces: str | None = None,
    settle: float = SETTLE_MINUTES,
    retry_for: float = RETRY_SECONDS,
    include_live: bool = False,
    same_account: bool = False,
    **options: Unpack[Options],
) -> "Verification":
    """Asks the backend what it has stored, and with `repair` sends what is missing.

    The other arguments are as for `upload`.
    """
    from replay.deliver import verify as verifying

    backend = backends.configured(to, _config_in(options))
    verifying.require_readable(backend)
    traces = _one_of("traces", traces, TRACES_CHOICES)
    how = UploadOptions(
        destination=destination,
        traces=traces,
        settle=settle,
        retry_for=retry_for,
        include_live=include_live,
        same_account=same_account,
    )
    with _started(paths, options, "send" if repair else None) as job:
        return verifying.verify(job, backend, how, repair)


def export(
    *paths: AnyPath,
    output: AnyPath,
    format: str | None = None,
    otlp_json: bool = False,
    traces: str | None = None,
    settle: float = SETTLE_MINUTES,
    **options: Unpack[Options],
) -> "Export":
    """Writes the final spans to one file.

    Args:
        output: A path or a URL. In a folder, the file is given a name.
        format: `bundle`, `otlp-json` or `parquet`. The default is a bundle, unless `output`
            ends in `.jsonl` or `.parquet`.
        otlp_json: Short for that format.
        traces: For OTLP JSON, `session` or `prompt`: what one trace holds.
        settle: Minutes of quiet after which a session's last prompt is final.
    """
    from replay.deliver import export as exporting

    target = _config_in(options).expanded(os.fspath(output))
    if not os.path.isdir(target):
        check_output(target)
    traces = _one_of("traces", traces, TRACES_CHOICES)
    name = target.partition("?")[0].lower()
    by_name = next((form for form, end in EXPORT_ENDINGS.items() if name.endswith(end)), "bundle")
    form = _one_of("format", "otlp-json" if otlp_json else format, [*EXPORT_ENDINGS]) or by_name
    with _started(paths, options, "send") as job:
        return exporting.export(job, target, form=form, traces=traces, settle=settle)


def inspect(
    *paths: AnyPath,
    silent_for: int | None = None,
    list_fields: bool = True,
    **options: Unpack[Options],
) -> "Inspection":
    """Checks bundles, and lists who sent them. Check the result's `problems`.

    Args:
        silent_for: A sender is overdue whose last export is over this many days old. With a
            `people` file only those in it can be, also by sending none.
        list_fields: Whether to list every attribute with its values, which takes longer.
    """
    from replay import inspection
    from replay.teams.people import read_people

    if unused := options.keys() - {"people", "where", "tz", "config", "watcher"}:
        raise TypeError(f"unexpected keyword argument {min(unused)!r}")
    config, people = _config_in(options), options.get("people")
    expected = read_people(Path(config.expanded(os.fspath(people)))).labels if people else None
    today = Selection.parse(config, tz=options.get("tz")).today()
    since = None if silent_for is None else today - timedelta(silent_for)
    found = [resolved(config.expanded(os.fspath(path))) for path in paths]
    where = Where(config, options.get("where") or {})
    if where.names.keys() - {"user"}:
        raise UsageError("inspect picks senders, by --where user=NAME alone")
    checked = inspection.inspect(found, list_fields, options.get("watcher") or Watcher())
    return checked.judged(expected, since, where)


def forget(
    *,
    content: bool = False,
    confirm: "Callable[[Erasure], bool] | None" = None,
    **options: Unpack[Options],
) -> "Erasure":
    """Erases the sessions picked by `where` and `until` from `REPLAY_HOME`.

    Args:
        content: Erases only their content, or all content if none are picked.
        confirm: Is shown what would go, and returns whether to go on. Without it, all goes.
    """
    from replay import forget as forgetting

    if unused := options.keys() - {"where", "until", "tz", "config", "watcher"}:
        raise TypeError(f"unexpected keyword argument {min(unused)!r}")
    return forgetting.forget(options, confirm or (lambda _: True), content_only=content)


@contextmanager
def _started(paths: Sequence[AnyPath], options: Options, use: ContentUse) -> Iterator[Job]:
    """Starts a job by which whole sessions leave."""
    with start(paths, options, use) as job:
        job.where.require_whole_sessions()
        if not job.where.names.keys() <= set(KEYS):
            require_known(job.where.names, Query(job, None).labels)
        _require_one_user(job, options)
        yield job


def _require_one_user(job: Job, options: Options) -> None:
    """Refuses `user` where it would mislabel sessions.

    Among several people's sessions, those with no user are seldom all one person's.
    """
    user = options.get("user")
    users = stated_users(job) if user and job.store.has_bundles() else set()
    if len(users - {None}) > 1 or (user and {user, None} <= users):
        raise UsageError(
            f"--user would give {user} every session that has no user, among several people's."
            f" To pick one's, use --where user={user}"
        )


def _one_of(name: str, value: str | None, accepted: Sequence[str]) -> str | None:
    if value not in (None, *accepted):
        raise UsageError(f"{name} is {value!r}. Accepted: {', '.join(accepted)}")
    return value


def _config_in(options: Options) -> Config:
    """The caller's config. Without one, this process's is read and put into `options`."""
    options["config"] = options.get("config") or Config()
    return options["config"]


def _require_all_read(job: Job) -> None:
    if problems := job.intake.problems:
        raise ReplayError("\n".join(problems))
