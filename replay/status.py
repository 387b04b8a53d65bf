"""What is set up, what is pending, and what needs a person."""

import json
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from replay import api
from replay.agents import AGENTS
from replay.agents.folders import usual_places
from replay.config import Config
from replay.deliver.account import Account
from replay.deliver.destination import Destination, destination_of
from replay.deliver.ledger import Ledger, State
from replay.deliver.live import live_stays
from replay.errors import ReplayError, cause
from replay.recorder.install import Slot, agents_found, failure_notes, slot_of
from replay.recorder.sealing import open_journals
from replay.runtime.watcher import Watcher
from replay.schedule import last_run

#: What is wrong, and how to put it right.
Problem = tuple[str, str]
LOW_DISK_BYTES = 10 << 20


def status(config: Config, to: str, name: str | None, watcher: Watcher) -> dict[str, Any]:
    destination = destination_of(config, to, name)
    slots = [slot_of(config, agent, project) for agent in AGENTS for project in (None, Path.cwd())]
    slots = [slot for slot in dict.fromkeys(slots) if slot.is_ours]
    problems = [*_recorder_problems(config, slots), *_setup_problems(config, destination)]
    account = None
    try:
        account = api.upload(to=to, destination=name, dry_run=True, config=config, watcher=watcher)
        problems += _delivery_problems(config, destination, account)
    except (ReplayError, OSError, sqlite3.OperationalError) as error:
        problems += [(cause(error), "Put that right, and run `replay status` again")]
    if (last := last_run.load(config)) and last["exit_code"]:
        why = "; ".join(last["problems"][-3:])
        problems += [
            (f"The last upload failed: {why}", "Run `replay upload` to see if it still does")
        ]
    searched = account.intake.searched if account else usual_places(config, ()).roots
    return {
        "home": str(config.home),
        "folders": [{"path": folder, "exists": os.path.isdir(folder)} for folder in searched],
        "files": account.intake.files if account else 0,
        "sessions": account.sessions if account else 0,
        "recorder": {
            "installed": [{"agent": slot.agent, "path": str(slot.path)} for slot in slots],
            "recordings": len(list(config.recordings.glob("*.parquet"))),
            "open_journals": len(open_journals(config)),
        },
        "destination": repr(destination),
        "pending_spans": account.sent if account else 0,
        "excluded_sessions": account.excluded_sessions if account else 0,
        "held_back": account.held_back if account else 0,
        "traced_live": account.traced_live if account else 0,
        "last_run": last,
        "problems": [{"problem": problem, "fix": fix} for problem, fix in problems],
    }


def _recorder_problems(config: Config, slots: list[Slot]) -> Iterator[Problem]:
    again = "Run `replay install` again"
    notes = set(failure_notes(config))
    for slot in slots:
        settings = slot.settings()
        notes.update(map(Path, settings.get("failureNotes", [])))
        if obstacle := slot.obstacle(config):
            yield obstacle
        if not slot.is_current:
            flag = " --project" if slot.project else ""
            yield (
                f"{slot.path} is from another version of replay",
                f"Run `replay install{flag}` again",
            )
        elif not os.access(settings["python"], os.X_OK):
            yield f"The recorder's Python, {settings['python']}, is missing", again
        elif settings["home"] != str(config.home):
            yield (
                f"{slot.path} records into {settings['home']}",
                f"Set REPLAY_HOME to that. Or: {again}",
            )
    if slots:
        if not (config.recordings.is_dir() and os.access(config.recordings, os.W_OK)):
            yield f"The recorder cannot write to {config.recordings}", f"Make it writable. {again}"
        elif shutil.disk_usage(config.recordings).free < LOW_DISK_BYTES:
            yield f"The disk of {config.recordings} is full", "Free some space"
    for file in sorted(notes):
        with suppress(OSError, ValueError, KeyError, TypeError):
            note = json.loads(file.read_bytes())
            when = datetime.fromtimestamp(note["time"] / 1000)
            fix = f"Check the disk, the folder's mode and Python. {again} to clear this"
            yield f"On {when:%F at %R} the recorder {note['problem']}", fix


def _setup_problems(config: Config, destination: Destination) -> Iterator[Problem]:
    if destination.missing:
        yield (
            f"Not set: {', '.join(destination.missing)}",
            "Needed to upload only. Or add --to otlp",
        )
    omp_sends_to = config.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or config.get(
        "OTEL_EXPORTER_OTLP_ENDPOINT"
    )
    exports = omp_sends_to and not config.flag("OTEL_SDK_DISABLED")
    with suppress(ValueError):
        same = urlsplit(omp_sends_to or "").netloc == urlsplit(destination.url).netloc
        # With --to otlp the variable is ours, and says nothing unless omp is here to read it too.
        if exports and same and (destination.is_future_agi or "omp" in agents_found(config)):
            yield (
                "omp's built-in OpenTelemetry export would send to the same backend in this shell",
                "Start omp with OTEL_SDK_DISABLED=true, or upload with --agent pi",
            )


def _delivery_problems(
    config: Config, destination: Destination, account: Account
) -> Iterator[Problem]:
    for problem in account.all_problems:
        yield problem, "Mend the file, or move it away"
    if destination.is_future_agi:
        for stay in live_stays(config, [os.getcwd()]):
            if stay.until is None:
                yield (
                    f"The live extension is installed at {stay.path}. What it traces is left out",
                    "Remove it to let replay send everything, or keep both",
                )
    with closing(Ledger(destination.ledger_file(config))) as ledger:
        if count := ledger.count(State.DOUBT):
            yield f"{count:,} spans are in doubt", "The next upload takes them up"
        if account.rejected_earlier:
            yield (
                f"{account.rejected_earlier:,} spans were rejected: {ledger.last_rejection()}",
                "Once it would take them, run `replay verify --repair`",
            )
        if not destination.missing and ledger.knows_other_credentials(destination.headers):
            yield (
                "The credentials have changed",
                "Run `replay upload`. It asks if it cannot tell why",
            )
