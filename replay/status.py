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
from replay.errors import ReplayError, UsageError, cause
from replay.forget import held_content
from replay.recorder.install import Slot, agents_found, failure_notes, slot_of
from replay.recorder.sealing import open_journals
from replay.render.text import plural
from replay.runtime.watcher import Watcher
from replay.schedule import runs
from replay.schedule.checkup import Problem, installed_jobs, job_problems
from replay.schedule.nightly import NightlyJob
from replay.schedule.runs import Run
from replay.schedule.schedulers import Scheduler
from replay.schedule.task import Task
from replay.sources.discovery import is_url

LOW_DISK_BYTES = 10 << 20
RECENT_RUNS = 7
#: Uploads by hand have stopped if spans wait and none was made for this long.
IDLE_DAYS = 30


def status(config: Config, asked: Task, watcher: Watcher) -> dict[str, Any]:
    """Gathers everything that `replay status` reports.

    If the shell's own backend settings are incomplete, it shows the nightly job's destination.
    """
    problems: list[Problem] = []
    jobs = installed_jobs(config, problems)
    slots = [slot_of(config, agent, project) for agent in AGENTS for project in (None, Path.cwd())]
    slots = [slot for slot in dict.fromkeys(slots) if slot.is_ours]
    shell, backend = config, backends.configured(asked.to or backends.DEFAULT, config)
    for job, _ in jobs:
        own = job.parsed
        if backend.missing and own.to and asked.to in (None, own.to):
            config, asked = (
                job.config,
                Task(to=own.to, destination=own.destination, traces=own.traces),
            )
            backend = backends.configured(own.to, config)
    problems += _recorder_problems(config, slots)
    # Someone who only wants reports has set none of them.
    unset = backends.configured(asked.to or backends.DEFAULT, Config({"REPLAY_HOME": os.devnull}))
    if backend.missing and (asked.to or len(backend.missing) < len(unset.missing)) and not jobs:
        problems += [(f"Not set: {', '.join(backend.missing)}", "Needed to upload only")]
    problems += _double_export_problems(shell, backend)
    result = _pending(config, asked, watcher, problems)
    log = runs.load(config.home)
    by_hand = _latest_by_hand(log)
    described = [_job_status(*found, shell, watcher, problems) for found in jobs]
    if (last := by_hand.get(str(backend))) and str(backend) not in (
        j["destination"] for j in described
    ):
        problems += _manual_problems(last, result)
    searched = result.intake.searched if result else usual_places(config, ()).roots
    return {
        "home": str(config.home),
        "user": config.get("REPLAY_USER"),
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
        "missing_settings": list(backend.missing),
        "read_back": bool(result and result.read_back),
        "pending_spans": result.sent if result else 0,
        "excluded_sessions": result.excluded_sessions if result else 0,
        "held_back": result.held_back if result else 0,
        "traced_live": result.traced_live if result else 0,
        "last_run": next((run._asdict() for run in reversed(log) if not run.is_running), None),
        "uploads_by_hand": [run._asdict() for run in by_hand.values()],
        "jobs": described,
        "problems": [{"problem": problem, "fix": fix} for problem, fix in dict.fromkeys(problems)],
    }


def _pending(
    config: Config, asked: Task, watcher: Watcher, problems: list[Problem]
) -> UploadResult | None:
    to = asked.to or backends.DEFAULT
    try:
        result = api.upload(
            *asked.paths,
            to=to,
            destination=asked.destination,
            traces=asked.traces,
            since=asked.since,
            agent=asked.agent,
            user=asked.user,
            where=asked.filters,
            dry_run=True,
            config=config,
            watcher=watcher,
        )
        backend, options = (
            backends.configured(to, config),
            UploadOptions(destination=asked.destination),
        )
        with Destination(config, backend, options, watcher) as destination:
            problems += _delivery_problems(config, destination, result)
    except (ReplayError, OSError, sqlite3.OperationalError) as error:
        problems += [(cause(error), "Put that right, and run `replay status` again")]
        return None
    return result


def _job_status(
    job: NightlyJob,
    scheduler: Scheduler | None,
    shell: Config,
    watcher: Watcher,
    problems: list[Problem],
) -> dict[str, Any]:
    problems += job_problems(job, scheduler)
    asked = job.parsed
    destination, pending, has_other_keys = asked.output, None, False
    if not destination:
        ours, theirs = (
            backends.configured(asked.to or backends.DEFAULT, c) for c in (job.config, shell)
        )
        has_other_keys = (
            not theirs.missing and theirs.url == ours.url and theirs.headers != ours.headers
        )
        destination = str(ours)
        if all(is_url(path) or os.path.exists(path) for path in asked.paths):
            pending = _pending(job.config, asked, watcher, problems)
    return {
        "name": job.name,
        "scheduler": scheduler and scheduler.kind,
        "hour": job.hour,
        "command": job.task,
        "settings": str(job.file),
        "destination": destination,
        "has_other_keys": has_other_keys,
        "pending_spans": pending and pending.sent,
        "runs": [
            run._asdict() | {"is_running": run.is_running} for run in job.runs()[-RECENT_RUNS:]
        ],
    }


def _latest_by_hand(log: list[Run]) -> dict[str, Run]:
    """The last upload by hand to each destination.

    One that lacked settings reached no destination, so any later upload takes its place.
    """
    by_hand = [run for run in log if not run.job]
    earlier = [run for run in by_hand[:-1] if run.exit_code != UsageError.exit_code]
    return {run.destination: run for run in (*earlier, *by_hand[-1:])}


def _manual_problems(last: Run, result: UploadResult | None) -> Iterator[Problem]:
    days = (datetime.now().astimezone() - last.began).days
    if last.has_failed:
        yield f"The last upload failed: {last.cause}", "Upload again to see if it still does"
    elif days >= IDLE_DAYS and result and result.sent:
        yield (
            f"The last upload was {days} days ago, and {result.sent:,} spans are pending",
            "Upload, or have it done every night with `replay schedule --install`",
        )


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
        if not config.recordings.is_dir():
            yield f"The folder {config.recordings} is missing", again
        elif not os.access(config.recordings, os.W_OK):
            yield f"The recorder cannot write to {config.recordings}", f"Make it writable. {again}"
        elif shutil.disk_usage(config.recordings).free < LOW_DISK_BYTES:
            yield f"The disk of {config.recordings} is full", "Free some space"
    for file in sorted(notes):
        with suppress(OSError, ValueError, KeyError, TypeError):
            note = json.loads(file.read_bytes())
            when = datetime.fromtimestamp(note["time"] / 1000)
            fix = f"Check the disk, the folder's mode and Python. {again} to clear this"
            yield f"On {when:%F at %R} the recorder {note['problem']}", fix


def _double_export_problems(config: Config, backend: Backend) -> Iterator[Problem]:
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
    if (count := ledger.spans_in(State.DOUBT)) and not ledger.is_in_use():
        yield f"{count:,} spans are in doubt", "The next upload takes them up"
    if result.set_aside:
        yield (
            f"{result.set_aside:,} spans were twice in doubt: {ledger.last_note(State.SET_ASIDE)}",
            "If they are missing, upload with `--set-aside resend`, or else `--set-aside dismiss`",
        )
    if result.rejected_earlier and ledger.has_undismissed_rejections():
        yield (
            f"The backend rejected {plural(result.rejected_earlier, 'span')}:"
            f" {ledger.last_note(State.REJECTED)}",
            "Upload with `--set-aside resend` once it would not, or else `--set-aside dismiss`",
        )
    if not destination.backend.missing and (question := destination.question()):
        yield "The next upload will stop and ask", question[0].upper() + question[1:]
