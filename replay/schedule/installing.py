"""Makes a nightly job, hands it to a scheduler, and takes it away again."""

import os
import re
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

from replay.agents.folders import Places, usual_places
from replay.config import Config
from replay.deliver import backends
from replay.errors import ReplayError, UsageError
from replay.runtime import disk, leftovers
from replay.runtime.watcher import Watcher
from replay.schedule import exported, nightly, schedulers
from replay.schedule.checkup import installed_jobs
from replay.schedule.nightly import NightlyJob
from replay.schedule.task import Task
from replay.selection import Selection
from replay.sources.discovery import MARKER, Listing, is_url, resolved, without_credentials
from replay.teams.attribution import Where, require_known


def new_job(config: Config, task: Task, file: Path, hour: int) -> NightlyJob:
    """Checks the task, and makes a job of it that works from any folder. Nothing is saved yet."""
    Selection.parse(config, task.since)
    (where := Where(config, task.filters)).require_whole_sessions()
    if not task.paths:
        require_known(where.names, config.labels)
    task = task._replace(paths=[resolved(config.expanded(path)) for path in task.paths])
    variables = [nightly.STORAGE_VARIABLES] * any(map(is_url, [*task.paths, task.output or ""]))
    if task.output:
        folder = _folder(config.expanded(task.output))
        task = task._replace(output=folder, to=None, destination=None, traces=None)
    else:
        (backend := backends.configured(task.to or backends.DEFAULT, config)).require_complete()
        variables.append(backend.variables)
    sources = [*(task.paths or usual_places(config, ()).roots)]
    return NightlyJob.of(config, file, task, hour=hour, variables=variables, sources=sources)


def _folder(target: str) -> str:
    if is_url(target):
        return re.sub(r"/*(?=\?|$)", "/", without_credentials(target), count=1)
    if not os.path.isdir(target):
        raise UsageError(f"{target}: no such folder")
    return os.path.abspath(target)


def has_users(config: Config, task: Task) -> bool:
    """Whether the task's sessions will have a user.

    Bundles bring their own, and session files under PATHs have none.
    """
    if task.user or not task.paths:
        return bool(task.user or config.get("REPLAY_USER"))
    local = Places([path for path in task.paths if not is_url(path)])
    return not any(".jsonl" in file for file in Listing(local, any_name=False, skip="").stamps)


def install(
    config: Config, job: NightlyJob, scheduler: schedulers.Scheduler, watcher: Watcher
) -> None:
    """Tries the destination, saves the settings, and schedules the job.

    A job that was there before stays as it was if this fails.
    """
    try:
        question = _try_destination(job, watcher)
    except ReplayError as error:
        raise type(error)(f"{error}\nNothing was installed, and no keys were saved.") from None
    if (folder := job.parsed.output) and not is_url(folder):
        job = job._replace(folders=[*job.folders, folder])
    earlier = _installed(config, job.name)
    scheduler.install(job)
    job.save()
    if earlier and earlier[0].task != job.task:
        replaced = shlex.join(earlier[0].task)
        watcher.note(f"It replaces `{replaced}`. With --name, a job keeps the other.")
    schedulers.remove_all(config, job.name, but=scheduler)
    if question:
        watcher.note(f"The job will stop and ask until you have uploaded by hand: {question}.")
    if caveat := scheduler.caveat():
        watcher.note(f"Note that {caveat}.")


def _try_destination(job: NightlyJob, watcher: Watcher) -> str | None:
    """Probes the backend or folder with the job's own settings, and not the shell's.

    Returns the question that an upload would stop at, if any.
    """
    config, task = job.config, job.parsed
    if not task.output:
        from replay.deliver.probe import probe

        backend = backends.configured(task.to or backends.DEFAULT, config)
        return probe(config, backend, task.destination, watcher)
    if is_url(task.output):
        from replay.runtime import remote

        with leftovers.scratch_folder(disk.private_folder(config.home)) as scratch:
            (marker := scratch / MARKER).touch()
            remote.put(marker, remote.below(task.output, MARKER))
    elif os.access(task.output, os.W_OK):
        with suppress(FileExistsError):  # it may be a colleague's
            Path(task.output, MARKER).touch(exist_ok=False)
    else:
        raise ReplayError(f"{task.output} cannot be written to")
    return None


def remove(config: Config, name: str) -> list[str]:
    """Removes the job and its saved keys, and returns the schedulers that had it."""
    for job in _installed(config, name):  # it may be in another REPLAY_HOME
        job.file.unlink()
    removed = [*schedulers.remove_all(config, name)]
    exported.record_file(config, name).unlink(missing_ok=True)
    for is_printed in (False, True):
        nightly.settings_file(config, name, is_printed=is_printed).unlink(missing_ok=True)
    return removed


def run_now(config: Config, name: str) -> int:
    """Runs the installed job once, with as few variables as a scheduler would give it."""
    jobs = _installed(config, name)
    if not (jobs and jobs[0].python):
        raise UsageError(f"no {name} job is installed")
    command = [word for word in jobs[0].command if word != "--quiet"]
    bare = {"PATH": os.defpath, "HOME": str(config.user_home)}
    return subprocess.run(command, env=bare).returncode


def _installed(config: Config, name: str) -> list[NightlyJob]:
    return [found.job for found in installed_jobs(config, []) if found.job.name == name]
