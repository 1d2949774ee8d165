"""The runtime's errors. Their messages are written to be shown to people."""

import contextlib
from collections.abc import Iterator


class Refused(Exception):
    """The request was understood and rejected, and nothing was changed. This class is public."""

    def __init__(self, text: str, *, field: str | None = None) -> None:
        super().__init__(text)
        self.field = field  # The API's name for the field that caused the error, if one did.


class Invalid(Refused):
    """The request's input is not valid."""


class NotFound(Refused):
    """The object does not exist, or this person may not know that it exists."""


class Forbidden(Refused):
    """This person does not have the right to do this."""


class Conflict(Refused):
    """The object's current state does not allow the request."""


class Outdated(Refused):
    """The change is based on a version of the object that has since been replaced."""


class OverLimit(Refused):
    """A budget, a quota or a rate limit has been reached."""


class StoreUnavailable(Exception):
    """The store cannot be used right now, for example because the disk is full.

    Nothing was changed, unless the connection to PostgreSQL was lost during a commit. The message
    then says that the outcome is unknown. This class is public.
    """


class RowLocked(StoreUnavailable):
    """Another transaction holds a lock that this transaction needs. Other work is not affected."""

    def __init__(self, target: str) -> None:
        super().__init__(f"Another transaction holds a lock on {target}. Try again in a moment.")
        self.target = target  # A table, or the kind of a named lock. It is safe to show to anyone.


@contextlib.contextmanager
def for_field(field: str) -> Iterator[None]:
    """Attribute any `Refused` that the block raises to this field, unless it already names one."""
    try:
        yield
    except Refused as refusal:
        refusal.field = refusal.field or field
        raise
