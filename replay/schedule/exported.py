"""What an export job has written, so that each bundle reaches back as far as anything is new."""

import hashlib
import json
from contextlib import suppress
from datetime import date, timedelta

from replay.job import Job
from replay.runtime import disk
from replay.schedule.nightly import NightlyJob

FORMAT = 1
#: Bundles overlap by this much, so that some may get lost on the way.
OVERLAP = timedelta(7)


class Exported:
    """The saved record of which families an export job has exported, and on which day.

    The day is not enough: a session may turn up long after its last activity, as from a backup.
    """

    def __init__(self, nightly: NightlyJob, job: Job) -> None:
        config, self._selection = job.config, job.selection
        self._file = config.home / f"exported-{nightly.name}.json"
        self._families = job.store.families()
        told = nightly.task, job.user, config.labels, config.share, job.exclusion
        self._signature = hashlib.sha256(repr(told).encode()).hexdigest()[:16]

    def since(self) -> date | None:
        """The first day that the next export must cover, or None for all days.

        It is None on the first run, and after a change of the settings that shape a bundle.
        """
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(self._file.read_bytes())
            if saved["signature"] == self._signature:
                known = set(saved["families"])
                new = (family.last for family in self._families if family.id not in known)
                days = [self._selection.moment(last).date() for last in new if last]
                return min([date.fromisoformat(saved["day"]) - OVERLAP, *days])
        return None

    def save(self) -> None:
        saved = {
            "format": FORMAT,
            "signature": self._signature,
            "day": str(self._selection.today()),
        }
        families = [family.id for family in self._families]
        disk.write(self._file, json.dumps(saved | {"families": families}).encode())
