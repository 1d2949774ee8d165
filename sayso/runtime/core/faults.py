"""Handles unexpected errors in background work.

Such an error does not stop other work. It is logged, and `/readyz` reports it until it clears.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator

from sayso.runtime.core.errors import StoreUnavailable

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.25, 30
SHOWN_SECONDS = 300  # A fault leaves the health report if it does not recur for this long.


class Fatal(Exception):
    """An error that no retry can fix. It stops the gateway."""


class Faults:
    """The current failures on this node, keyed by the name of the task or of the stored row."""

    def __init__(self) -> None:
        self._faults: dict[str, tuple[str, float]] = {}  # Each fault's description and expiry time.

    @property
    def current(self) -> dict[str, str]:
        now = time.monotonic()
        self._faults = {name: fault for name, fault in self._faults.items() if fault[1] > now}
        return {name: text for name, (text, _) in self._faults.items()}

    def report(self, name: str, error: BaseException, retry_seconds: float = 0) -> None:
        """Record and log a fault. Raises the error instead if it is `Fatal`.

        The health report is public, so it shows only the error's type. The log gets the traceback.
        """
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, Fatal):
            raise error
        text = f"failed with {type(error).__name__}; see the log"
        if self.current.get(name) != text:
            log.error("%s failed, and other work goes on", name, exc_info=error)
        self._faults[name] = text, time.monotonic() + retry_seconds + SHOWN_SECONDS

    def clear(self, name: str) -> None:
        self._faults.pop(name, None)

    @contextlib.contextmanager
    def isolate(self, name: str, retry_seconds: float = 0) -> Iterator[None]:
        """Report and suppress an unexpected error in the block.

        If the block succeeds, clear the fault.
        """
        try:
            yield
        except StoreUnavailable:  # This affects all work, and the store reports it itself.
            raise
        except Exception as error:
            self.report(name, error, retry_seconds)
        else:
            self.clear(name)

    async def supervise(self, name: str, task: Callable[[], Awaitable[object]]) -> None:
        """Run a long-lived task until it returns or is cancelled. Restart it when it raises."""
        wait = FIRST_RETRY_SECONDS
        while True:
            started_at = time.monotonic()
            try:
                with self.isolate(name):
                    # A separate task, so that `cancelling` below counts only outside cancellations.
                    await asyncio.ensure_future(task())
                    return
            except StoreUnavailable:
                wait = min(wait, 1)
            if (current := asyncio.current_task()) and current.cancelling():
                raise asyncio.CancelledError  # An error during clean-up replaced the cancellation.
            if time.monotonic() - started_at > LAST_RETRY_SECONDS:
                wait = FIRST_RETRY_SECONDS
            await asyncio.sleep(wait)
            wait = min(wait * 2, LAST_RETRY_SECONDS)
