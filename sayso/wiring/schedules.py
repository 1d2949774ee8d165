"""The calendar, and the tools for schedules."""

from sayso.adapters.cron import CronCalendar
from sayso.config import Settings
from sayso.runtime.ports.services import Calendar
from sayso.runtime.ports.tool import Tool
from sayso.runtime.schedules.tools import CancelSchedule, ListSchedules, MakeSchedule


def calendar(settings: Settings) -> Calendar:
    return CronCalendar(settings.timezone)


def tools(settings: Settings) -> list[Tool]:
    return [MakeSchedule(calendar(settings)), ListSchedules(), CancelSchedule()]
