"""What `upload` and `export` do around their work, so that no failed night goes unseen."""

import os
import re
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from datetime import date
from io import StringIO
from pathlib import Path
from typing import NamedTuple

from replay.cli import console
from replay.config import Config
from replay.errors import ReplayError, cause
from replay.schedule import runs
from replay.schedule.nightly import STORAGE_VARIABLES, NightlyJob
from replay.schedule.runs import Run


class Outcome(NamedTuple):
    exit_code: int
    spans: int
    problems: Sequence[str]


Work = Callable[[Config], Outcome]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--quiet", action="store_true", help="print nothing when all went out")
    add("--settings", type=Path, metavar="FILE", help="run as the job that `replay schedule` saved")
    add("--if-due", action="store_true", help="with --settings: do nothing if it has run today")


def job_of(args: Namespace) -> NightlyJob | None:
    if not args.settings:
        return None
    job = NightlyJob.load(args.settings)
    for name, value in job.variables.items():
        if re.fullmatch(STORAGE_VARIABLES, name):
            os.environ[name] = value
    return job


def logged(
    args: Namespace, job: NightlyJob | None, destination: Callable[[Config], str], work: Work
) -> int:
    """Does the work if it is due, and enters it in the log of runs.

    Cron mails whatever a job prints, so the hourly tries after a failure only go to the log.
    """
    if not (job and args.if_due):
        return _logged(job, destination, work)
    if not job.is_due():
        return 0
    if not ((failure := job.failure()) and failure.began.date() == date.today()):
        return _logged(job, destination, work)
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        try:
            return _logged(job, destination, work)
        except ReplayError as error:
            return error.exit_code


def _logged(job: NightlyJob | None, destination: Callable[[Config], str], work: Work) -> int:
    """Does the work and logs its outcome, also where the job's config file is faulty."""
    home, run = job.home if job else Config().home, Run.beginning(job.name if job else None, "")
    try:
        config = job.config if job else Config()
        run = run._replace(destination=destination(config))
        if job:
            runs.save(home, run)
        outcome = work(config)
    except BaseException as error:
        code, problem = _ending(error)
        if job or run.destination:
            runs.save(home, run._replace(exit_code=code, problems=(problem,)))
        raise
    missing = [f"{folder} is missing or empty" for folder in job.missing_folders()] if job else []
    for problem in missing:
        console.complain(f"{problem}. Is it mounted?")
    code, problems = outcome.exit_code or int(bool(missing)), (*outcome.problems, *missing)
    runs.save(home, run._replace(exit_code=code, sent=outcome.spans, problems=problems))
    return code


def _ending(error: BaseException) -> tuple[int, str]:
    """The exit code and the message to log for an error.

    Of an unforeseen error only the place is kept, as its text may quote anything.
    """
    if isinstance(error, ReplayError):
        return error.exit_code, str(error)
    if isinstance(error, KeyboardInterrupt):
        return 130, "it was interrupted"
    if isinstance(error, OSError):
        return 1, ": ".join(filter(None, [str(error.filename or ""), cause(error)]))
    place = traceback.extract_tb(error.__traceback__)[-1]
    return 1, f"it crashed with {type(error).__name__} in {place.filename}, line {place.lineno}"
