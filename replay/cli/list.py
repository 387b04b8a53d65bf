from argparse import ArgumentParser, Namespace

from replay import api
from replay.cli import arguments, console
from replay.render.reports import session_table
from replay.render.text import plural

TABLE_ROWS = 20


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_sources(parser)
    add = parser.add_argument
    add("--grep", metavar="TEXT", help="only sessions that have this, in any letter case")
    arguments.add_order(parser, f"{TABLE_ROWS} on a terminal")
    arguments.add_prices(parser)
    arguments.add_reading(parser)
    arguments.add_format(parser, "table", "json")


def run(args: Namespace) -> int:
    with_text = arguments.may_print_text(args)
    is_short = args.top is None and args.format == "table" and console.is_terminal()
    with api.reporting(
        *args.paths, **arguments.prices(args), **arguments.options(args)
    ) as reporter:
        found = reporter.listing(
            args.grep, args.sort, TABLE_ROWS if is_short else args.top, with_text
        )
    code = console.tell_intake(reporter.intake)
    if args.format == "json":
        print(console.as_json(found._asdict()))
    elif found.rows:
        console.page(session_table(found, console.width()))
    if reporter.intake.has_sessions and not found.rows:
        console.tell("No session matches.")
    if found.rows_left_out and args.format == "table":
        console.tell(f"{plural(found.rows_left_out, 'more session')}: --top 0 lists all.")
    if found.without_text:
        console.tell(f"No text for {plural(found.without_text, 'session')}: the files are gone.")
    if found.rows and args.format == "table" and not with_text:
        console.tell("Off a terminal, titles and matching lines take --with-content.")
    return code
