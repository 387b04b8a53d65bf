from argparse import ArgumentParser, Namespace

from replay import api
from replay.cli import arguments, console

MAX_LINES = 60


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("session", metavar="SESSION", help="a unique prefix of its id, or `last`")
    arguments.add_sources(parser)
    parser.add_argument("--all", action="store_true", help="fold nothing, however long")


def run(args: Namespace) -> int:
    from replay.render.waterfall import waterfall

    with api.reporting(*args.paths, **arguments.options(args)) as reporter:
        code = console.tell_intake(reporter.intake)
        if not reporter.intake.has_sessions:
            return code
        tree = reporter.tree(args.session)
    lines = tree.lines(None if args.all else MAX_LINES)
    print(waterfall(tree, lines, reporter.job.selection, console.width()))
    if not args.all and sum(1 for _ in tree.root.walk()) > MAX_LINES:
        console.tell("Folded to fit. --all shows every span.")
    return code
