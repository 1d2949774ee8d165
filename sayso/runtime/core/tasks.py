"""Helpers for asyncio tasks: cancelling and waiting reliably, and marking writes as urgent."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

CANCEL_AGAIN_SECONDS = 2


is_urgent: ContextVar[bool] = ContextVar("is_urgent", default=False)


async def cancel_and_wait(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel the tasks repeatedly until they end, because a library may swallow a cancellation."""
    pending = set(tasks)
    while pending:
        for task in pending:
            task.cancel()
        _, pending = await asyncio.wait(pending, timeout=CANCEL_AGAIN_SECONDS)


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> bool:
    """Return whether the event is set within the timeout.

    This avoids `asyncio.wait_for`, which in Python 3.11 can lose a cancellation.
    """
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


def retrieve_exception(task: asyncio.Task[Any]) -> None:
    """A done callback that keeps asyncio from logging the error of a task whose caller has left."""
    if not task.cancelled():
        task.exception()


@contextlib.contextmanager
def urgently() -> Iterator[None]:
    """Mark the block's writes as urgent, because a platform is waiting for its acknowledgement.

    Slack and Discord give up after three seconds. Urgent jobs keep their order among themselves,
    and go ahead of most other jobs in the store's queue.
    """
    token = is_urgent.set(True)
    try:
        yield
    finally:
        is_urgent.reset(token)
