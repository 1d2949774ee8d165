"""The time. With several nodes it is the database's, whatever this machine's clock says."""

import time

_offset = 0.0


def now() -> float:
    return time.time() + _offset


def follow(theirs: float, *, within: float) -> None:
    """The database's clock showed this at some moment in the last `within` seconds."""
    global _offset
    if abs(theirs + within / 2 - now()) > within / 2 + 0.02:
        _offset = theirs + within / 2 - time.time()
