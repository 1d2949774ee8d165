"""Waiting and cancelling, where no cancellation may be lost.

Writes that a platform is waiting for. Slack and Discord give up after three seconds.

Urgent jobs keep their order among themselves, and go ahead of most other jobs in the store's queue.
"""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

TIDY_SECONDS = 2


async def end(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel them until they end. A library may swallow the first cancellation."""
    left = set(tasks)
    while left:
        for task in left:
            task.cancel()
        _, left = await asyncio.wait(left, timeout=TIDY_SECONDS)


async def within(event: asyncio.Event, seconds: float | None) -> bool:
    """Whether it is set in time. In 3.11, `wait_for` loses a cancellation that comes just then."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


def mark_as_seen(task: asyncio.Task[Any]) -> None:
    """A done callback for a task whose caller may leave. asyncio would log its error as unseen."""
    if not task.cancelled():
        task.exception()


is_urgent: ContextVar[bool] = ContextVar("is_urgent", default=False)


@contextlib.contextmanager
def urgently() -> Iterator[None]:
    token = is_urgent.set(True)
    try:
        yield
    finally:
        is_urgent.reset(token)
