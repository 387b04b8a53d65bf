import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from datetime import date

import msgspec

from replay import api
from replay.cli import arguments, console
from replay.inspection import Checked, Inspection, Sender
from replay.otlp.fields import Field
from replay.render.text import Column, name, pairs, plural, table, whole
from replay.rollup.fields import Row
from replay.sources.discovery import resolved
from replay.teams.attribution import by_key

MAX_LINE, MAX_LINES = 120, 8
MAX_GAPS = 2
NO_USER = "(no user)"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a bundle, or a folder or URL of them"
    )
    text = "exit 1 if a sender's last export is older than this, as in 7d"
    parser.add_argument("--silent-for", type=_days, metavar="DAYS", help=text)
    arguments.add_people(parser, "those who should be reporting")
    arguments.add_where(parser, "user")
    arguments.add_format(parser, "text", "json")


def _days(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,4}d?", text):
        raise ArgumentTypeError(f"{text!r} is not a number of days, as in 7d")
    return int(text.removesuffix("d"))


def run(args: Namespace) -> int:
    found = api.inspect(
        *args.paths,
        silent_for=args.silent_for,
        list_fields=args.format == "json" or not os.path.isdir(args.paths[0]),
        people=args.people,
        where=by_key(args.where),
        watcher=console.Console(),
    )
    problems = [*found.problems, *(_overdue(sender) for sender in found.senders if sender.overdue)]
    if not (found.bundles or problems):
        (console.tell if args.silent_for is None else problems.append)("No bundle was found.")
    if args.format == "json":
        print(console.as_json(_as_data(found, problems)))
    elif [bundle.path for bundle in found.bundles] == [*map(resolved, args.paths)][:1]:
        print(
            _facts(found.bundles[0]),
            _senders_table(found.senders),
            fields_table(found.fields),
            sep="\n\n",
        )
    elif found.senders:
        spans = sum(bundle.manifest.spans for bundle in found.bundles)
        with_content = sum(bundle.manifest.content for bundle in found.bundles)
        print(_senders_table(found.senders))
        held = f"{plural(len(found.bundles), 'sound bundle')} with {plural(spans, 'span')}"
        print(f"\n{held}; {with_content:,} with content.")
    for problem in problems:
        console.complain(problem)
    return int(bool(problems))


def _overdue(sender: Sender) -> str:
    last = f"last exported on {sender.last_export}" if sender.last_export else "has sent no bundle"
    return f"overdue: {sender.user or NO_USER} {last}"


def _as_data(found: Inspection, problems: list[str]) -> dict[str, object]:
    """The JSON output. `manifest` is that of the one bundle, if there is just one."""
    bundles = [{"path": b.path, "manifest": msgspec.to_builtins(b.manifest)} for b in found.bundles]
    return {
        "manifest": bundles[0]["manifest"] if len(bundles) == 1 else None,
        "bundles": bundles,
        "senders": [sender._asdict() for sender in found.senders],
        "fields": [field._asdict() for field in found.fields],
        "problems": problems,
    }


def _facts(bundle: Checked) -> str:
    manifest = bundle.manifest
    return pairs(
        [
            ("Bundle", f"{name(bundle.path)} (format {manifest.version}, checksums match)"),
            ("Sessions", whole(manifest.sessions)),
            ("Spans", whole(manifest.spans)),
            (
                "Time",
                f"{manifest.start:%F %R} to {manifest.end:%F %R} UTC" if manifest.start else "-",
            ),
            ("Content", "yes" if manifest.content else "no"),
            *(
                ("Part", f"{name(part.name)}  sha256 {name(part.sha256)}")
                for part in manifest.parts
            ),
        ]
    )


def _senders_table(senders: list[Sender]) -> str:
    """A table of who has sent bundles, and when.

    A bundle that does not say when it was made is dated by its spans, and marked with a ~.
    """
    rows: list[Row] = [
        sender._asdict()
        | {
            "user": sender.user or NO_USER,
            "last_export": "~" * (not sender.version) + str(sender.last_export)
            if sender.last_export
            else "never",
            "first_day": str(sender.first_day or ""),
            "gaps": _gaps(sender.gaps) if sender.bundles else None,
            "version": sender.version or ("not stated" if sender.bundles else None),
        }
        for sender in senders
    ]
    columns = [
        Column("Sender", "user"),
        Column("Last export", "last_export"),
        Column("From", "first_day", spare=2),
        Column("Days", "days_covered", whole),
        Column("Gaps", "gaps"),
        Column("Bundles", "bundles", whole, 1),
        Column("Version", "version"),
    ]
    return table(columns, rows, None, console.width())


def _gaps(gaps: Sequence[tuple[date, date]]) -> str:
    latest = [f"{first}" + f" to {last}" * (last > first) for first, last in gaps[-MAX_GAPS:]]
    earlier = len(gaps) - len(latest)
    return ", ".join(latest) + f" and {earlier} earlier" * bool(earlier) or "none"


def fields_table(fields: Sequence[Field]) -> str:
    """A table of attributes and their values. Only the values are cut to fit."""
    columns = [
        Column("Attribute", "key"),
        Column("Spans", "spans", str),
        Column("Distinct", "distinct", str),
        Column("Values, or an example", "shown"),
    ]
    taken = max((len(field.key) for field in fields), default=0) + 22
    room = max(20, (console.width() or taken + MAX_LINE) - taken)
    rows: list[Row] = []
    for field in fields:
        lines = _as_many_as_fit(field.values or [str(field.example)], room)
        distinct = whole(len(field.values)) if field.values else " "
        rows.append({"key": field.key, "spans": whole(field.spans), "distinct": distinct})
        rows += [{"key": " ", "spans": " ", "distinct": " "} for _ in lines[1:]]
        for row, line in zip(rows[-len(lines) :], lines, strict=True):
            row["shown"] = line
    return table(columns, rows, None, None)


def _as_many_as_fit(values: list[str], room: int) -> list[str]:
    lines = [""]
    for shown, value in enumerate(values):
        if lines[-1] and len(lines[-1]) + len(value) + 2 > room:
            if len(lines) == MAX_LINES:
                return [*lines, f"and {len(values) - shown:,} more: see --format json"]
            lines.append("")
        lines[-1] += ", " * bool(lines[-1]) + value[:room]
    return lines
