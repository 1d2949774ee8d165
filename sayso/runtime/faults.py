"""Unforeseen errors in background work: each stays local, and shows in health until it passes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from sayso.runtime.errors import StoreUnavailable

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.25, 30
RECOVERED_SECONDS = 60  # A restarted task that has run for this long counts as working again.


class Faults:
    """What is failing on this node, by the name of the task or the stored row."""

    def __init__(self) -> None:
        self.current: dict[str, str] = {}

    def report(self, name: str, error: BaseException) -> None:
        """Health is public, so it gets only the error's type. The log gets its traceback."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        text = f"failed with {type(error).__name__}; see the log"
        if self.current.get(name) != text:
            log.error("%s failed, and other work goes on", name, exc_info=error)
        self.current[name] = text

    def clear(self, name: str) -> None:
        self.current.pop(name, None)

    async def supervise(self, name: str, task: Callable[[], Awaitable[object]]) -> None:
        """Run a long-lived task until it returns or is cancelled. Restart it when it raises."""
        loop, wait = asyncio.get_running_loop(), FIRST_RETRY_SECONDS
        while True:
            began = loop.time()
            recovered = loop.call_later(RECOVERED_SECONDS, self.clear, name)
            try:
                await task()
            except StoreUnavailable:  # The store reports that itself.
                wait = min(wait, 1)
            except Exception as error:
                self.report(name, error)
            else:
                self.clear(name)
                return
            finally:
                recovered.cancel()
            if loop.time() - began > RECOVERED_SECONDS:
                wait = FIRST_RETRY_SECONDS
            await asyncio.sleep(wait)
            wait = min(wait * 2, LAST_RETRY_SECONDS)
