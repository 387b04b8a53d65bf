"""Finds the installed jobs, and what keeps each from doing its work."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from replay.config import Config
from replay.deliver.replies import KEYS_REFUSED
from replay.errors import ReplayError, TryLater, UsageError
from replay.schedule import nightly, runs
from replay.schedule.nightly import PYTHON_FLAGS, NightlyJob
from replay.schedule.runs import Run
from replay.schedule.schedulers import KINDS, Entry, Scheduler
from replay.sources.discovery import is_url

#: What is wrong, and how to put it right.
Problem = tuple[str, str]


class Installed(NamedTuple):
    job: NightlyJob
    #: None if no scheduler of this user's has it.
    scheduler: Scheduler | None


def installed_jobs(config: Config, problems: list[Problem]) -> list[Installed]:
    """Finds the user's jobs, and adds to `problems` any that has lost its settings.

    The schedulers are asked too, as a new shell may not know the job's `REPLAY_HOME`.
    """
    scheduled: dict[Path, tuple[Scheduler, Entry]] = {}
    for scheduler in (kind(config) for kind in KINDS.values()):
        with suppress(ReplayError):  # such as a user who may not use cron
            for entry in scheduler.commands():
                words = entry.command
                if "--settings" in words[:-1] and words[1:4] == PYTHON_FLAGS:
                    scheduled[Path(words[words.index("--settings") + 1])] = scheduler, entry
    found = []
    for file in dict.fromkeys([*scheduled, *nightly.saved_jobs(config)]):
        try:
            job = NightlyJob.load(file)
        except UsageError as error:
            if file.is_relative_to(config.home) or file.is_relative_to(config.user_home):
                problems.append(
                    (f"A job has lost its settings: {error}", "Add --install, or --remove")
                )
            continue
        if file in scheduled and job.variables.get("HOME") == str(config.user_home):
            found.append(Installed(job.as_scheduled(*scheduled[file][1]), scheduled[file][0]))
        elif file.parent == config.home:
            found.append(Installed(job, None))
    return found


def job_problems(job: NightlyJob, scheduler: Scheduler | None) -> Iterator[Problem]:
    """Yields what is wrong with a job, each with its fix.

    That it has not run for days is reported only if nothing else explains it.
    """
    causes = [*_why_it_cannot_start(job, scheduler)]
    yield from causes
    if (days := job.silent_days()) and not causes:
        fix = "If the machine was off, it catches up by itself. Else read the scheduler's log"
        yield (
            f"The {job.name} job has not run for {days} days",
            (scheduler and scheduler.caveat()) or fix,
        )
    task = job.parsed
    places = [*task.paths, *filter(None, [task.output])]
    missing = [path for path in places if not (is_url(path) or os.path.exists(path))]
    for folder in dict.fromkeys([*job.missing_folders(), *missing]):
        yield (
            f"{folder}, which the {job.name} job needs, is missing or empty",
            f"Mount it. If it is gone for good, set the job up again: {job.reinstall}",
        )
    if failure := job.failure():
        yield (
            f"The {job.name} job failed on {failure.began:%F at %R}: {failure.cause}",
            _fix(job, failure),
        )


def _why_it_cannot_start(job: NightlyJob, scheduler: Scheduler | None) -> Iterator[Problem]:
    again = f"In a shell that has its variables, run: {job.reinstall}"
    if scheduler and (obstacle := scheduler.obstacle()):
        yield f"The {job.name} job cannot run: {obstacle}", f"Start {scheduler.kind}, also at boot"
    if not scheduler and not job.file.stem.endswith("-printed"):
        yield f"No scheduler has the {job.name} job any more", f"{again}. Or add --remove"
    if job.python and not _has_replay(job.python):
        yield f"The {job.name} job's Python, {job.python}, is missing or has no replay", again


def _has_replay(python: str) -> bool:
    with suppress(OSError):
        return not subprocess.run(
            [python, *PYTHON_FLAGS, "--version"], capture_output=True, env={}
        ).returncode
    return False


def _fix(job: NightlyJob, failure: Run) -> str:
    """Advice on what to do about a failed run.

    It never suggests an upload by hand, which has the shell's settings and not the job's, and so
    proves nothing.
    """
    now = f"`replay schedule --run{f' --name={job.name}' * (job.name != nightly.DEFAULT_NAME)}`"
    if KEYS_REFUSED in failure.cause:
        return f"The job has its own copy of the keys. Set the new ones, and run: {job.reinstall}"
    if failure.exit_code in (None, 130, TryLater.exit_code):
        return f"Nothing is lost, and it tries again by itself. {now} does so now"
    return f"Put that right, and try it with {now}. Its log is {job.file.parent / runs.NAME}"
