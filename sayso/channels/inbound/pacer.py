"""Requests that read the past. They share the platform's rate limit with live chats."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from sayso.channels.port import ChannelError, MessageGone, RateLimited, Undeliverable

T = TypeVar("T")

BURST = 25  # Half of what Slack allows in a minute.
RETRY_WAITS = (0.5, 2, 5, 15)


class Pacer:
    def __init__(self, per_minute: float) -> None:
        self.limited = False  # The platform has told us to wait, on this connection.
        self._interval = 60 / per_minute if per_minute else 0
        self._next_at = self._quiet_until = 0.0

    async def take_turn(self) -> None:
        """Before a request that nobody is known to be waiting for."""
        now = time.monotonic()
        self._next_at = max(self._next_at, now - BURST * self._interval) + self._interval
        if self._next_at > now:
            await asyncio.sleep(self._next_at - now)

    async def sit_out_limits(self) -> None:
        """A wait that one request was told holds for all, and may grow meanwhile."""
        until = time.monotonic()
        while until < self._quiet_until:
            until = self._quiet_until
            await asyncio.sleep(until - time.monotonic())

    async def patiently(self, request: Callable[[], Awaitable[T]]) -> T:
        """Wait out rate limits, and try a few more times after a failure that may pass."""
        waits = list(RETRY_WAITS)
        while True:
            try:
                await self.sit_out_limits()
                return await request()
            except RateLimited as limit:
                self.limited = True
                self._quiet_until = max(self._quiet_until, time.monotonic() + limit.wait)
            except ChannelError as error:
                if not waits or isinstance(error, Undeliverable | MessageGone):
                    raise
                await asyncio.sleep(waits.pop(0))
