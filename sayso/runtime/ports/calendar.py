"""The port that says when a schedule is next due."""

from typing import Protocol


class Calendar(Protocol):
    pass
