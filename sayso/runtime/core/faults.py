"""Unforeseen errors in background work: each stays local, and shows in health until it passes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator

from sayso.runtime.core.errors import StoreUnavailable

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.25, 30
SHOWN_SECONDS = 300  # A fault that has not come again for this long leaves the health report.


class Fatal(Exception):
    """No retry can help, so this stops the gateway."""


class Faults:
    """What has been failing on this node, by the name of the task or of the stored row."""

    def __init__(self) -> None:
        self._shown: dict[str, tuple[str, float]] = {}  # The description, and until when.

    @property
    def current(self) -> dict[str, str]:
        now = time.monotonic()
        self._shown = {name: shown for name, shown in self._shown.items() if shown[1] > now}
        return {name: text for name, (text, _) in self._shown.items()}

    def report(self, name: str, error: BaseException, retry_seconds: float = 0) -> None:
        """Health is public, so it gets only the error's type. The log gets its traceback."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, Fatal):
            raise error
        text = f"failed with {type(error).__name__}; see the log"
        if self.current.get(name) != text:
            log.error("%s failed, and other work goes on", name, exc_info=error)
        self._shown[name] = text, time.monotonic() + retry_seconds + SHOWN_SECONDS

    def clear(self, name: str) -> None:
        self._shown.pop(name, None)

    @contextlib.contextmanager
    def contained(self, name: str, retry_seconds: float = 0) -> Iterator[None]:
        """Report an unforeseen error in the block, and go on after it."""
        try:
            yield
        except StoreUnavailable:  # It concerns all work alike, and the store reports it.
            raise
        except Exception as error:
            self.report(name, error, retry_seconds)
        else:
            self.clear(name)

    async def supervise(self, name: str, task: Callable[[], Awaitable[object]]) -> None:
        """Run a long-lived task until it returns or is cancelled. Restart it when it raises."""
        wait = FIRST_RETRY_SECONDS
        while True:
            began = time.monotonic()
            try:
                with self.contained(name):
                    # In a task of its own, so that only a real cancellation counts below.
                    await asyncio.ensure_future(task())
                    return
            except StoreUnavailable:
                wait = min(wait, 1)
            if (current := asyncio.current_task()) and current.cancelling():
                raise asyncio.CancelledError  # An error on the way out has hidden it.
            if time.monotonic() - began > LAST_RETRY_SECONDS:
                wait = FIRST_RETRY_SECONDS
            await asyncio.sleep(wait)
            wait = min(wait * 2, LAST_RETRY_SECONDS)
