"""Errors, named for what the caller can do about them. Their text is meant for people."""

import contextlib
from collections.abc import Iterator


class Refused(Exception):
    """Public. The request was understood and turned down. Nothing was changed."""

    def __init__(self, text: str, *, field: str | None = None) -> None:
        super().__init__(text)
        self.field = field  # The one at fault, by its name in the API, where one is.


@contextlib.contextmanager
def about(field: str) -> Iterator[None]:
    """Lay whatever is refused inside to this field."""
    try:
        yield
    except Refused as refusal:
        refusal.field = refusal.field or field
        raise


class Invalid(Refused):
    pass


class NotFound(Refused):
    """It does not exist, or this person may not know that it does."""


class Forbidden(Refused):
    pass


class Conflict(Refused):
    """Not in its present state."""


class OverLimit(Refused):
    pass


class StoreUnavailable(Exception):
    """Public. The store cannot be used just now, as with a full disk. Nothing was changed."""


class RowLocked(StoreUnavailable):
    """Another transaction holds a lock that this one needs. Other work is not affected."""

    def __init__(self, target: str) -> None:
        super().__init__(f"Another transaction holds a lock on {target}. Try again in a moment.")
        self.target = target  # A table, or the kind of a named lock. It is safe to show to anyone.
