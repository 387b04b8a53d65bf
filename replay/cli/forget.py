import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from replay import api
from replay.cli import arguments, console
from replay.config import Config
from replay.errors import UsageError
from replay.render.text import Column, plural, table
from replay.teams.attribution import by_key

if TYPE_CHECKING:
    from replay.forget import Erasure


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--content", action="store_true", help="erase prompts, answers and tools' text alone")
    arguments.add_where(parser, "user, project, session or agent")
    add("--until", metavar="DAY", help="pick sessions that were last active on or before this day")
    add("--tz", metavar="ZONE", help="the zone of that day (default: local)")
    add("--yes", action="store_true", help="do not ask")
    arguments.add_format(parser, "text", "json")


def run(args: Namespace) -> int:
    erasure = api.forget(
        content=args.content,
        where=by_key(args.where),
        confirm=None if args.yes else _ask,
        until=args.until,
        tz=args.tz,
        config=Config(),
        watcher=console.Console(),
    )
    if not erasure.is_done:
        raise UsageError("nothing was erased. Answer yes, or add --yes")
    if args.format == "json":
        sessions = [session._asdict() for session in erasure.sessions]
        print(console.as_json(erasure._asdict() | {"sessions": sessions}))
    elif erasure.sessions or erasure.recordings:
        print(f"{_listing(erasure)}\n\nErased {_extent(erasure)}.")
        print("The agents' own files, and what has been sent or exported, are as they were.")
    else:
        print("Nothing to erase: " + ("no content is held." if args.content else "none matches."))
    return 0


def _ask(erasure: "Erasure") -> bool:
    later = "" if erasure.content_only else " They are never read in or sent again."
    print(_listing(erasure), file=sys.stderr)
    print(
        f"\nErase {_extent(erasure)} for good?{later} [y/N] ", end="", file=sys.stderr, flush=True
    )
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _extent(erasure: "Erasure") -> str:
    recordings = plural(erasure.recordings, "recording")
    what = f"{plural(len(erasure.sessions), 'session')}, with {recordings}"
    what = f"the content of {what}" if erasure.content_only else what
    stores = erasure.path_stores
    damaged = f", and {plural(erasure.damaged_files, 'damaged file')} of the store"
    return (
        what
        + f", and {plural(stores, 'store')} of PATHs" * bool(stores)
        + damaged * bool(erasure.damaged_files)
    )


def _listing(erasure: "Erasure") -> str:
    sessions = sorted(erasure.sessions, key=lambda session: -session.last_activity)
    columns = [Column(key.title(), key) for key in ("session", "user", "project")]
    rows = [session._asdict() for session in sessions[: console.MAX_LISTED]]
    more = len(sessions) - len(rows)
    return table(columns, rows, None, console.width()) + f"\nand {more:,} more" * bool(more)
