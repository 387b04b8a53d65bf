import re
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from replay.agents import AGENTS
from replay.cli import arguments, console
from replay.config import Config
from replay.errors import ReplayError
from replay.runtime import leftovers
from replay.schedule import installing, nightly, schedulers
from replay.schedule.task import Task
from replay.teams.attribution import NO_USER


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
        removed = " and ".join(installing.remove(config, args.name))
        print(f"Removed the {args.name} job from {removed}" if removed else "No job was installed")
        return 0
    if args.run:
        return installing.run_now(config, args.name)
    task = Task._make(getattr(args, flag) for flag in Task._fields)
    file = nightly.settings_file(config, args.name, is_printed=not args.install)
    job = installing.new_job(config, task, file, args.hour)
    candidates = schedulers.candidates(config, args.kind)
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
        installing.install(config, job, scheduler, console.Console())
    print(text)
    console.tell(
        f"The job's keys and settings are in {job.file}, which only you can read.",
        "Installed." if args.install else "It is not installed: --install does that.",
    )
    if not installing.has_users(config, job.parsed):
        console.tell(NO_USER)
    return 0
