import io
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from replay import api
from replay.cli import arguments, console
from replay.errors import UsageError
from replay.keys import KEYS
from replay.output import check_output, open_output
from replay.render import reports
from replay.rollup.reporter import Reporter
from replay.rollup.usage import Usage, parse_keys

if TYPE_CHECKING:
    from replay.rollup.health import Health

_FORMATS = ("table", "json", "csv", "parquet", "html")
#: Each has a flag of its own, short for `--where`.
FILTER_KEYS = ("session", "project", "model", "provider", "tool", "purpose")


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_sources(parser)
    add = parser.add_argument
    add(
        "--by",
        action="append",
        metavar="KEYS",
        help=f"any of {', '.join(KEYS)} or a label, with commas (default: day)",
    )
    add("--errors", action="store_true", help="failures, their cost, and latency")
    add("--prices", type=Path, metavar="FILE", help="estimate unpriced tokens by LiteLLM's table")
    arguments.add_people(parser, "its other columns become labels")
    add("--format", choices=_FORMATS, help="default: the output file's ending, or table")
    add("-o", "--output", metavar="FILE", help="write here, not to standard output")
    filters = parser.add_argument_group("filters, which take * and may be repeated")
    for key in FILTER_KEYS:
        filters.add_argument(f"--{key}", action="append", metavar="NAME", help=f"only this {key}")


def run(args: Namespace) -> int:
    args.output = None if args.output == "-" else args.output
    ending = Path(args.output or "").suffix[1:].lower()
    args.format = args.format or (ending if ending in _FORMATS else "table")
    if args.format == "parquet" and not args.output and sys.stdout.isatty():
        raise UsageError("Parquet is not for a terminal: add -o FILE")
    if args.errors and args.by:
        console.tell(
            "--errors always groups by model, tool, kind and session, so --by is not used."
        )
    if args.output:
        check_output(args.output)
    by = parse_keys(",".join(args.by or ["day"]))
    if args.user and "user" not in by:
        console.tell("--user labels sessions. To pick one user's, use --where user=NAME.")
    args.where += [(key, name) for key in FILTER_KEYS for name in getattr(args, key) or ()]
    options = arguments.options(args)
    with api.reporting(*args.paths, prices=args.prices, **options) as reporter:
        result = _rendered(reporter, by, args)
    code = console.tell_intake(reporter.intake)
    if args.output:
        with open_output(Path(args.output)) as file:
            file.write(result.encode() if isinstance(result, str) else result)
    elif isinstance(result, bytes):
        sys.stdout.buffer.write(result)
    else:
        sys.stdout.write(result)
    return code


def _rendered(reporter: Reporter, by: tuple[str, ...], args: Namespace) -> str | bytes:
    width = None if args.output else console.width()
    totals = reporter.usage(*by)
    if reporter.intake.has_sessions and not totals.rows:
        console.tell("No calls to report. Check any dates and filters.")
    if args.format == "html":
        from replay.render.page import page

        return page(reporter, by).encode()
    if args.errors:
        failures = reporter.health()
        if args.format == "table":
            return reports.health_tables(failures, width) + "\n"
        return _as_data(failures, args.format)
    if args.format == "table":
        return reports.usage_table(totals, width) + "\n" if totals.rows else ""
    return _as_data(totals, args.format)


def _as_data(result: "Usage | Health", form: str) -> str | bytes:
    if form == "json":
        return console.as_json(result._asdict()) + "\n"
    if form == "csv":
        from replay.render.spreadsheet import as_csv

        return as_csv(result.columns, result.rows).encode()
    buffer = io.BytesIO()
    result.frame().write_parquet(buffer)
    return buffer.getvalue()
