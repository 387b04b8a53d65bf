"""A bounded log of uploads, and of the scheduled jobs' runs: a line of JSON for each."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from replay.errors import ReplayError
from replay.runtime import disk, leftovers

FORMAT = 1
NAME = "runs.jsonl"
#: For each job, and for each destination of uploads by hand. The latest good run stays too.
KEPT_RUNS = 30
MAX_PROBLEMS, MAX_PROBLEM = 5, 600
#: A process id may have been given out again by then.
MAX_RUNNING_DAYS = 2


class Run(NamedTuple):
    #: When it began, in local time with its offset.
    time: str
    #: None for an upload by hand.
    job: str | None
    destination: str
    pid: int
    #: None until it has ended, and so for ever if it was killed.
    exit_code: int | None = None
    #: Spans that were sent or exported.
    sent: int = 0
    problems: tuple[str, ...] = ()

    @classmethod
    def beginning(cls, job: str | None, destination: str) -> "Run":
        return cls(
            datetime.now().astimezone().isoformat(" ", "milliseconds"),
            job,
            destination,
            os.getpid(),
        )

    @property
    def began(self) -> datetime:
        return datetime.fromisoformat(self.time)

    @property
    def is_running(self) -> bool:
        age = datetime.now().astimezone() - self.began
        is_open = self.exit_code is None and age.days < MAX_RUNNING_DAYS
        return is_open and leftovers.is_running(self.pid)

    @property
    def has_failed(self) -> bool:
        return self.exit_code != 0 and not self.is_running

    @property
    def cause(self) -> str:
        return "; ".join(self.problems[-3:]) or (
            "it was killed" if self.exit_code is None else f"exit {self.exit_code}"
        )


def load(home: Path) -> list[Run]:
    """Reads the log's runs, oldest first. A line that cannot be read is left out."""
    with suppress(OSError):
        return [run for line in (home / NAME).read_bytes().splitlines() for run in _parsed(line)]
    return []


def _parsed(line: bytes) -> Iterator[Run]:
    with suppress(ValueError, TypeError, KeyError):
        fields = json.loads(line)
        run = Run._make(fields[name] for name in Run._fields)
        if run.began.tzinfo:
            yield run._replace(problems=tuple(run.problems))


def save(home: Path, run: Run) -> None:
    """Adds a run to the log, replacing the line that was saved when it began."""
    problems = tuple(problem[:MAX_PROBLEM] for problem in run.problems[-MAX_PROBLEMS:])
    # The run's own outcome matters more than its log.
    with (
        suppress(OSError, ReplayError),
        disk.locked(disk.private_folder(home) / "runs.lock", 10, "the log"),
    ):
        runs = [other for other in load(home) if other[:4] != run[:4]]
        kept = _bounded([*runs, run._replace(problems=problems)])
        lines = (json.dumps({"format": FORMAT, **each._asdict()}) + "\n" for each in kept)
        disk.write(home / NAME, "".join(lines).encode())


def _bounded(runs: list[Run]) -> list[Run]:
    counts, has_good_run, kept = Counter[str](), set[str](), []
    for run in reversed(runs):
        counts[series := run.job or run.destination] += 1
        if counts[series] <= KEPT_RUNS or (run.exit_code == 0 and series not in has_good_run):
            kept.append(run)
        if run.exit_code == 0:
            has_good_run.add(series)
    return kept[: KEPT_RUNS * 20][::-1]
