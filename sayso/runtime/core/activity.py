"""The stored state of a run's progress message."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Activity:
    """What a run has done so far."""
