"""The nightly job, as cron, systemd and launchd each want it."""

import os
import plistlib
import random
import shlex
import subprocess
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from replay.config import Config
from replay.errors import ReplayError, UsageError
from replay.runtime import disk

NAME = "replay-nightly"


class NightlyJob(NamedTuple):
    command: list[str]
    hour: int
    minute: int

    @classmethod
    def of(cls, flags: list[str], hour: int) -> "NightlyJob":
        # -P: a folder named `replay` where the job starts must not be imported in our place.
        command = [sys.executable, "-P", "-m", "replay", "upload", *flags]
        if not all(word.isprintable() and "\\%" not in word for word in command):
            raise UsageError("a scheduled command cannot hold a line break, or \\ before %")
        return cls(command, hour, random.randrange(60))


class Scheduler(ABC):
    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def text(self, job: NightlyJob) -> str: ...

    @abstractmethod
    def install(self, job: NightlyJob) -> None: ...

    @abstractmethod
    def remove(self) -> bool:
        """False if no job was there."""

    def _call(self, *command: str, text: str = "", harmless: str | None = None) -> str:
        done = subprocess.run(
            command,
            input=text,
            capture_output=True,
            errors="surrogateescape",
            env=self.config.env | {"LC_ALL": "C"},
        )
        if done.returncode and not (harmless and harmless in done.stderr):
            raise ReplayError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
        return done.stdout


class Cron(Scheduler):
    def text(self, job: NightlyJob) -> str:
        command = shlex.join(job.command).replace("%", r"\%")  # to cron, a bare % ends the line
        return f"{job.minute} {job.hour} * * * {command} # {NAME}"

    def install(self, job: NightlyJob) -> None:
        self._save([*self._others(self._lines()), self.text(job)])

    def remove(self) -> bool:
        lines = self._lines() if self.config.program("crontab") else []
        if changed := self._others(lines) != lines:
            self._save(self._others(lines))
        return changed

    def _lines(self) -> list[str]:
        """Any failure but an empty table stops us: saving would then wipe the user's jobs."""
        return self._call("crontab", "-l", harmless="no crontab").removesuffix("\n").split("\n")

    def _others(self, lines: list[str]) -> list[str]:
        return [line for line in lines if not line.endswith(f"# {NAME}")]

    def _save(self, lines: list[str]) -> None:
        self._call("crontab", "-", text="\n".join([*lines, ""]).lstrip("\n"))


class _Files(Scheduler):
    """A scheduler that is given files, and told of them."""

    @abstractmethod
    def files(self, job: NightlyJob) -> dict[Path, str]: ...

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    def text(self, job: NightlyJob) -> str:
        files = self.files(job)
        return "\n".join(f"# {path}\n" * (len(files) > 1) + text for path, text in files.items())

    def install(self, job: NightlyJob) -> None:
        self.remove()
        for path, text in self.files(job).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            disk.write(path, text.encode())
        self.start()

    def remove(self) -> bool:
        found = [path for path in self.files(NightlyJob([], 0, 0)) if path.exists()]
        if found:
            with suppress(ReplayError):  # it may never have been started
                self.stop()
        for path in found:
            path.unlink()
        return bool(found)


class Systemd(_Files):
    def files(self, job: NightlyJob) -> dict[Path, str]:
        base = self.config.path("XDG_CONFIG_HOME") or self.config.user_home / ".config"
        escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "%": "%%", "$": "$$"})
        command = " ".join(f'"{word.translate(escapes)}"' for word in job.command)
        unit = "[Unit]\nDescription=Upload Pi and omp sessions\n\n"
        service = f"{unit}[Service]\nType=oneshot\nExecStart={command}\n"
        timer = (
            f"{unit}[Timer]\nOnCalendar=*-*-* {job.hour:02}:{job.minute:02}:00\nPersistent=true\n\n"
            "[Install]\nWantedBy=timers.target\n"
        )
        folder = base / "systemd/user"
        return {folder / f"{NAME}.service": service, folder / f"{NAME}.timer": timer}

    def start(self) -> None:
        self._call("systemctl", "--user", "daemon-reload")
        self._call("systemctl", "--user", "enable", "--now", f"{NAME}.timer")

    def stop(self) -> None:
        self._call("systemctl", "--user", "disable", "--now", f"{NAME}.timer")


class Launchd(_Files):
    @property
    def _file(self) -> Path:
        return self.config.user_home / "Library/LaunchAgents" / f"{NAME}.plist"

    def files(self, job: NightlyJob) -> dict[Path, str]:
        log = str(self.config.home / "nightly.log")
        agent = {
            "Label": NAME,
            "ProgramArguments": job.command,
            "StartCalendarInterval": {"Hour": job.hour, "Minute": job.minute},
            "StandardOutPath": log,
            "StandardErrorPath": log,
        }
        return {self._file: plistlib.dumps(agent).decode()}

    def start(self) -> None:
        self._call("launchctl", "bootstrap", f"gui/{os.getuid()}", str(self._file))

    def stop(self) -> None:
        self._call("launchctl", "bootout", f"gui/{os.getuid()}/{NAME}")


KINDS: dict[str, type[Scheduler]] = {"cron": Cron, "systemd": Systemd, "launchd": Launchd}


def usual_kind(config: Config) -> str:
    if sys.platform == "darwin":
        return "launchd"
    return (
        "systemd"
        if not config.program("crontab") and os.path.isdir("/run/systemd/system")
        else "cron"
    )


def remove_all(config: Config, but: Scheduler | None = None) -> list[str]:
    """Returns the kinds that had a job."""
    return [name for name, kind in KINDS.items() if kind is not type(but) and kind(config).remove()]
