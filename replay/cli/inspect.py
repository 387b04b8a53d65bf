import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from replay.cli import arguments, console
from replay.errors import Unreadable, UsageError
from replay.otlp.fields import Field, fields_of
from replay.render.text import Column, name, pairs, table, whole
from replay.rollup.fields import Row
from replay.sources.discovery import is_url

MAX_LINE, MAX_LINES = 120, 8


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a bundle")
    arguments.add_format(parser, "text", "json")


def run(args: Namespace) -> int:
    import msgspec

    from replay.formats.bundle import Bundle
    from replay.sources.files import open_source

    if not (is_url(args.file) or os.path.isfile(args.file)):
        raise UsageError(f"{args.file}: not a file")
    try:
        with open_source(args.file) as file:
            bundle = Bundle(file)
            if not (manifest := bundle.manifest):
                raise Unreadable("not a replay bundle")
            fields = fields_of(bundle.parts(), {})
    except Unreadable as error:
        raise Unreadable(f"{args.file}: {error}") from None
    if args.format == "json":
        listed = [field._asdict() for field in fields]
        print(console.as_json({"manifest": msgspec.to_builtins(manifest), "fields": listed}))
        return 0
    facts = [
        ("Bundle", f"{name(args.file)} (format {manifest.version}, checksums match)"),
        ("Sessions", whole(manifest.sessions)),
        ("Spans", whole(manifest.spans)),
        ("Time", f"{manifest.start:%F %R} to {manifest.end:%F %R} UTC" if manifest.start else "-"),
        ("Content", "yes" if manifest.content else "no"),
        *(("Part", f"{name(part.name)}  sha256 {name(part.sha256)}") for part in manifest.parts),
    ]
    print(pairs(facts), fields_table(fields), sep="\n\n")
    return 0


def fields_table(fields: Sequence[Field]) -> str:
    """Only the values are cut to fit: the attributes' names are all shown."""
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
