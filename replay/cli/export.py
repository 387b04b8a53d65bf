from argparse import ArgumentParser, Namespace
from datetime import date, timedelta
from functools import partial

from replay import api
from replay.cli import arguments, console, unattended
from replay.config import Config
from replay.errors import UsageError
from replay.render.text import name, plural
from replay.schedule.nightly import NightlyJob
from replay.teams.attribution import NO_USER

#: A job's bundles overlap by this much, so that some may get lost on the way.
OVERLAP = timedelta(7)


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_sending(parser)
    arguments.add_format(parser, "bundle", "otlp-json")
    arguments.add_traces(parser, "session")
    text = "a path or a URL; in a folder, the file is named by its user and day"
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help=text)
    unattended.add_arguments(parser)


def run(args: Namespace) -> int:
    if args.output == "-":
        raise UsageError("export writes a file: name one with -o")
    if not (job := unattended.job_of(args)):
        return _export(args, Config()).exit_code
    args.since = args.since or _since_last_export(job)
    args.output = f"{args.output.rstrip('/')}/" if "://" not in args.output else args.output
    return unattended.logged(args, job, job.config, args.output, partial(_export, args, job.config))


def _since_last_export(job: NightlyJob) -> date | None:
    """However long the machine was off. The first has all there is."""
    good = [run for run in job.runs_since_saved() if run.exit_code == 0]
    return good[-1].began.date() - OVERLAP if good else None


def _export(args: Namespace, config: Config) -> unattended.Outcome:
    done = api.export(
        *args.paths,
        output=args.output,
        otlp_json=args.format == "otlp-json",
        traces=args.traces,
        settle=args.settle,
        **arguments.options(args, config),
    )
    code = console.tell_intake(done.intake, args.quiet)
    if not args.quiet:
        held = f"{plural(done.spans, 'span')} of {plural(done.sessions, 'session')}"
        lines = [f"{name(done.file)}: {held}, {'with' if done.content else 'no'} content"]
        if done.held_back:
            lines += [f"Held back: {plural(done.held_back, 'span')}, not final yet (see --settle)"]
        if done.excluded_sessions:
            lines += [f"Excluded by the config file: {plural(done.excluded_sessions, 'session')}"]
        print("\n".join(lines))
        if args.traces and args.format == "bundle":
            console.tell("A bundle serves both shapes: give --traces to its upload.")
        if done.is_anonymous:
            console.tell(NO_USER)
    return unattended.Outcome(code, done.spans, done.intake.problems)
