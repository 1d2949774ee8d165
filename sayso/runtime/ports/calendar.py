"""The port that says when a schedule is next due."""

from collections.abc import Iterator
from typing import Protocol
from zoneinfo import ZoneInfo


class Calendar(Protocol):
    def default_zone(self) -> str:
        """The name of the zone for a schedule that names none."""

    def times(self, cron: str, zone: ZoneInfo, after: float) -> Iterator[float]:
        """Every time of a cron line after this one, rising. Raises `Invalid` for a bad line."""
