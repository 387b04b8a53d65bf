import os
from argparse import ArgumentParser, Namespace
from functools import partial

from replay import api
from replay.cli import arguments, console, unattended
from replay.config import Config
from replay.deliver.options import EXPORT_ENDINGS
from replay.errors import TryLater, UsageError
from replay.job import start
from replay.render.text import name, plural
from replay.schedule.exported import Exported
from replay.schedule.nightly import NightlyJob
from replay.sources.discovery import is_url
from replay.teams.attribution import NO_USER


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_sending(parser)
    text = "default: by the file's ending, .parquet or .jsonl, and otherwise bundle"
    parser.add_argument("--format", choices=EXPORT_ENDINGS, help=text)
    arguments.add_traces(parser, "session")
    text = "a path or a URL; in a folder, the file is named by its user and day"
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help=text)
    unattended.add_arguments(parser)


def run(args: Namespace) -> int:
    if args.output == "-":
        raise UsageError("export writes a file: name one with -o")
    if not (job := unattended.job_of(args)):
        return _export(args, Config()).exit_code
    return unattended.logged(args, job, lambda _: args.output, partial(_export_as_job, args, job))


def _export_as_job(args: Namespace, job: NightlyJob, config: Config) -> unattended.Outcome:
    """Runs the nightly export, unless one of its folders is missing.

    A bundle that lacks a folder's sessions would look like a holiday, so none is written.
    """
    if missing := job.missing_folders():
        raise TryLater(f"{missing[0]} is missing or empty. Is it mounted? Nothing was exported")
    args.output = args.output if is_url(args.output) else os.path.join(args.output, "")
    with start(args.paths, arguments.options(args, config)) as reading:
        exported = Exported(job, reading)
        args.since = args.since or exported.since()
    outcome = _export(args, config)
    exported.save()
    return outcome


def _export(args: Namespace, config: Config) -> unattended.Outcome:
    done = api.export(
        *args.paths,
        output=args.output,
        format=args.format,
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
        if args.traces and done.format != "otlp-json":
            console.tell("--traces is for an OTLP file. A bundle takes it when it is uploaded.")
        if done.is_anonymous:
            console.tell(NO_USER)
    return unattended.Outcome(code, done.spans, done.intake.problems)
