"""The calendar, and the tools for schedules."""

from sayso.config import Settings
from sayso.runtime.ports.calendar import Calendar
from sayso.runtime.ports.tool import Tool


def calendar(settings: Settings) -> Calendar | None:
    return None


def tools(settings: Settings) -> list[Tool]:
    return []
