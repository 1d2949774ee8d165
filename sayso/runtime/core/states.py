"""The states of a run, and the one table of the moves between them."""

from enum import StrEnum


class Status(StrEnum):
    QUEUED = "QUEUED"
    RUNNING = "RUNNING"
    PAUSE_REQUESTED = "PAUSE_REQUESTED"
    PAUSED = "PAUSED"
    RECOVERY_BLOCKED = "RECOVERY_BLOCKED"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"


class FinishReason(StrEnum):
    NORMAL = "NORMAL"
    SUMMARIZED = "SUMMARIZED"
    MAX_ITERATIONS_REACHED = "MAX_ITERATIONS_REACHED"
    ERROR_FALLBACK = "ERROR_FALLBACK"


WORKING = (Status.RUNNING, Status.PAUSE_REQUESTED)  # A worker holds the session, or died doing so.
IN_LANE = (Status.QUEUED, *WORKING)
RESTING = (Status.PAUSED, Status.RECOVERY_BLOCKED)
UNFINISHED = (*IN_LANE, *RESTING)
ENDED = (Status.COMPLETED, Status.FAILED, Status.CANCELLED)

_STOPPED = {Status.FAILED, Status.CANCELLED}
MOVES: dict[Status, set[Status]] = {
    Status.QUEUED: {Status.RUNNING, *RESTING, *_STOPPED},
    Status.RUNNING: {Status.QUEUED, Status.PAUSE_REQUESTED, *RESTING, *ENDED},
    Status.PAUSE_REQUESTED: {Status.RUNNING, Status.PAUSED, *_STOPPED},
    Status.PAUSED: {Status.QUEUED, Status.CANCELLED},
    Status.RECOVERY_BLOCKED: {Status.QUEUED, Status.CANCELLED},
    Status.COMPLETED: set(),
    Status.FAILED: set(),
    Status.CANCELLED: set(),
}
