from argparse import ArgumentParser, Namespace

from replay.cli import arguments, console
from replay.config import Config
from replay.deliver import backends
from replay.runtime import leftovers
from replay.schedule import pinned, schedulers


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--install", action="store_true", help="set the job up, replacing an earlier one")
    add("--remove", action="store_true", help="take the job and its saved keys away")
    text = "default: launchd on macOS; else cron, or systemd where there is no cron"
    parser.add_argument("--kind", choices=schedulers.KINDS, help=text)
    text = "the local hour; the minute is random (default: 3)"
    parser.add_argument("--hour", type=int, choices=range(24), default=3, metavar="0-23", help=text)
    arguments.add_destination(parser)
    arguments.add_content(parser)


def run(args: Namespace) -> int:
    config = Config()
    leftovers.sweep_home(config.home)
    # Printing must not change what an installed job runs with.
    installed, printed = config.home / "nightly.json", config.home / "nightly-printed.json"
    if args.remove:
        removed = schedulers.remove_all(config)
        installed.unlink(missing_ok=True)
        printed.unlink(missing_ok=True)
        print(
            f"Removed the nightly job from {' and '.join(removed)}"
            if removed
            else "No job was installed"
        )
        return 0
    (backend := backends.configured(args.to, config)).require_complete()
    settings = installed if args.install else printed
    flags = ["--quiet", "--settings", str(settings), "--to", args.to]
    flags += [f"--destination={args.destination}"] if args.destination else []
    flags += ["--traces", args.traces] if args.traces else []
    flags += ["--with-content"] if args.with_content else []
    scheduler = schedulers.KINDS[args.kind or schedulers.usual_kind(config)](config)
    job = schedulers.NightlyJob.of(flags, args.hour)
    text = scheduler.text(job)
    pinned.save(config, settings, backend)
    if args.install:
        scheduler.install(job)
        schedulers.remove_all(config, but=scheduler)
    print(text)
    console.tell(
        f"The job's keys and settings are in {settings}, which only you can read.",
        "Installed." if args.install else "It is not installed: --install does that.",
    )
    return 0
