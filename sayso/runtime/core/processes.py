"""The stored record of a background command."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class BackgroundProcess:
    """A command that keeps running after its call has returned."""

    id: str
