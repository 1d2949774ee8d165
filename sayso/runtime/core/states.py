"""The statuses of a run, and the transitions that are allowed between them."""

from enum import StrEnum


class Status(StrEnum):
    QUEUED = "QUEUED"
    RUNNING = "RUNNING"
    PAUSE_REQUESTED = "PAUSE_REQUESTED"  # Still running. It pauses at its next checkpoint.
    PAUSED = "PAUSED"  # `Run.pause_reason` says what it waits for.
    # After a crash or a change, a person must decide how it continues.
    RECOVERY_BLOCKED = "RECOVERY_BLOCKED"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"


class FinishReason(StrEnum):
    """How a completed run arrived at its answer."""

    NORMAL = "NORMAL"
    SUMMARIZED = "SUMMARIZED"
    MAX_ITERATIONS_REACHED = "MAX_ITERATIONS_REACHED"
    ERROR_FALLBACK = "ERROR_FALLBACK"


WORKING = (Status.RUNNING, Status.PAUSE_REQUESTED)  # A worker has the run, or died while it did.
ACTIVE = (Status.QUEUED, *WORKING)  # The run is in its session's queue.
# The run has left the queue until something resumes it.
SUSPENDED = (Status.PAUSED, Status.RECOVERY_BLOCKED)
UNFINISHED = (*ACTIVE, *SUSPENDED)
ENDED = (Status.COMPLETED, Status.FAILED, Status.CANCELLED)

_STOPPED = {Status.FAILED, Status.CANCELLED}
TRANSITIONS: dict[Status, set[Status]] = {
    Status.QUEUED: {Status.RUNNING, *SUSPENDED, *_STOPPED},
    Status.RUNNING: {Status.QUEUED, Status.PAUSE_REQUESTED, *SUSPENDED, *ENDED},
    Status.PAUSE_REQUESTED: {Status.RUNNING, Status.PAUSED, *_STOPPED},
    Status.PAUSED: {Status.QUEUED, Status.CANCELLED},
    Status.RECOVERY_BLOCKED: {Status.QUEUED, Status.CANCELLED},
    Status.COMPLETED: set(),
    Status.FAILED: set(),
    Status.CANCELLED: set(),
}
