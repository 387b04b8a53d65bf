"""What an export job has written, so that each bundle reaches back as far as anything is new."""

import hashlib
import json
from datetime import date, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, cast

from replay.config import Config
from replay.job import Job
from replay.runtime import disk
from replay.schedule.nightly import NightlyJob

if TYPE_CHECKING:
    import polars as pl

FORMAT = 1
#: Bundles overlap by this much, so that some may get lost on the way.
OVERLAP = timedelta(7)


class Exported:
    """The saved record of which families an export job has exported, and on which day.

    The day is not enough: a session may turn up long after its last activity, as from a backup.
    """

    def __init__(self, nightly: NightlyJob, job: Job) -> None:
        config, self._job, self._selection = job.config, job, job.selection
        self._file = record_file(config, nightly.name)
        self._families = [family.id for family in job.store.families()]
        told = nightly.task, job.user, config.labels, config.share, job.exclusion
        self._signature = hashlib.sha256(repr(told).encode()).hexdigest()[:16]

    def since(self) -> date | None:
        """The first day that the next export must cover, or None for all days.

        It is None on the first run, and after a change of the settings that shape a bundle.
        """
        try:
            saved = json.loads(self._file.read_bytes())
            known, day = set(saved["families"]), date.fromisoformat(saved["day"])
            if saved["signature"] != self._signature:
                return None
        except (OSError, ValueError, KeyError, TypeError):
            return None
        new = [family for family in self._families if family not in known]
        ends = (end for _, end in self._job.over_spans(_earliest_end, new, with_ids=False))
        return min([day - OVERLAP, *(self._selection.moment(end).date() for end in ends if end)])

    def save(self) -> None:
        saved = {
            "format": FORMAT,
            "signature": self._signature,
            "day": str(self._selection.today()),
        }
        disk.write(self._file, json.dumps(saved | {"families": self._families}).encode())


def record_file(config: Config, job_name: str) -> Path:
    return config.home / f"exported-{job_name}.json"


def _earliest_end(spans: "pl.LazyFrame") -> int | None:
    """The last activity of the session that ended first, by which `--since` would pick it."""
    ends = spans.select("trace_id", "end").group_by("trace_id").max()
    return cast("int | None", ends.collect()["end"].min())
