from argparse import ArgumentParser, Namespace

from replay.cli import arguments, console
from replay.job import start

MAX_LINES = 60


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("session", metavar="SESSION", help="a unique prefix of its id, or `last`")
    arguments.add_sources(parser)
    parser.add_argument("--all", action="store_true", help="fold nothing, however long")


def run(args: Namespace) -> int:
    from replay.render.waterfall import waterfall
    from replay.rollup.tree import find_session, trees

    with start(args.paths, arguments.options(args)) as job:
        code = console.tell_intake(job.store.intake)
        if not job.store.intake.has_sessions:
            return code
        [tree] = trees(job, [find_session(job, args.session)])
    lines = tree.lines(None if args.all else MAX_LINES)
    print(waterfall(tree, lines, job.selection, console.width()))
    if not args.all and sum(1 for _ in tree.root.walk()) > MAX_LINES:
        console.tell("Folded to fit. --all shows every span.")
    return code
