"""Helpers for asyncio tasks: owning, cancelling and waiting for them, and urgent writes."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextvars import ContextVar, copy_context
from typing import Any

CANCEL_AGAIN_SECONDS = 2


is_urgent: ContextVar[bool] = ContextVar("is_urgent", default=False)


class TaskSet:
    """Background tasks that can be added and removed while the gateway runs.

    They run only while `run` does, and an error in one of them is raised there.
    """

    def __init__(self) -> None:
        self._jobs: dict[object, Callable[[], Coroutine[Any, Any, object]]] = {}
        self._tasks: dict[object, asyncio.Task[object]] = {}
        self._group: asyncio.TaskGroup | None = None
        self._context = copy_context()  # A task must not inherit the request that added it.

    def add(self, key: object, job: Callable[[], Coroutine[Any, Any, object]]) -> None:
        self._jobs[key] = job
        if self._group:
            task = self._group.create_task(job(), context=self._context.copy())
            self._tasks[key] = task
            task.add_done_callback(lambda _: self._forget(key, task))

    async def remove(self, key: object) -> None:
        """Cancel the task with this key, if there is one, and wait for its end."""
        self._jobs.pop(key, None)
        if task := self._tasks.pop(key, None):
            await cancel_and_wait([task])

    async def run(self) -> None:
        """Run the tasks until cancelled."""
        async with asyncio.TaskGroup() as self._group:
            try:
                for key, job in list(self._jobs.items()):
                    self.add(key, job)
                await asyncio.Event().wait()
            finally:
                self._group = None

    def _forget(self, key: object, task: asyncio.Task[object]) -> None:
        if self._group and self._tasks.get(key) is task:
            del self._jobs[key], self._tasks[key]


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
