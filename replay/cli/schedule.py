import os
import re
import shlex
import subprocess
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from pathlib import Path

from replay.agents import AGENTS
from replay.agents.folders import Places, usual_places
from replay.cli import arguments, console
from replay.config import Config
from replay.deliver import backends
from replay.errors import ReplayError, UsageError
from replay.runtime import disk, leftovers
from replay.schedule import nightly, schedulers
from replay.schedule.checkup import installed_jobs
from replay.schedule.nightly import NightlyJob
from replay.selection import Selection
from replay.sources.discovery import MARKER, Listing, is_url, resolved, without_credentials
from replay.teams.attribution import NO_USER, Where, require_known


def add_arguments(parser: ArgumentParser) -> None:
    text = "upload or export these, such as a folder of bundles (default: the usual folders)"
    parser.add_argument("paths", nargs="*", default=[], metavar="PATH", help=text)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--install", action="store_true", help="set the job up, replacing one of the same name")
    add("--remove", action="store_true", help="take the job and its saved keys away")
    add("--run", action="store_true", help="run the installed job now, with its own settings")
    add = parser.add_argument
    add(
        "-o",
        "--output",
        "--export",
        metavar="FOLDER",
        help="export to this folder or URL, and upload nothing",
    )
    add(
        "--name",
        type=_name,
        default=nightly.DEFAULT_NAME,
        help="for a second job (default: %(default)s)",
    )
    text = "default: launchd on macOS; else cron, or systemd where no cron runs"
    add("--kind", choices=schedulers.KINDS, help=text)
    text = "the local hour from which a day's run is due (default: 3)"
    add("--hour", type=int, choices=range(24), default=3, metavar="0-23", help=text)
    add("--since", metavar="DAY", help="only sessions that were active since, as in 30d")
    add("--agent", choices=AGENTS, help="only this agent's sessions")
    add("--user", metavar="NAME", help="label sessions that have no user.id with this")
    arguments.add_where(parser, "user, repo or label")
    arguments.add_destination(parser)
    arguments.add_content(parser)


def _name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", text) or text.endswith("-printed"):
        raise ArgumentTypeError(f"{text!r} is not a name of small letters, digits and dashes")
    return text


def run(args: Namespace) -> int:
    config = Config()
    leftovers.sweep_home(config.home)
    if args.remove:
        for found in installed_jobs(config, []):
            if found.job.name == args.name:  # it may be in another REPLAY_HOME
                found.job.file.unlink()
        removed = " and ".join(schedulers.remove_all(config, args.name))
        (config.home / f"exported-{args.name}.json").unlink(missing_ok=True)
        for is_printed in (False, True):
            nightly.settings_file(config, args.name, is_printed).unlink(missing_ok=True)
        print(f"Removed the {args.name} job from {removed}" if removed else "No job was installed")
        return 0
    if args.run:
        return _run_now(config, args.name)
    job, candidates = _job(config, args), schedulers.candidates(config, args.kind)
    obstacles = {scheduler: scheduler.obstacle() for scheduler in candidates}
    scheduler = min(candidates, key=lambda scheduler: obstacles[scheduler] is not None)
    text = scheduler.text(job)
    if not args.install:
        job.save()
    elif obstacles[scheduler]:
        print(shlex.join([job.python, *nightly.PYTHON_FLAGS, *job.task, "--quiet"]))
        raise ReplayError(
            f"no scheduler would run the job: {', and '.join(filter(None, obstacles.values()))}."
            " Nothing was installed, and no keys were saved.\nStart cron and try again, or have"
            " the command above run daily with this shell's variables."
        )
    else:
        _install(config, job, scheduler)
    print(text)
    console.tell(
        f"The job's keys and settings are in {job.file}, which only you can read.",
        "Installed." if args.install else "It is not installed: --install does that.",
    )
    if not (args.user or _has_users(config, job.options.paths)):
        console.tell(NO_USER)
    return 0


def _has_users(config: Config, paths: list[str]) -> bool:
    """Whether the job's sessions will have a user.

    Bundles bring their own, and session files under PATHs have none.
    """
    if not paths:
        return bool(config.get("REPLAY_USER"))
    local = Places([path for path in paths if not is_url(path)])
    return not any(".jsonl" in file for file in Listing(local, any_name=False, skip="").stamps)


def _run_now(config: Config, name: str) -> int:
    """Runs the installed job once, with as few variables as a scheduler would give it."""
    jobs = [found.job for found in installed_jobs(config, []) if found.job.name == name]
    if not (jobs and jobs[0].python):
        raise UsageError(f"no {name} job is installed")
    command = [word for word in jobs[0].command if word != "--quiet"]
    return subprocess.run(
        command, env={"PATH": os.defpath, "HOME": str(config.user_home)}
    ).returncode


def _job(config: Config, args: Namespace) -> NightlyJob:
    Selection.parse(config, args.since)
    (where := Where(config, arguments.where(args))).require_whole_sessions()
    if not args.paths:
        require_known(where.names, config.labels)
    paths = [resolved(config.expanded(path)) for path in args.paths]
    flags = {name: getattr(args, name) for name in ("since", "agent", "user")}
    if args.output:
        target = config.expanded(args.output)
        if not (is_url(target) or os.path.isdir(target)):
            raise UsageError(f"{target}: no such folder")
        flags["output"] = (
            re.sub(r"/*(?=\?|$)", "/", without_credentials(target), count=1)
            if is_url(target)
            else os.path.abspath(target)
        )
        task, variables = ["export", *paths], []
    else:
        (backend := backends.configured(args.to, config)).require_complete()
        flags |= {"destination": args.destination, "traces": args.traces}
        task, variables = ["upload", *paths, "--to", args.to], [backend.variables]
    task += [f"--{name}={value}" for name, value in flags.items() if value]
    task += [f"--where={key}={value}" for key, value in args.where]
    task += ["--with-content"] * args.with_content
    variables += [nightly.STORAGE_VARIABLES] * any(map(is_url, [*paths, args.output or ""]))
    file = nightly.settings_file(config, args.name, is_printed=not args.install)
    sources = paths or usual_places(config, ()).roots
    return NightlyJob.of(config, file, task, args.hour, variables, sources)


def _install(config: Config, job: NightlyJob, scheduler: schedulers.Scheduler) -> None:
    """Tries the destination, saves the settings, and schedules the job.

    A job that was there before stays as it was if this fails.
    """
    try:
        question = _try_destination(job)
    except ReplayError as error:
        raise type(error)(f"{error}\nNothing was installed, and no keys were saved.") from None
    if (folder := job.options.output) and not is_url(folder):
        job = job._replace(folders=[*job.folders, folder])
    earlier = [found.job.task for found in installed_jobs(config, []) if found.job.name == job.name]
    scheduler.install(job)
    job.save()
    if earlier and earlier[0] != job.task:
        console.tell(f"It replaces `{shlex.join(earlier[0])}`. With --name, a job keeps the other.")
    schedulers.remove_all(config, job.name, but=scheduler)
    if question:
        console.tell(f"The job will stop and ask until you have uploaded by hand: {question}.")
    if caveat := scheduler.caveat():
        console.tell(f"Note that {caveat}.")


def _try_destination(job: NightlyJob) -> str | None:
    """Probes the backend with the job's own settings, and not the shell's."""
    config, options = job.config, job.options
    if not options.output:
        from replay.deliver.probe import probe

        backend = backends.configured(options.to, config)
        return probe(config, backend, options.destination, console.Console())
    if is_url(options.output):
        from replay.runtime import remote

        with leftovers.scratch_folder(disk.private_folder(config.home)) as scratch:
            (marker := scratch / MARKER).touch()
            remote.put(marker, remote.below(options.output, MARKER))
    elif os.access(options.output, os.W_OK):
        with suppress(FileExistsError):  # it may be a colleague's
            Path(options.output, MARKER).touch(exist_ok=False)
    else:
        raise ReplayError(f"{options.output} cannot be written to")
    return None
