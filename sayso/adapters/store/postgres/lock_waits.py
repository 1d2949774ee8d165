"""Tracks which tables keep transactions waiting for a lock, for the health report."""

import logging
import time

log = logging.getLogger(__name__)

GAP_SECONDS = 1.5  # Work that is held up tries again sooner than this, so a longer gap ends a wait.
SHOWN_AFTER_SECONDS = 1  # A shorter wait is ordinary.


class LockWaits:
    def __init__(self) -> None:
        self._waits: dict[str, tuple[float, float]] = {}  # The first and the latest failed try.

    def note(self, target: str) -> None:
        """A transaction has failed to get a lock on this table, or a named lock of this kind."""
        now = time.monotonic()
        first, latest = self._waits.get(target, (now, now))
        if now - latest > GAP_SECONDS:
            first = latest = now
        if latest - first < SHOWN_AFTER_SECONDS <= now - first:
            log.warning("Work is waiting for a lock on %s. pg_locks shows who holds it.", target)
        self._waits[target] = first, now

    def describe(self) -> str | None:
        now = time.monotonic()
        found = [
            f"{target} for {now - first:.0f} s"
            for target, (first, latest) in self._waits.items()
            if now - latest <= GAP_SECONDS and latest - first >= SHOWN_AFTER_SECONDS
        ]
        return f"work has been waiting for a lock on {', '.join(found)}" if found else None
