"""The time. With several nodes it is the database's, whatever this machine's clock says."""

import time

_offset: float | None = None  # From the monotonic clock, which nobody can set.


def now() -> float:
    return time.time() if _offset is None else time.monotonic() + _offset


def follow(theirs: float, *, within: float) -> None:
    """The database's clock showed this at some moment in the last `within` seconds."""
    global _offset
    if abs(theirs + within / 2 - (ours := now())) > within / 2 + 0.02:
        ours = theirs + within / 2
    _offset = ours - time.monotonic()


def stop_following() -> None:
    global _offset
    _offset = None
