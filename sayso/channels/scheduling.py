"""`/schedules`."""

from sayso.channels.command import Command
from sayso.runtime.work import Work


def schedules(work: Work, command: Command) -> str:
    return "No schedules."
