"""A nightly job, and the settings that are saved for it from the user's shell.

A scheduler starts a job with next to no environment.
"""

import json
import os
import re
import shlex
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from replay.agents import folders
from replay.config import Config
from replay.errors import UsageError, cause
from replay.runtime import disk
from replay.schedule import runs
from replay.schedule.runs import Run
from replay.schedule.task import Task
from replay.sources.discovery import is_url

#: Format 1 has the variables alone.
FORMAT = 2
DEFAULT_NAME = "nightly"
#: -P: a folder named `replay` where the job starts must not be imported in our place.
PYTHON_FLAGS = ["-P", "-m", "replay"]
SILENT_DAYS = 3
#: What pyarrow's file systems read, from the process's own variables.
STORAGE_VARIABLES = r"AWS_\w+|AZURE_\w+|GOOGLE_APPLICATION_CREDENTIALS"
_FOR_ANY = "|".join(
    [
        *folders.VARIABLES,
        r"REPLAY_\w+|FI_(PROJECT_NAME|CAPTURE_CONTENT|OTLP_DEBUG)",
        r"(?i:\w+_proxy)|\w+_CA_BUNDLE|SSL_CERT_FILE|TZ",
    ]
)
_HOLDS_PATH = re.compile(
    r".*(HOME|AGENT_DIR|SESSION_DIR|_BUNDLE|_FILE|_CERT_PATH|CERTIFICATE|CLIENT_KEY|_CREDENTIALS)"
)


class NightlyJob(NamedTuple):
    #: Its saved settings, which only the user can read.
    file: Path
    variables: dict[str, str]
    #: As `Task.words` gives it.
    task: list[str]
    python: str = ""
    hour: int = 3
    #: The folders that held sessions when it was saved, and the one that it exports to.
    folders: list[str] = []  # noqa: RUF012
    #: When that was, in epoch seconds.
    saved_at: float = 0

    @classmethod
    def of(
        cls,
        config: Config,
        file: Path,
        task: Task,
        *,
        hour: int,
        variables: Iterable[str],
        sources: list[str],
    ) -> "NightlyJob":
        """Makes a job from the current shell's settings.

        `variables` are regexes for the variables that its destination reads. `sources` are where it
        will look for sessions.
        """
        wanted = re.compile("|".join([_FOR_ANY, *variables]))
        pinned = {
            name: str(config.path(name)) if _HOLDS_PATH.fullmatch(name) else value
            for name, value in config.env.items()
            if value and wanted.fullmatch(name)
        }
        pinned |= {"REPLAY_HOME": str(config.home), "HOME": str(config.user_home)}
        held = [path for path in sources if path != str(config.recordings) and _holds_any(path)]
        return cls(
            file,
            pinned,
            task.words(),
            python=sys.executable,
            hour=hour,
            folders=held,
            saved_at=time.time(),
        )

    @classmethod
    def load(cls, file: Path) -> "NightlyJob":
        try:
            saved = dict(json.loads(file.read_bytes()))
            if saved.pop("format") > FORMAT:
                raise ValueError("a newer replay wrote it")
            saved.setdefault("task", ["upload"])
            saved.setdefault("saved_at", file.stat().st_mtime)
            job = cls(file, **saved)
            return job._replace(variables=dict(job.variables))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{file}: {cause(error)}. Run `replay schedule` again") from None

    def save(self) -> None:
        saved = {"format": FORMAT, **self._asdict()}
        del saved["file"]
        disk.private_folder(self.file.parent)
        disk.write(self.file, json.dumps(saved, indent=1).encode())

    def as_scheduled(self, command: list[str], hour: int | None) -> "NightlyJob":
        """Returns the job with the Python, task and hour of the scheduler's entry.

        The scheduler has the last word on what runs, and format 1 saved none of these.
        """
        task = command[1 + len(PYTHON_FLAGS) :]
        at = task.index("--settings")
        task = [word for word in task[:at] + task[at + 2 :] if word not in ("--quiet", "--if-due")]
        return self._replace(python=command[0], task=task, hour=self.hour if hour is None else hour)

    @property
    def name(self) -> str:
        return self.file.stem.removesuffix("-printed").removeprefix(f"{DEFAULT_NAME}.")

    @property
    def home(self) -> Path:
        return Path(self.variables["REPLAY_HOME"])

    @property
    def config(self) -> Config:
        """The job's configuration, from its saved variables alone: what was unset stays unset."""
        return Config(self.variables)

    @property
    def command(self) -> list[str]:
        own = ["--quiet", "--settings", str(self.file)]
        return [self.python, *PYTHON_FLAGS, *self.task[:1], *own, *self.task[1:]]

    @property
    def parsed(self) -> Task:
        return Task.parse(self.task)

    @property
    def reinstall(self) -> str:
        """The command that sets it up again as it is."""
        flags = [f"--name={self.name}"] * (self.name != DEFAULT_NAME)
        flags += [f"--hour={self.hour}"] * (self.hour != self._field_defaults["hour"])
        return shlex.join(["replay", "schedule", "--install", *flags, *self.task[1:]])

    def runs(self) -> list[Run]:
        """The job's runs, oldest first, including those from before it was last installed."""
        return [run for run in runs.load(self.home) if run.job == self.name]

    def runs_since_saved(self) -> list[Run]:
        return [run for run in self.runs() if run.began.timestamp() >= self.saved_at]

    def is_due(self) -> bool:
        """Whether the job should run now.

        It runs once from its hour until the next day's, and again after a failure that may pass.
        """
        now = datetime.now()
        turn = now.replace(hour=self.hour, minute=0, second=0, microsecond=0)
        turn -= timedelta(turn > now)
        return not any(
            run.is_running or (run.exit_code in (0, 1) and turn <= _local(run.began) <= now)
            for run in self.runs_since_saved()
        )

    def missing_folders(self) -> list[str]:
        """The job's folders that are now missing or empty.

        Empty ones count, since the mount point of a disk that is gone is still there.
        """
        return [folder for folder in self.folders if not _holds_any(folder)]

    def failure(self) -> Run | None:
        """Its latest run that has ended, if that failed."""
        ended = [run for run in self.runs_since_saved() if not run.is_running]
        return ended[-1] if ended and ended[-1].has_failed else None

    def silent_days(self) -> int:
        """The days since the job last began a run or was saved, or 0 if under `SILENT_DAYS`."""
        latest = max([self.saved_at, *(run.began.timestamp() for run in self.runs())])
        with suppress(OSError):  # all that earlier versions noted of a run
            latest = max(latest, os.path.getmtime(self.home / "last-upload.json"))
        days = int(time.time() - latest) // 86_400
        return days if days >= SILENT_DAYS else 0


def settings_file(config: Config, name: str, *, is_printed: bool = False) -> Path:
    """The path of a job's saved settings.

    A job that is only printed has a file of its own, so that printing does not change what an
    installed job runs with.
    """
    stem = name if name == DEFAULT_NAME else f"{DEFAULT_NAME}.{name}"
    return config.home / f"{stem}{'-printed' * is_printed}.json"


def settings_files(config: Config) -> list[Path]:
    return sorted(config.home.glob(f"{DEFAULT_NAME}*.json"))


def saved_jobs(config: Config) -> Iterator[Path]:
    """Yields the settings files of the installed jobs, and of printed ones that somebody runs."""
    files = settings_files(config)
    for file in files:
        twin = file.with_name(file.name.replace("-printed.json", ".json"))
        with suppress(UsageError):
            if twin != file and (twin in files or not NightlyJob.load(file).runs_since_saved()):
                continue
        yield file


def alarm(config: Config) -> str | None:
    """A one-line warning if a job has failed or has not run for days, or else None.

    It only reads files, as every command on a terminal calls it.
    """
    for file in saved_jobs(config):
        job = NightlyJob.load(file)
        what = f"the {job.name} job"
        if failure := job.failure():
            return f"{what} failed on {failure.began:%F}. `replay status` says why"
        if days := job.silent_days():
            return f"{what} has not run for {days} days. `replay status` says why"
    return None


def _local(moment: datetime) -> datetime:
    return moment.astimezone().replace(tzinfo=None)


def _holds_any(path: str) -> bool:
    with suppress(OSError):
        return not is_url(path) and (os.path.isfile(path) or bool(os.listdir(path)))
    return False
