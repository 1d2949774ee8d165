"""Paces and retries the requests of a catch-up, which share a rate limit with live chats."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from sayso.channels.port import ChannelError, MessageGone, RateLimited, Undeliverable

T = TypeVar("T")

BURST = 25  # This many requests need not wait. It is half of what Slack allows in a minute.
RETRY_WAITS = (0.5, 2, 5, 15)


class Pacer:
    def __init__(self, per_minute: float) -> None:
        self.was_limited = False  # The platform has rate-limited this connection.
        self._interval = 60 / per_minute if per_minute else 0
        self._next_at = self._limited_until = 0.0

    async def take_turn(self) -> None:
        """Wait until the pace allows another request. Use this if no run is waiting for it."""
        now = time.monotonic()
        self._next_at = max(self._next_at, now - BURST * self._interval) + self._interval
        if self._next_at > now:
            await asyncio.sleep(self._next_at - now)

    async def wait_out_rate_limit(self) -> None:
        """Wait until the latest rate limit has ended. Another request may extend it meanwhile."""
        until = time.monotonic()
        while until < self._limited_until:
            until = self._limited_until
            await asyncio.sleep(until - time.monotonic())

    async def with_retry(self, request: Callable[[], Awaitable[T]]) -> T:
        """Make a request. Wait out rate limits, and retry a few times after temporary errors."""
        waits = list(RETRY_WAITS)
        while True:
            try:
                await self.wait_out_rate_limit()
                return await request()
            except RateLimited as limit:
                self.was_limited = True
                self._limited_until = max(self._limited_until, time.monotonic() + limit.wait)
            except ChannelError as error:
                if not waits or isinstance(error, Undeliverable | MessageGone):
                    raise
                await asyncio.sleep(waits.pop(0))
