"""Writes that a platform is waiting for. Slack and Discord give up after three seconds.

Urgent jobs keep their order among themselves, and go ahead of most other jobs in the store's queue.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

is_urgent: ContextVar[bool] = ContextVar("is_urgent", default=False)


@contextlib.contextmanager
def urgently() -> Iterator[None]:
    token = is_urgent.set(True)
    try:
        yield
    finally:
        is_urgent.reset(token)
