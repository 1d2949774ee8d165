"""The current time. In a cluster it follows the database's clock, so that all nodes agree."""

import time

_offset: float | None = None  # The database's time minus the monotonic clock, which cannot jump.


def now() -> float:
    """Return the time in seconds since the epoch."""
    return time.time() if _offset is None else time.monotonic() + _offset


def follow(database_time: float, *, within: float) -> None:
    """Follow the database's clock, which showed `database_time` in the last `within` seconds.

    The time is adjusted only if it is off by more than that reading's uncertainty.
    """
    global _offset
    if abs(database_time + within / 2 - (current := now())) > within / 2 + 0.02:
        current = database_time + within / 2
    _offset = current - time.monotonic()


def stop_following() -> None:
    global _offset
    _offset = None
