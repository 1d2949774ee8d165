"""Cron lines, times and zones mean what people expect, or are explained."""

import itertools
import random
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from sayso.adapters.cron import CronCalendar
from sayso.runtime.core.errors import Invalid
from sayso.runtime.schedules import timing

CALENDAR = CronCalendar("Asia/Tokyo")
NEW_YORK = "America/New_York"
NOW = datetime.fromisoformat("2027-01-01 12:00Z").timestamp()  # A Friday.


def runs(cron, count, start="2027-01-01 12:00", zone=NEW_YORK, form="%m-%d %H:%M%z"):
    zone = ZoneInfo(zone)
    times = CALENDAR.times(
        cron, zone, datetime.fromisoformat(start).replace(tzinfo=zone).timestamp()
    )
    return [f"{datetime.fromtimestamp(t, zone):{form}}" for t in itertools.islice(times, count)]


@pytest.mark.parametrize(
    ("cron", "days"),
    [
        ("0 8 * * 1", "Mon04 Mon11"),
        ("0 8 * * 0", "Sun03 Sun10"),
        ("0 8 * * 7", "Sun03 Sun10"),
        ("0 8 * * 5-7", "Sat02 Sun03 Fri08"),
        ("0 8 * * 0-1", "Sun03 Mon04 Sun10"),
        ("0 8 * * FRI-Sun", "Sat02 Sun03 Fri08"),
        ("0 8 * * mon-fri/2", "Mon04 Wed06 Fri08 Mon11"),
        ("0 8 * * */3", "Sat02 Sun03 Wed06"),
        ("0 8 13 * 5", "Fri08 Wed13 Fri15"),
        ("0 8 */2 * 1", "Mon11 Mon25"),
        ("0 8 30 feb 1", "Mon01 Mon08"),
        ("0 8 L * *", "Sun31 Sun28"),
        ("0 8 29 2 *", "Tue29 Sun29"),
        ("0 */24 * jan/6 *", "Sat02 Sun03"),
        ("@weekly", "Sun03 Sun10"),
    ],
)
def test_days_are_crons_own(cron, days):
    assert runs(cron, len(days.split()), form="%a%d") == days.split()


def test_a_fixed_time_runs_once_on_the_days_that_the_clock_changes():
    assert runs("30 2 * * *", 2, "2027-03-14") == ["03-14 03:00-0400", "03-15 02:30-0400"]
    assert runs("0,30 2,3 * * *", 3, "2027-03-14")[:2] == ["03-14 03:00-0400", "03-14 03:30-0400"]
    assert runs("30 1 * * *", 2, "2027-11-07") == ["11-07 01:30-0400", "11-08 01:30-0500"]
    second_time_round = datetime.fromisoformat("2027-11-07 01:10-05:00").timestamp()
    following = next(CALENDAR.times("30 1 * * *", ZoneInfo(NEW_YORK), second_time_round))
    assert following - second_time_round == 24 * 3600 + 20 * 60


@pytest.mark.parametrize(
    ("zone", "day"),
    [
        (NEW_YORK, "2027-03-13"),
        (NEW_YORK, "2027-11-06"),
        ("America/Santiago", "2027-04-03"),  # At midnight.
        ("America/Santiago", "2027-09-04"),
        ("Australia/Lord_Howe", "2027-04-03"),  # By half an hour.
        ("Australia/Lord_Howe", "2027-10-02"),
    ],
)
def test_a_line_for_every_hour_keeps_its_pace_when_the_clock_changes(zone, day):
    start = datetime.fromisoformat(day).timestamp()
    times = list(itertools.islice(CALENDAR.times("*/15 * * * *", ZoneInfo(zone), start), 250))
    assert {later - earlier for earlier, later in itertools.pairwise(times)} == {900}


def test_random_lines_agree_with_a_walk_through_the_calendar():
    chance = random.Random(5)
    for _ in range(60):
        hours, days = chance.sample(range(24), 2), chance.sample(range(1, 32), chance.randrange(3))
        months, weekdays = (
            chance.sample(range(1, 13), 6),
            chance.sample(range(8), chance.randrange(3)),
        )
        cron = " ".join(",".join(map(str, f)) or "*" for f in ([7], hours, days, months, weekdays))
        expected = []
        for day in (datetime.fromisoformat("2027-01-01") + timedelta(n) for n in range(730)):
            fits = day.day in days or day.isoweekday() % 7 in [n % 7 for n in weekdays]
            if day.month in months and (fits or not (days or weekdays)):
                expected += [f"{day:%F} {hour:02}:07" for hour in sorted(hours)]
        expected = expected[:20]
        assert runs(cron, len(expected), "2027-01-01", "Asia/Kolkata", "%F %R") == expected, cron


@pytest.mark.parametrize(
    ("given", "echo"),
    [
        ({"at": " 2027-01-02t09:00 "}, "once, in Asia/Tokyo: Saturday 2027-01-02 09:00 JST"),
        ({"at": "2027-01-02 09:00Z", "timezone": "europe/berlin"}, "2027-01-02 10:00 CET"),
        ({"in_seconds": 90, "cron": "", "timezone": "utc"}, "in UTC: Friday 2027-01-01 12:01"),
        ({"cron": " 0  8\t* * 1\r\n", "in_seconds": 0}, "Monday 2027-01-04 08:00 JST; Monday"),
    ],
)
def test_the_next_runs_are_said_back(given, echo):
    assert echo in timing.describe(CALENDAR, timing.parse(CALENDAR, NOW, **given), NOW)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "exactly one"),
        ({"cron": "@daily", "in_seconds": 5}, "exactly one"),
        ({"cron": "*/5 * * * * *"}, "five fields.*This has 6"),
        ({"cron": "60 8 * * *"}, "minute cannot be '60'. It takes 0 to 59"),
        ({"cron": "*/90 * * * *"}, "minute cannot be"),
        ({"cron": "*/0 * * * *"}, "minute cannot be"),
        ({"cron": "０ 8 * * *"}, "minute cannot be"),
        ({"cron": "0 22-2 * * *"}, "hour cannot be '22-2'.*rising"),
        ({"cron": "0 8 * * 8"}, "day of the week cannot be '8'"),
        ({"cron": "0 8 * * mon#2"}, "day of the week cannot be 'mon#2'"),
        ({"cron": "0 8 30 2 *"}, "never run"),
        ({"cron": "1," * 300}, "400 characters"),
        ({"cron": "@daily", "timezone": "New York"}, "Did you mean America/New_York"),
        ({"cron": "@daily", "timezone": "Europe/Berlni"}, "Did you mean Europe/Berlin"),
        ({"cron": "@daily", "timezone": "Europe"}, "no time zone"),
        ({"cron": "@daily", "timezone": "../x"}, "no time zone"),
        ({"at": "2026-12-31 09:00"}, "has passed. It is now Friday 2027-01-01 21:00 JST"),
        ({"at": "0001-01-01 00:00"}, "has passed"),
        ({"at": "9999-12-31 23:59"}, "10 years"),
        ({"at": "2027-06-01"}, "not a date with a time"),
        ({"at": "tomorrow 9:00"}, "not a date with a time"),
        ({"in_seconds": -5}, "has passed"),
        ({"in_seconds": float("nan")}, "10 years"),
    ],
)
def test_what_cannot_be_scheduled_is_explained(given, cause):
    with pytest.raises(Invalid, match=cause):
        timing.parse(CALENDAR, NOW, **given)


def test_a_machine_whose_zone_is_only_a_rule_schedules_in_utc(monkeypatch):
    monkeypatch.setenv("TZ", "CST-8")
    monkeypatch.setattr("tzlocal.unix._cache_tz", None)
    assert CronCalendar(None).default_zone() == "UTC"
