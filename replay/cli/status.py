from argparse import ArgumentParser, Namespace

from replay.cli import arguments, console
from replay.config import Config
from replay.render.text import name, pairs, plural


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_destination(parser)
    arguments.add_format(parser, "text", "json")


def run(args: Namespace) -> int:
    from replay.status import status

    found = status(Config(), args.to, args.destination, args.traces, console.Console())
    if args.format == "json":
        print(console.as_json(found))
        return 0
    lines = [("Home", found["home"])]
    for index, folder in enumerate(found["folders"]):
        lines += [
            ("" if index else "Searched", folder["path"] + " (not there)" * (not folder["exists"]))
        ]
    lines += [
        ("Found", f"{plural(found['sessions'], 'session')}, {plural(found['files'], 'file')}")
    ]
    if found["excluded_sessions"]:
        lines += [
            (
                "Excluded",
                f"{plural(found['excluded_sessions'], 'more session')}, by the config file",
            )
        ]
    recorder = found["recorder"]
    for entry in recorder["installed"]:
        lines += [("Recorder", f"{entry['agent']}: {entry['path']}")]
    if not recorder["installed"]:
        lines += [("Recorder", "not installed (optional: replay install)")]
    lines += [
        ("Recordings", f"{recorder['recordings']:,} sealed, {recorder['open_journals']:,} open"),
        ("Content", _content(found["content"])),
        ("Destination", found["destination"] + ", not read back" * (not found["read_back"])),
        (
            "Pending",
            f"{plural(found['pending_spans'], 'span')}, and {found['held_back']:,} not final",
        ),
    ]
    last = found["last_run"]
    ran = last and f"{last['time']}: sent {plural(last['sent'], 'span')}, exit {last['exit_code']}"
    print(
        pairs([(label, name(value)) for label, value in [*lines, ("Last upload", ran or "never")]])
    )
    for problem in found["problems"]:
        print(f"\nProblem: {name(problem['problem'])}\n    Fix: {name(problem['fix'])}")
    return 0


def _content(held: dict[str, int] | None) -> str:
    if not held or not held["sessions"]:
        return "none held" if held else "not known"
    where = f"{plural(held['sessions'], 'session')} and {plural(held['recordings'], 'recording')}"
    return f"{where}, in {held['bytes'] / 1e6:,.1f} MB of files (replay forget --content)"
