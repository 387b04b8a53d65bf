"""Installs the nightly job in cron, systemd or launchd, and checks that they will run it."""

import os
import plistlib
import random
import re
import shlex
import subprocess
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, NamedTuple

from replay.config import Config
from replay.errors import ReplayError, UsageError, cause
from replay.runtime import disk
from replay.schedule.nightly import NightlyJob

PREFIX = "replay-"
CRON_DAEMONS = ("cron", "crond", "cronie", "fcron", "dcron")


class Entry(NamedTuple):
    command: list[str]
    #: None for a job that is started every hour, to check whether it is due.
    hour: int | None


class Scheduler(ABC):
    kind: ClassVar[str]
    program: ClassVar[str]

    def __init__(self, config: Config) -> None:
        self.config, self.minute = config, random.randrange(60)

    @abstractmethod
    def text(self, job: NightlyJob) -> str: ...

    @abstractmethod
    def install(self, job: NightlyJob) -> None: ...

    @abstractmethod
    def remove(self, name: str) -> bool:
        """Removes the job. Returns False if it was not there."""

    @abstractmethod
    def commands(self) -> list[Entry]:
        """The entries of the replay jobs that this scheduler has."""

    def obstacle(self) -> str | None:
        """Why this scheduler would run no job at all, or None if it works."""
        return None if self.config.program(self.program) else f"there is no {self.program} command"

    def caveat(self) -> str | None:
        """A warning about when this scheduler would not run a job, or None."""
        return None

    def _call(self, *command: str, text: str = "", harmless: str | None = None) -> str:
        try:
            done = subprocess.run(
                command,
                input=text,
                capture_output=True,
                errors="surrogateescape",
                env=self.config.env | {"LC_ALL": "C"},
            )
        except OSError as error:
            raise ReplayError(f"`{command[0]}` failed: {cause(error)}") from None
        if done.returncode and not (harmless and harmless in done.stderr):
            raise ReplayError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
        return done.stdout


class Cron(Scheduler):
    """Schedules a job with a line in the user's crontab.

    cron never makes up for a time at which the machine slept, so it starts the job every hour with
    `--if-due`.
    """

    kind, program = "cron", "crontab"

    def text(self, job: NightlyJob) -> str:
        if not all(word.isprintable() and "\\%" not in word for word in job.command):
            raise UsageError("a scheduled command cannot hold a line break, or \\ before %")
        command = shlex.join([*job.command, "--if-due"])
        command = command.replace("%", r"\%")  # to cron, a bare % ends the line
        return f"{self.minute} * * * * {command} # {PREFIX}{job.name}"

    def install(self, job: NightlyJob) -> None:
        self._save([*_without(self._lines(), job.name), self.text(job)])

    def remove(self, name: str) -> bool:
        lines = self._lines()
        if changed := _without(lines, name) != lines:
            self._save(_without(lines, name))
        return changed

    def commands(self) -> list[Entry]:
        when = r"(?:@\w+|[^#\s]\S*\s+(?:(\d+)|\S+)(?:\s+\S+){3})"
        entry = re.compile(rf"\s*{when}\s+(.*) # {PREFIX}[\w-]+")
        return [
            Entry(_words(found[2].replace(r"\%", "%")), int(found[1]) if found[1] else None)
            for found in filter(None, map(entry.fullmatch, self._lines()))
        ]

    def obstacle(self) -> str | None:
        import psutil

        if missing := super().obstacle():
            return missing
        # macOS starts it once there is a table, and some systems hide others' processes.
        names = {process.pid: process.info["name"] for process in psutil.process_iter(["name"])}
        is_unknown = sys.platform == "darwin" or 1 not in names
        is_running = not set(names.values()).isdisjoint(CRON_DAEMONS)
        return None if is_running or is_unknown else "no cron daemon is running"

    def _lines(self) -> list[str]:
        """Reads the user's crontab.

        Any failure but an empty table raises: saving would otherwise wipe the user's jobs.
        """
        if not self.config.program(self.program):
            return []
        return self._call("crontab", "-l", harmless="no crontab").removesuffix("\n").split("\n")

    def _save(self, lines: list[str]) -> None:
        self._call("crontab", "-", text="\n".join([*lines, ""]).lstrip("\n"))


def _without(lines: list[str], name: str) -> list[str]:
    return [line for line in lines if not line.endswith(f"# {PREFIX}{name}")]


def _words(line: str) -> list[str]:
    """Splits a command line into words, or returns none if its quoting is broken."""
    with suppress(ValueError):
        return shlex.split(line)
    return []


class _Files(Scheduler):
    """A scheduler whose jobs are files that it is told to load.

    It makes up for a run that was missed while the machine slept.
    """

    @abstractmethod
    def paths(self, name: str) -> list[Path]: ...

    @abstractmethod
    def texts(self, job: NightlyJob) -> list[str]: ...

    @abstractmethod
    def start(self, name: str) -> None: ...

    @abstractmethod
    def stop(self, name: str) -> None: ...

    def text(self, job: NightlyJob) -> str:
        files = self._files(job)
        return "\n".join(f"# {path}\n" * (len(files) > 1) + text for path, text in files.items())

    def install(self, job: NightlyJob) -> None:
        self.remove(job.name)
        for path, text in self._files(job).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            disk.write(path, text.encode())
        try:
            self.start(job.name)
        except ReplayError:
            self.remove(job.name)
            raise

    def remove(self, name: str) -> bool:
        found = [path for path in self.paths(name) if path.exists()]
        if found:
            with suppress(ReplayError):  # it may never have been started
                self.stop(name)
        for path in found:
            path.unlink()
        return bool(found)

    def _files(self, job: NightlyJob) -> dict[Path, str]:
        if not all(word.isprintable() for word in job.command):
            raise UsageError("a scheduled command cannot hold a line break")
        return dict(zip(self.paths(job.name), self.texts(job), strict=True))

    def _installed(self) -> list[Path]:
        pattern = self.paths("*")[0]
        return sorted(pattern.parent.glob(pattern.name))


class Systemd(_Files):
    kind, program = "systemd", "systemctl"

    def paths(self, name: str) -> list[Path]:
        base = self.config.path("XDG_CONFIG_HOME") or self.config.user_home / ".config"
        return [base / "systemd/user" / f"{PREFIX}{name}.{unit}" for unit in ("service", "timer")]

    def texts(self, job: NightlyJob) -> list[str]:
        escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "%": "%%", "$": "$$"})
        command = " ".join(f'"{word.translate(escapes)}"' for word in job.command)
        unit = f"[Unit]\nDescription={job.task[0].title()} Pi and omp sessions\n\n"
        when = f"OnCalendar=*-*-* {job.hour:02}:{self.minute:02}:00\nPersistent=true"
        return [
            f"{unit}[Service]\nType=oneshot\nExecStart={command}\n",
            f"{unit}[Timer]\n{when}\n\n[Install]\nWantedBy=timers.target\n",
        ]

    def commands(self) -> list[Entry]:
        entries = []
        for service in self._installed():
            units = (service, service.with_suffix(".timer"))
            text = "".join(unit.read_text(errors="replace") for unit in units if unit.exists())
            if found := re.search(
                r"^ExecStart=([^\n]*).*^OnCalendar=(?:\S+ (\d+):)?", text, re.M | re.S
            ):
                words = _words(found[1].replace("%%", "%").replace("$$", "$"))
                entries.append(Entry(words, int(found[2]) if found[2] else None))
        return entries

    def obstacle(self) -> str | None:
        if missing := super().obstacle():
            return missing
        try:
            self._call("systemctl", "--user", "show", "--property=Version")
        except ReplayError:
            return "systemd runs no manager for this user"
        return None

    def caveat(self) -> str | None:
        with suppress(ReplayError):
            if "yes" in self._call("loginctl", "show-user", str(os.getuid()), "--property=Linger"):
                return None
        return (
            "systemd runs the job only while you are logged in. `loginctl enable-linger` ends that"
        )

    def start(self, name: str) -> None:
        self._call("systemctl", "--user", "daemon-reload")
        self._call("systemctl", "--user", "enable", "--now", f"{PREFIX}{name}.timer")

    def stop(self, name: str) -> None:
        self._call("systemctl", "--user", "disable", "--now", f"{PREFIX}{name}.timer")


class Launchd(_Files):
    kind, program = "launchd", "launchctl"

    def paths(self, name: str) -> list[Path]:
        return [self.config.user_home / "Library/LaunchAgents" / f"{PREFIX}{name}.plist"]

    def texts(self, job: NightlyJob) -> list[str]:
        agent = {
            "Label": PREFIX + job.name,
            "ProgramArguments": job.command,
            "StartCalendarInterval": {"Hour": job.hour, "Minute": self.minute},
        }
        return [plistlib.dumps(agent).decode()]

    def commands(self) -> list[Entry]:
        found = []
        for path in self._installed():
            with suppress(Exception):  # plistlib names no errors of its own
                agent = plistlib.loads(path.read_bytes())
                hour = int(agent["StartCalendarInterval"]["Hour"])
                found.append(Entry([*map(str, agent["ProgramArguments"])], hour))
        return found

    def start(self, name: str) -> None:
        self._call("launchctl", "bootstrap", f"gui/{os.getuid()}", str(self.paths(name)[0]))

    def stop(self, name: str) -> None:
        self._call("launchctl", "bootout", f"gui/{os.getuid()}/{PREFIX}{name}")


KINDS: dict[str, type[Scheduler]] = {kind.kind: kind for kind in (Cron, Systemd, Launchd)}


def candidates(config: Config, kind: str | None) -> list[Scheduler]:
    """The schedulers to try: the `kind` that is asked for, or else the platform's, best first."""
    usual = ["launchd"] if sys.platform == "darwin" else ["cron", "systemd"]
    return [KINDS[name](config) for name in ([kind] if kind else usual)]


def remove_all(config: Config, name: str, but: Scheduler | None = None) -> list[str]:
    """Removes the job from every scheduler except `but`, and returns the kinds that had it."""
    others = (kind(config) for kind in KINDS.values() if kind is not type(but))
    return [scheduler.kind for scheduler in others if scheduler.remove(name)]
