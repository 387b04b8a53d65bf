from argparse import ArgumentParser, Namespace

from replay import api
from replay.cli import arguments, console
from replay.render.text import Column, name, pairs, table, whole


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_sending(parser)
    arguments.add_destination(parser)
    arguments.add_delivery(parser)
    arguments.add_format(parser, "text", "json")
    parser.add_argument("--repair", action="store_true", help="send the missing spans")


def run(args: Namespace) -> int:
    found = api.verify(
        *args.paths,
        repair=args.repair,
        **arguments.delivery(args),
        **arguments.options(args),
    )
    console.tell_intake(found.intake)
    gaps = [gap._asdict() for gap in found.gaps]
    if args.format == "json":
        fields = {key: value for key, value in found._asdict().items() if key != "intake"}
        print(console.as_json(fields | {"gaps": gaps}))
    else:
        counts = ["sessions", "stored", "missing", "unknown"]
        counts += [key for key in ("repaired", "held_back", "traced_live") if getattr(found, key)]
        lines = [(key.replace("_", " ").capitalize(), whole(getattr(found, key))) for key in counts]
        print(pairs([("Destination", name(found.destination)), *lines]))
        if gaps and (found.unknown or found.missing > found.repaired):
            columns = [Column(key.title(), key, whole) for key in counts[1:4]]
            listed = gaps[: console.MAX_LISTED]
            print(
                "\n"
                + table([Column("Session", "session"), *columns], listed, None, console.width())
            )
    if found.missing and not (args.repair or found.problems):
        console.tell("--repair sends the missing spans.")
    for problem in found.problems:
        console.complain(problem)
    return found.exit_code
