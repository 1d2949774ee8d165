"""Parses when a schedule should run, and describes its times to people."""

import difflib
import functools
import itertools
from datetime import datetime
from zoneinfo import ZoneInfo, available_timezones

from sayso.runtime.core.errors import Invalid, for_field
from sayso.runtime.core.i18n import Text, as_text
from sayso.runtime.core.records import When
from sayso.runtime.ports.services import Calendar

MAX_YEARS, MAX_CHARACTERS = 10, 400
DESCRIBED_TIMES = 3  # How many upcoming times a description lists.


def parse(
    calendar: Calendar,
    now: float,
    *,
    cron: str | None = None,
    at: str | None = None,
    in_seconds: float | None = None,
    webhook: bool | None = None,
    timezone: str | None = None,
) -> When:
    """Parse a schedule's timing.

    Blank values are ignored, since some models fill in every field.
    """
    cron, at, timezone = (" ".join((text or "").split()) for text in (cron, at, timezone))
    if max(map(len, (cron, at, timezone))) > MAX_CHARACTERS:
        raise Invalid(
            Text("A cron line, time or zone has at most {limit} characters.", limit=MAX_CHARACTERS)
        )
    if sum(map(bool, (cron, at, in_seconds, webhook))) != 1:
        raise Invalid("Give exactly one of: a cron line, a time, a delay above 0, a webhook.")
    with for_field("timezone"):
        zone = parse_zone(timezone or calendar.default_zone())
    if cron:
        with for_field("cron"):
            calendar.times(cron, zone, now)
    if cron or webhook:
        return When(zone.key, cron=cron or None)
    timestamp = now + in_seconds if in_seconds else _parse_time(at, zone)
    if timestamp <= now:
        raise Invalid(
            Text(
                "That time has passed. It is now {time} in {zone}.",
                time=local(now, zone.key),
                zone=zone.key,
            ),
            field="at",
        )
    if not timestamp - now <= MAX_YEARS * 366 * 86_400:
        raise Invalid(Text("That is more than {years} years away.", years=MAX_YEARS), field="at")
    return When(zone.key, at=timestamp)


def upcoming(
    calendar: Calendar, when: When, after: float, count: int = DESCRIBED_TIMES
) -> list[float]:
    if when.cron:
        return list(itertools.islice(calendar.times(when.cron, ZoneInfo(when.zone), after), count))
    return [] if when.at is None else [max(when.at, after)]


def describe(calendar: Calendar, when: When, now: float) -> str:
    """Describe when a schedule will run, as a sentence without its full stop."""
    if when.webhook:
        return "It runs whenever its webhook is called"
    times, *later = [local(at, when.zone) for at in upcoming(calendar, when, now)] or [""]
    for time in later:
        times = Text("{times}; {time}", times=times, time=time)
    if when.cron:
        return Text("Next runs, in {zone}: {times}", zone=when.zone, times=times)
    return Text("It runs once, in {zone}: {time}", zone=when.zone, time=times)


def local(timestamp: float, zone: str) -> str:
    at = datetime.fromtimestamp(timestamp, ZoneInfo(zone))
    return Text("{weekday} {time}", weekday=as_text(f"{at:%A}"), time=f"{at:%Y-%m-%d %H:%M %Z}")


def iso(timestamp: float, zone: str) -> str:
    return datetime.fromtimestamp(timestamp, ZoneInfo(zone)).isoformat(timespec="seconds")


def _parse_time(text: str, zone: ZoneInfo) -> float:
    try:
        timestamp = datetime.fromisoformat(text.upper())
    except ValueError:
        timestamp = None
    if timestamp is None or ":" not in text:  # A date alone would be read as midnight.
        raise Invalid(
            Text(
                "{text} is not a date with a time. Write it as 2030-01-31 09:00.", text=repr(text)
            ),
            field="at",
        )
    return (timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=zone)).timestamp()


def parse_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        zones, wanted = _zones(), name.lower().replace(" ", "_")
    if wanted in zones:
        return ZoneInfo(zones[wanted])
    near = [key for key in zones if key.endswith(f"/{wanted}")]
    near = near or difflib.get_close_matches(wanted, zones, 1, 0.8)
    hint = (
        Text("Did you mean {name}?", name=zones[near[0]])
        if near
        else "Use a name such as Europe/Berlin."
    )
    raise Invalid(Text("There is no time zone {name}. {hint}", name=repr(name), hint=as_text(hint)))


@functools.cache
def _zones() -> dict[str, str]:
    return {name.lower(): name for name in sorted(available_timezones())}
