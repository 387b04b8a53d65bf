import io
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from replay import api
from replay.cli import arguments, console
from replay.errors import UsageError
from replay.keys import KEYS
from replay.output import check_output, open_output
from replay.render import findings, reports
from replay.rollup.fields import Row
from replay.rollup.health import Health
from replay.rollup.listing import LASTING_ID, short_ids
from replay.rollup.reporter import Reporter
from replay.rollup.usage import Budget, Usage, parse_keys
from replay.rollup.waste import Waste

_FORMATS = ("table", "json", "csv", "parquet", "html")
#: Each has a flag of its own, short for `--where`.
FILTER_KEYS = ("session", "project", "model", "provider", "tool", "purpose")


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_sources(parser)
    add = parser.add_argument
    text = f"any of {', '.join(KEYS)} or a label, with commas (default: day)"
    add("--by", action="append", metavar="KEYS", help=text)
    kind = parser.add_mutually_exclusive_group().add_argument
    kind("--errors", action="store_true", help="failures, their cost, and latency")
    kind("--waste", action="store_true", help="what cache misses, loops and recovery cost")
    add(
        "--compare",
        action="store_true",
        help="add the period before (default: this month, and the last)",
    )
    arguments.add_order(parser, "all")
    text = "tell of the month so far, and exit 1 once this much is spent"
    add("--budget", type=arguments.amount, metavar="USD", help=text)
    arguments.add_prices(parser)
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
    if args.output:
        check_output(args.output)
    by = parse_keys(",".join(args.by)) if args.by else () if args.errors or args.waste else ("day",)
    if args.user and "user" not in by:
        console.tell("--user labels sessions. To pick one user's, use --where user=NAME.")
    args.where += [f"{key}={name}" for key in FILTER_KEYS for name in getattr(args, key) or ()]
    with api.reporting(
        *args.paths, **arguments.prices(args), **arguments.options(args)
    ) as reporter:
        budget = None if args.budget is None else reporter.budget(args.budget)
        result = _rendered(reporter, by, budget, args)
    code = console.tell_intake(reporter.intake)
    if args.output:
        with open_output(Path(args.output)) as file:
            file.write(result.encode() if isinstance(result, str) else result)
    elif isinstance(result, bytes):
        sys.stdout.buffer.write(result)
    else:
        sys.stdout.write(result)
    if budget and (args.output or args.format not in ("table", "json")):
        console.tell(reports.budget_line(budget))
    return code or int(bool(budget and budget.is_spent))


def _rendered(
    reporter: Reporter, by: tuple[str, ...], budget: Budget | None, args: Namespace
) -> str | bytes:
    if args.format == "html":
        from replay.render.page import page

        return page(reporter).encode()
    ask = reporter.health if args.errors else reporter.waste if args.waste else reporter.usage
    result = ask(*by, sort=args.sort, top=args.top, compare=args.compare)
    usage = result if isinstance(result, Usage) else result.usage
    if reporter.intake.has_sessions and not (usage.rows if by else usage.total["model_calls"]):
        console.tell("No calls to report. Check any dates and filters.")
    if args.format == "json":
        return console.as_json(_as_data(result, usage, budget, reporter, args)) + "\n"
    if args.format == "table":
        parts = _table(result, reporter, args), budget and reports.budget_line(budget)
        return "".join(f"{part}\n" for part in parts if part)
    flat = result if isinstance(result, Health) else usage
    if args.format == "csv":
        from replay.render.spreadsheet import as_csv

        return as_csv(flat.columns, flat.rows).encode()
    flat.frame().write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def _table(result: Usage | Health | Waste, reporter: Reporter, args: Namespace) -> str:
    width = None if args.output else console.width()
    if isinstance(result, Health):
        return findings.health_tables(result, width)
    if isinstance(result, Waste):
        return findings.waste_tables(result, _opener(reporter, args), width)
    return reports.usage_table(result, width) if result.rows else ""


def _as_data(
    result: Usage | Health | Waste,
    usage: Usage,
    budget: Budget | None,
    reporter: Reporter,
    args: Namespace,
) -> dict[str, Any]:
    data = usage._asdict() | ({"budget": budget._asdict()} if budget else {})
    sections = {} if result is usage else dict(zip(result._fields[1:], result[1:], strict=True))
    if isinstance(result, Waste):
        opener = _opener(reporter, args)
        for row in (*result.sessions, *result.prompts):
            row["command"] = opener(row)
    return data | sections


def _opener(reporter: Reporter, args: Namespace) -> Callable[[Row], str]:
    ids = short_ids(reporter.query.sessions, LASTING_ID)

    def command(row: Row) -> str:
        prompt = ["--prompt", str(row["prompt_index"])] if row.get("prompt_index") else []
        return shlex.join(["replay", "show", ids[row["trace_id"]], *args.paths, *prompt])

    return command
