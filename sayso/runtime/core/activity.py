"""The stored state of a run's progress message."""

from dataclasses import dataclass
from typing import Literal

# Appended to the slot of a run's reply once the progress message has taken that slot.
BELOW_PROGRESS = ".next"


@dataclass(frozen=True, slots=True)
class CallLine:
    """One tool call, as a line of the progress message."""

    tool: str
    subject: str  # The start of its main argument, with secrets masked.
    state: Literal["running", "succeeded", "failed", "skipped", "denied", "unknown"]
    nested: bool = False  # Whether a sub-agent made it.


@dataclass(frozen=True, slots=True)
class Activity:
    """What a run has done so far."""

    slot: str | None = None  # The outbox slot of the progress message, once the run has one.
    calls: int = 0  # How many calls have ended, including those of finished sub-agents.
    latest: tuple[CallLine, ...] = ()  # The last few of those calls.
    remarks: tuple[str, ...] = ()  # The last few short texts that the model wrote between calls.
