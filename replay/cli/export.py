from argparse import ArgumentParser, Namespace

from replay import api
from replay.cli import arguments, console
from replay.errors import UsageError
from replay.render.text import name, plural


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_sending(parser)
    arguments.add_format(parser, "bundle", "otlp-json")
    arguments.add_traces(parser, "session")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="a path or a URL")


def run(args: Namespace) -> int:
    if args.output == "-":
        raise UsageError("export writes a file: name one with -o")
    done = api.export(
        *args.paths,
        output=args.output,
        otlp_json=args.format == "otlp-json",
        traces=args.traces,
        settle=args.settle,
        **arguments.options(args),
    )
    if args.traces and args.format == "bundle":
        console.tell("A bundle serves both shapes: give --traces to its upload.")
    code = console.tell_intake(done.intake)
    held = f"{plural(done.spans, 'span')} of {plural(done.sessions, 'session')}"
    lines = [f"{name(args.output)}: {held}, {'with' if done.content else 'no'} content"]
    if done.held_back:
        lines += [f"Held back: {plural(done.held_back, 'span')}, not final yet (see --settle)"]
    if done.excluded_sessions:
        lines += [f"Excluded by the config file: {plural(done.excluded_sessions, 'session')}"]
    print("\n".join(lines))
    return code
