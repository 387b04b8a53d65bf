from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from replay.cli import arguments, console
from replay.config import Config
from replay.render.text import in_units, name, pairs, plural
from replay.schedule.task import Task

Lines = Iterator[tuple[str, str]]


class _Bars(console.Console):
    def note(self, text: str) -> None:
        """Drops the notes of a dry run, which are for someone who is about to upload."""


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_destination(parser)
    parser.set_defaults(to=None)  # the nightly job's, unless this shell is set up for the default
    parser.add_argument("--check", action="store_true", help="exit 1 if there is a problem")
    arguments.add_format(parser, "text", "json")


def run(args: Namespace) -> int:
    from replay.status import status

    asked = Task(to=args.to, destination=args.destination, traces=args.traces)
    found = status(Config(), asked, _Bars())
    if args.format == "json":
        print(console.as_json(found))
    else:
        sections = [[*_sources(found), *_delivery(found)], *map(list, map(_job, found["jobs"]))]
        lines = [line for section in sections for line in (("", ""), *section)][1:]
        text = pairs([(label, value and name(value)) for label, value in lines])
        print("\n".join(map(str.rstrip, text.split("\n"))))
        for problem in found["problems"]:
            print(f"\nProblem: {name(problem['problem'])}\n    Fix: {name(problem['fix'])}")
    return int(args.check and bool(found["problems"]))


def _sources(found: dict[str, Any]) -> Lines:
    yield "Home", found["home"]
    yield "User", found["user"] or "not set (REPLAY_USER)"
    for index, folder in enumerate(found["folders"]):
        yield "" if index else "Searched", folder["path"] + " (not there)" * (not folder["exists"])
    yield "Found", f"{plural(found['sessions'], 'session')}, {plural(found['files'], 'file')}"
    if found["excluded_sessions"]:
        yield (
            "Excluded",
            f"{plural(found['excluded_sessions'], 'more session')}, by the config file",
        )
    recorder = found["recorder"]
    for entry in recorder["installed"]:
        yield "Recorder", f"{entry['agent']}: {entry['path']}"
    if not recorder["installed"]:
        yield "Recorder", "not installed (optional: replay install)"
    yield "Recordings", f"{recorder['recordings']:,} sealed, {recorder['open_journals']:,} open"
    yield "Content", _content(found["content"])


def _delivery(found: dict[str, Any]) -> Lines:
    if found["missing_settings"]:
        yield (
            "Destination",
            f"none in this shell (to upload, set {', '.join(found['missing_settings'])})",
        )
    else:
        yield "Destination", found["destination"] + ", not read back" * (not found["read_back"])
        yield (
            "Pending",
            f"{plural(found['pending_spans'], 'span')}, and {found['held_back']:,} not final",
        )
    for run in found["uploads_by_hand"]:
        yield "Last upload", f"{_outcome(run, 'sent')}, by hand to {run['destination']}"
    if not found["jobs"]:
        yield "Nightly job", "not installed (optional: replay schedule --install)"


def _job(job: dict[str, Any]) -> Lines:
    verb = job["command"][0]
    when = (
        f"once a day from {job['hour']:02}:00, by {job['scheduler'] or 'no scheduler found here'}"
    )
    yield "Job", f"{job['name']}: {verb}s {when}"
    yield (
        "Destination",
        job["destination"] + ", with other keys than this shell's" * job["has_other_keys"],
    )
    if job["pending_spans"] is not None:
        yield "Pending", plural(job["pending_spans"], "span")
    outcomes = [_outcome(run, "sent" if verb == "upload" else "wrote") for run in job["runs"][::-1]]
    for index, outcome in enumerate(outcomes or ["none yet"]):
        yield "" if index else "Runs", outcome


def _outcome(run: dict[str, Any], verb: str) -> str:
    ended = f"{verb} {plural(run['sent'], 'span')}, exit {run['exit_code']}"
    unended = "running" if run.get("is_running") else "killed"
    return f"{run['time'][:16]}: {unended if run['exit_code'] is None else ended}"


def _content(held: dict[str, int] | None) -> str:
    if not held or not held["sessions"]:
        return "none held" if held else "not known"
    where = f"{plural(held['sessions'], 'session')} and {plural(held['recordings'], 'recording')}"
    return f"{where}, in {in_units(held['bytes'], 1e6, ' MB')} of files (replay forget --content)"
