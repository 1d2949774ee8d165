"""Evaluates cron expressions with standard cron semantics, using APScheduler's triggers.

APScheduler interprets an expression differently from cron. Its weekday 0 is Monday, it requires
both the day of the month and the weekday to match, it reads `mon#2` as `mon`, and it fires twice in
an hour that daylight saving repeats. So this module parses the expression itself and gives
APScheduler plain lists of values. Fixed hours are computed in UTC and then read as local time.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.i18n import Text

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()
_WEEKDAYS = "sun mon tue wed thu fri sat".split()
_MONTH_LENGTHS = (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_PART = re.compile(r"(?:\*|(\w{1,3})(?:-(\w{1,3}))?)(?:/(\d{1,2}))?", re.ASCII)


@dataclass(frozen=True, slots=True)
class _Field:
    name: str
    low: int
    high: int
    names: list[str] | None = None

    def values(self, text: str) -> set[int]:
        return {value for part in text.split(",") for value in self._parse_range(part)}

    def _parse_range(self, part: str) -> range:
        if not (found := _PART.fullmatch(part)):
            raise self._error(part)
        first, last, step = found.groups()
        start = self._number(first, part) if first else self.low
        if last:
            end = self._number(last, part)
        elif step or not first:
            end = self.high
        else:
            end = start
        if self.names is _WEEKDAYS and start > end == 0:
            end = 7  # Sunday at the end of a range, as in `fri-sun`.
        if start > end or not 0 < int(step or 1) <= self.high - self.low + 1:
            raise self._error(part)
        return range(start, end + 1, int(step or 1))

    def _number(self, word: str, part: str) -> int:
        if self.names and word in self.names:
            return self.low + self.names.index(word)
        if not (word.isdigit() and self.low <= int(word) <= self.high):
            raise self._error(part)
        return int(word)

    def _error(self, part: str) -> Invalid:
        names = f" or {self.names[0]} to {self.names[-1]}" if self.names else ""
        high = f"{self.high}{names}"
        return Invalid(
            Text(
                "The cron line's {field} cannot be {part}. It takes {low} to {high}, as *, a "
                "value, a rising range (a-b), a step within that (*/n) or a list.",
                field=self.name,
                part=repr(part),
                low=self.low,
                high=high,
            )
        )


_MINUTE, _HOUR = _Field("minute", 0, 59), _Field("hour", 0, 23)
_DAY, _MONTH = _Field("day of the month", 1, 31), _Field("month", 1, 12, _MONTHS)
_WEEKDAY = _Field("day of the week", 0, 7, _WEEKDAYS)


class CronCalendar:
    def __init__(self, zone: str | None) -> None:
        self._zone = zone

    def default_zone(self) -> str:
        if self._zone is None:
            try:
                system_zone = str(_trigger().timezone)
            except ZoneInfoNotFoundError:  # TZ holds a rule, such as CST-8.
                system_zone = ""
            # The machine's zone may have no IANA name.
            self._zone = system_zone if "/" in system_zone else "UTC"
        return self._zone

    def times(self, cron: str, zone: ZoneInfo, after: float) -> Iterator[float]:
        """Yield the timestamps after `after` at which a cron expression fires."""
        triggers, hourly = _triggers(cron, zone)
        return _fire_times(triggers, after) if hourly else _wall_clock_times(triggers, zone, after)


def _fire_times(triggers: list[Any], after: float) -> Iterator[float]:
    while True:
        now = datetime.fromtimestamp(after // 1 + 1, UTC)
        yield (after := min(t.get_next_fire_time(None, now).timestamp() for t in triggers))


def _wall_clock_times(triggers: list[Any], zone: ZoneInfo, after: float) -> Iterator[float]:
    """Yield local fire times as cron does when daylight saving starts or ends.

    A skipped time fires when the clock jumps, and a repeated time fires once.
    """
    start = datetime.fromtimestamp(after, zone).replace(tzinfo=UTC)
    for timestamp in _fire_times(triggers, start.timestamp()):
        wall = datetime.fromtimestamp(timestamp, UTC).replace(tzinfo=zone)
        while wall.astimezone(UTC).astimezone(zone) != wall:
            wall += timedelta(minutes=1)
        if wall.timestamp() > after:
            yield (after := wall.timestamp())


@functools.lru_cache(maxsize=256)
def _triggers(cron: str, zone: ZoneInfo) -> tuple[list[Any], bool]:
    """Return the expression's alternative triggers, and whether it fires in every hour."""
    fields = _SHORTHANDS.get(cron.lower(), cron.lower()).split()
    if len(fields) != 5:
        raise Invalid(
            Text(
                "A cron line has five fields (minute, hour, day of the month, month, day of the "
                "week), as in '0 8 * * 1', so it runs once a minute at most. This has {count}.",
                count=len(fields),
            )
        )
    minute, hour, day, month, weekday = fields
    hours, months = _HOUR.values(hour), _MONTH.values(month)
    hourly = len(hours) == 24
    make = functools.partial(
        _trigger,
        zone if hourly else UTC,
        minute=_format_values(_MINUTE.values(minute)),
        hour=_format_values(hours),
        month=_format_values(months),
    )
    longest = max(_MONTH_LENGTHS[number - 1] for number in months)
    days = "last" if day == "l" else _format_values({n for n in _DAY.values(day) if n <= longest})
    weekdays = _format_values({(number - 1) % 7 for number in _WEEKDAY.values(weekday)})
    # If both fields are restricted, cron fires when either matches.
    if not (day.startswith("*") or weekday.startswith("*")):
        return [make(day_of_week=weekdays), *([make(day=days)] if days else [])], hourly
    if not days:
        raise Invalid(
            Text(
                "The cron line would never run: month {month} has no day {day}.",
                month=month,
                day=day,
            )
        )
    return [make(day=days, day_of_week=weekdays)], hourly


def _format_values(values: set[int]) -> str:
    if len(values) > 1 and max(values) - min(values) == len(values) - 1:
        # A range is faster, since a trigger tries each list item.
        return f"{min(values)}-{max(values)}"
    return ",".join(map(str, values))


def _trigger(zone: tzinfo | None = None, **fields: str) -> Any:
    from apscheduler.triggers.cron import CronTrigger  # type: ignore[import-untyped]

    return CronTrigger(timezone=zone, **fields)
