"""What is set up, what is pending, and what needs a person."""

import json
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from replay import api
from replay.agents import AGENTS
from replay.agents.folders import usual_places
from replay.config import Config
from replay.deliver import backends
from replay.deliver.backends.base import Backend
from replay.deliver.destination import Destination
from replay.deliver.ledger import State
from replay.deliver.live import live_stays
from replay.deliver.options import UploadOptions
from replay.deliver.result import UploadResult
from replay.errors import ReplayError, cause
from replay.forget import held_content
from replay.recorder.install import Slot, agents_found, failure_notes, slot_of
from replay.recorder.sealing import open_journals
from replay.runtime.watcher import Watcher
from replay.schedule import last_run

#: What is wrong, and how to put it right.
Problem = tuple[str, str]
LOW_DISK_BYTES = 10 << 20


def status(
    config: Config, to: str, name: str | None, traces: str | None, watcher: Watcher
) -> dict[str, Any]:
    backend = backends.configured(to, config)
    slots = [slot_of(config, agent, project) for agent in AGENTS for project in (None, Path.cwd())]
    slots = [slot for slot in dict.fromkeys(slots) if slot.is_ours]
    problems = [*_recorder_problems(config, slots), *_setup_problems(config, backend)]
    result = None
    try:
        result = api.upload(
            to=to, destination=name, traces=traces, dry_run=True, config=config, watcher=watcher
        )
        with Destination(config, backend, UploadOptions(name), watcher) as destination:
            problems += _delivery_problems(config, destination, result)
    except (ReplayError, OSError, sqlite3.OperationalError) as error:
        problems += [(cause(error), "Put that right, and run `replay status` again")]
    if (last := last_run.load(config)) and last["exit_code"]:
        why = "; ".join(last["problems"][-3:])
        problems += [
            (f"The last upload failed: {why}", "Run `replay upload` to see if it still does")
        ]
    searched = result.intake.searched if result else usual_places(config, ()).roots
    return {
        "home": str(config.home),
        "folders": [{"path": folder, "exists": os.path.isdir(folder)} for folder in searched],
        "files": result.intake.files if result else 0,
        "sessions": result.sessions if result else 0,
        "recorder": {
            "installed": [{"agent": slot.agent, "path": str(slot.path)} for slot in slots],
            "recordings": len(list(config.recordings.glob("*.parquet"))),
            "open_journals": len(open_journals(config)),
        },
        "content": held_content(config) if result else None,
        "destination": str(backend),
        "read_back": bool(result and result.read_back),
        "pending_spans": result.sent if result else 0,
        "excluded_sessions": result.excluded_sessions if result else 0,
        "held_back": result.held_back if result else 0,
        "traced_live": result.traced_live if result else 0,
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


def _setup_problems(config: Config, backend: Backend) -> Iterator[Problem]:
    if backend.missing:
        yield (
            f"Not set: {', '.join(backend.missing)}",
            "Needed to upload only. Or pick another backend with --to",
        )
    omp_sends_to = config.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or config.get(
        "OTEL_EXPORTER_OTLP_ENDPOINT"
    )
    exports = omp_sends_to and not config.flag("OTEL_SDK_DISABLED")
    with suppress(ValueError):
        same = urlsplit(omp_sends_to or "").netloc == urlsplit(backend.url).netloc
        # Where the variable is ours too, it says nothing unless omp is here to read it.
        if exports and same and (not backend.shares_omp_variables or "omp" in agents_found(config)):
            yield (
                "omp's built-in OpenTelemetry export would send to the same backend in this shell",
                "Start omp with OTEL_SDK_DISABLED=true, or upload with --agent pi",
            )


def _delivery_problems(
    config: Config, destination: Destination, result: UploadResult
) -> Iterator[Problem]:
    for problem in result.all_problems:
        yield problem, "Mend the file, or move it away"
    if destination.backend.has_live_extension:
        for stay in live_stays(config, [os.getcwd()]):
            if stay.until is None:
                yield (
                    f"The live extension is installed at {stay.path}. What it traces is left out",
                    "Remove it to let replay send everything, or keep both",
                )
    ledger = destination.ledger
    if count := ledger.spans_in(State.DOUBT):
        yield f"{count:,} spans are in doubt", "The next upload takes them up"
    if result.set_aside:
        yield (
            f"{result.set_aside:,} spans were twice in doubt: {ledger.last_note(State.SET_ASIDE)}",
            "If they are missing, upload with `--set-aside resend`, or else `--set-aside dismiss`",
        )
    if result.rejected_earlier:
        yield (
            f"{result.rejected_earlier:,} spans were rejected: {ledger.last_note(State.REJECTED)}",
            "Once it would take them, upload with `--set-aside resend`",
        )
    if not destination.backend.missing and (question := destination.question()):
        yield "The next upload will stop and ask", question[0].upper() + question[1:]
