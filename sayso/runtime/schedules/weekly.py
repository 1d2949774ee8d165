"""Converts between a cron line and a time of day on some days of the week."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sayso.runtime.core.errors import Invalid

DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_NUMBERS = {name: n % 7 for n, name in enumerate(DAYS, 1)} | {str(n): n for n in range(8)}
_SHORTHANDS = {"@daily": "0 0 * * *", "@weekly": "0 0 * * 0"}


@dataclass(frozen=True, slots=True)
class Weekly:
    time: str  # As HH:MM.
    days: tuple[str, ...]  # In the order of `DAYS`.

    @property
    def is_daily(self) -> bool:
        return self.days == DAYS


def to_cron(time: str, days: Sequence[str] | None) -> str:
    """Return the cron line for a time on these days of the week, or on every day."""
    if not (found := re.fullmatch(r"([01]?[0-9]|2[0-3]):([0-5][0-9])", time.strip())):
        raise Invalid("Write the time of day as HH:MM, such as 09:00.", field="time")
    if days is not None and not days:
        raise Invalid("Choose at least one day.", field="weekdays")
    chosen = "*" if days is None else ",".join(day for day in DAYS if day in days)
    return f"{int(found[2])} {int(found[1])} * * {chosen}"


def from_cron(cron: str | None) -> Weekly | None:
    """Return what a valid cron line means, or None if it is more than a time on some weekdays."""
    line = (cron or "").lower()
    if not (found := re.fullmatch(r"(\d\d?) (\d\d?) \* \* (\S+)", _SHORTHANDS.get(line, line))):
        return None
    minute, hour, weekdays = found.groups()
    numbers: set[int] = set()
    for part in weekdays.replace("*", "1-7").split(","):
        ends = [_NUMBERS.get(end, -1) for end in part.split("-")]
        if -1 in ends:
            return None
        first, last = ends[0], ends[-1]
        numbers.update(range(first, (7 if first > last else last) + 1))  # As in `fri-sun`.
    days = tuple(day for n, day in enumerate(DAYS, 1) if numbers & {n, n % 7})
    return Weekly(f"{int(hour):02}:{int(minute):02}", days)
