"""Which days and which agent a job covers."""

import calendar
import re
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, timedelta, tzinfo
from typing import NamedTuple

from replay.agents import AGENTS
from replay.config import Config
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
    zone_name: str = ""

    @classmethod
    def parse(
        cls,
        config: Config,
        since: date | str | None = None,
        until: date | str | None = None,
        agent: str | None = None,
        tz: str | None = None,
    ) -> "Selection":
        if agent and agent not in AGENTS:
            raise UsageError(f"unknown agent {agent!r}. Accepted: {', '.join(AGENTS)}")
        zone = _local_zone(config) if tz in (None, "local") else _zone(str(tz))
        start = midnight(_days(since, zone)[0], zone) if since else 0
        end = midnight(_days(until, zone)[1] + timedelta(1), zone) if until else END_OF_TIME
        if start >= end:
            raise UsageError(f"--since {since} is after --until {until}")
        local = (config.get("TZ") or "").lstrip(":") or "/".join(dict.fromkeys(time.tzname))
        return cls(start, end, agent, zone, str(zone or local))

    def moment(self, milliseconds: int) -> datetime:
        return datetime.fromtimestamp(milliseconds / 1000, self.zone).astimezone(self.zone)

    def today(self) -> date:
        return self.moment(round(time.time() * 1000)).date()

    def this_month(self) -> "Selection":
        return self.month_of(self.today())

    def month_of(self, day: date) -> "Selection":
        return self.between(first := day.replace(day=1), _months_later(first, 1))

    @property
    def is_bounded(self) -> bool:
        return bool(self.start) or self.end < END_OF_TIME

    def dates(self) -> tuple[date, date]:
        """The first day and the last, of a period that has both ends."""
        return self.moment(self.start).date(), self.moment(self.end - 1).date()

    def with_period_before(self) -> tuple["Selection", "Selection", Callable[[date], date]]:
        """This period, the one before it, and a function from that one's days to this one's.

        Whole months go against as many months, also if the last is not over. With no first day, the
        period is the month of the last.
        """
        first, last = self.days()
        first, end = first or last.replace(day=1), last + timedelta(1)
        is_open = last == self.today() and (self.end >= self.this_month().end)
        if first.day == 1 and (end.day == 1 or (is_open and first == last.replace(day=1))):
            months = (last.year - first.year) * 12 + last.month - first.month + 1
            before = self.between(_months_later(first, -months), first)
            return self.between(first, end), before, lambda day: _months_later(day, months)
        length = max(end - first, timedelta(1))
        return (
            self.between(first, end),
            self.between(first - length, first),
            lambda day: day + length,
        )

    def between(self, first: date, end: date) -> "Selection":
        """This selection from `first` up to, and not including, the day `end`."""
        return self._replace(start=midnight(first, self.zone), end=midnight(end, self.zone))

    def days(self) -> tuple[date | None, date]:
        """The first day, if there is one, and the last, which is today at the latest."""
        last = self.moment(self.end - 1).date() if self.end < END_OF_TIME else date.max
        return self.moment(self.start).date() if self.start else None, min(last, self.today())


def midnight(day: date, zone: tzinfo | None) -> int:
    return round(datetime(day.year, day.month, day.day, tzinfo=zone).timestamp() * 1000)


def _months_later(day: date, months: int) -> date:
    """The same day so many months later, or that month's last."""
    year, month = divmod(day.year * 12 + day.month - 1 + months, 12)
    return date(year, month + 1, min(day.day, calendar.monthrange(year, month + 1)[1]))


def _local_zone(config: Config) -> tzinfo | None:
    with suppress(UsageError):  # the C library knows forms that name no zone
        return _zone(config.other_zone.lstrip(":")) if config.other_zone else None
    return None


def _zone(name: str) -> tzinfo:
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        import difflib

        close = difflib.get_close_matches(name, zoneinfo.available_timezones(), cutoff=0.5)
        examples = ", ".join(close or ["Europe/Berlin", "America/New_York"])
        raise UsageError(
            f"unknown time zone {name!r}. Accepted: local, UTC, or an IANA name such as {examples}"
        ) from None


def _days(value: date | str, zone: tzinfo | None) -> tuple[date, date]:
    """The days that a value names: the first and the last of a month, or one day twice."""
    if re.fullmatch(r"\d{4}-(0[1-9]|1[0-2])", str(value)):
        first = _day(f"{value}-01", zone)
        return first, _months_later(first, 1) - timedelta(1)
    return (day := _day(value, zone)), day


def _day(value: date | str, zone: tzinfo | None) -> date:
    text = str({"today": "0d", "yesterday": "1d"}.get(str(value), value))
    if ago := re.fullmatch(r"(\d{1,4})d", text):
        return datetime.now(zone).date() - timedelta(int(ago[1]))
    try:
        day = date.fromisoformat(text)
    except ValueError:
        raise UsageError(
            f"unknown date {text!r}. Accepted: YYYY-MM-DD, YYYY-MM, today, yesterday, or as in 7d"
        ) from None
    return min(max(day, date(1970, 1, 3)), date(2999, 1, 1))
