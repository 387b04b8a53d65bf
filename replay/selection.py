"""Which days and which agent a job covers."""

import os
import re
import time
from datetime import date, datetime, timedelta, tzinfo
from typing import NamedTuple

from replay.agents import AGENTS
from replay.errors import UsageError

DAY_MS = 86_400_000
END_OF_TIME = 2**62


class Selection(NamedTuple):
    #: Epoch milliseconds, the end excluded.
    start: int = 0
    end: int = END_OF_TIME
    agent: str | None = None
    #: None is the machine's own.
    zone: tzinfo | None = None

    @classmethod
    def parse(
        cls,
        since: date | str | None = None,
        until: date | str | None = None,
        agent: str | None = None,
        tz: str | None = None,
    ) -> "Selection":
        if agent and agent not in AGENTS:
            raise UsageError(f"unknown agent {agent!r}. Accepted: {', '.join(AGENTS)}")
        zone = _zone(tz)
        start = midnight(_day(since, zone), zone) if since else 0
        end = midnight(_day(until, zone) + timedelta(1), zone) if until else END_OF_TIME
        if start >= end:
            raise UsageError(f"--since {since} is after --until {until}")
        return cls(start, end, agent, zone)

    @property
    def zone_name(self) -> str:
        local = os.environ.get("TZ", "").lstrip(":") or "/".join(dict.fromkeys(time.tzname))
        return str(self.zone or local)

    def moment(self, milliseconds: int) -> datetime:
        return datetime.fromtimestamp(milliseconds / 1000, self.zone).astimezone(self.zone)


def midnight(day: date, zone: tzinfo | None) -> int:
    return round(datetime(day.year, day.month, day.day, tzinfo=zone).timestamp() * 1000)


def _zone(name: str | None) -> tzinfo | None:
    if name in (None, "local"):
        return None
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(str(name))
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        import difflib

        close = difflib.get_close_matches(str(name), zoneinfo.available_timezones(), cutoff=0.5)
        examples = ", ".join(close or ["Europe/Berlin", "America/New_York"])
        raise UsageError(
            f"unknown time zone {name!r}. Accepted: local, UTC, or an IANA name such as {examples}"
        ) from None


def _day(value: date | str, zone: tzinfo | None) -> date:
    text = str({"today": "0d", "yesterday": "1d"}.get(str(value), value))
    if ago := re.fullmatch(r"(\d{1,4})d", text):
        return datetime.now(zone).date() - timedelta(int(ago[1]))
    try:
        day = date.fromisoformat(text)
    except ValueError:
        raise UsageError(
            f"unknown date {text!r}. Accepted: YYYY-MM-DD, today, yesterday, or days ago as in 7d"
        ) from None
    return min(max(day, date(1970, 1, 3)), date(2999, 1, 1))
