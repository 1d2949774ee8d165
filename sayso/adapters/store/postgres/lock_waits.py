"""The limit on waiting for a lock, and the record of such waits for the health report."""

import logging
import time

log = logging.getLogger(__name__)

# A transaction waits this long for a lock. Then it releases its own locks and its connection, and
# is retried. So a locked row blocks no other work, and most deadlocks end early.
LOCK_TIMEOUT_MS = 400
# Blocked work is retried more often than this. If no attempt fails for this long, the lock has
# been released.
LOCK_GAP_SECONDS = 2
LOCK_REPORT_SECONDS = 1  # Shorter lock waits are normal, and are not reported.


class LockWaits:
    """Tracks which tables keep transactions waiting for a lock, for the health report."""

    def __init__(self) -> None:
        # The times of the first and the latest failed attempt, by table or kind of lock.
        self._waits: dict[str, tuple[float, float]] = {}

    def note(self, target: str) -> None:
        """Record a failure to get a lock on this table, or a named lock of this kind."""
        now = time.monotonic()
        first, latest = self._waits.get(target, (now, now))
        if now - latest > LOCK_GAP_SECONDS:
            first = latest = now
        if latest - first < LOCK_REPORT_SECONDS <= now - first:
            log.warning("Work is waiting for a lock on %s. pg_locks shows who holds it.", target)
        self._waits[target] = first, now

    @property
    def any_recent(self) -> bool:
        now = time.monotonic()
        return any(now - latest <= LOCK_GAP_SECONDS for _, latest in self._waits.values())

    def describe(self) -> str | None:
        now = time.monotonic()
        found = [
            f"{target} for {now - first:.0f} s"
            for target, (first, latest) in self._waits.items()
            if now - latest <= LOCK_GAP_SECONDS and latest - first >= LOCK_REPORT_SECONDS
        ]
        return f"work has been waiting for a lock on {', '.join(found)}" if found else None
