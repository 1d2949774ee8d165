"""Receives the events that a platform posts to the gateway. The response acknowledges them."""

import asyncio
import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from typing import Any, NoReturn

from sayso.channels.port import Channel, RateLimited
from sayso.runtime.node.channels import Reply as Reply

log = logging.getLogger(__name__)

CHECK_SECONDS = 30
# How long a request waits for the channel to start listening. Slack allows three seconds.
OPENING_SECONDS = 2

Headers = Mapping[str, str]  # The names are in lower case.
Handle = Callable[[Headers, bytes], Coroutine[Any, Any, Reply]]


def path(channel: str) -> str:
    return f"/api/v1/channels/{channel}/events"


class Webhook(ABC):
    """A channel's webhook. Unless the channel is listening, it tells the platform to retry."""

    def __init__(self) -> None:
        # Why events do not arrive, although the channel is listening.
        self.trouble: str | None = None
        self._handle: Handle | None = None
        self._opened = asyncio.Event()

    @abstractmethod
    def refusal(self, headers: Headers, body: bytes) -> str | None:
        """Return why this request did not come from the platform, or None if it did."""

    async def deliver(self, headers: Headers, body: bytes) -> Reply:
        if reason := self.refusal(headers, body):
            return 401, reason
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(OPENING_SECONDS):
                await self._opened.wait()
        if self._handle is None:
            return 503, "This channel is not ready. Send the event again."
        try:
            status, text = await self._handle(headers, body)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return 400, "This is not an event that the platform would send."
        if status >= 500:
            return 503, "The event was not stored. Send it again."
        return status, text

    def report(self, trouble: str | None) -> None:
        """Set or clear the reason why events do not arrive."""
        if trouble and not self.trouble:
            log.error("%s", trouble)
        self.trouble = trouble

    @contextlib.contextmanager
    def opened(self, handle: Handle) -> Iterator[None]:
        """Pass events to `handle` while this block runs."""
        self._handle = handle
        self._opened.set()
        try:
            yield
        finally:
            self._handle = None
            self._opened.clear()


class WebhookChannel(Channel):
    """A channel that can be set to receive its events by webhook."""

    hook: Webhook | None


async def watch(check: Callable[[], Awaitable[object]]) -> NoReturn:
    """Run a check at intervals until it fails. A webhook has no connection that could drop."""
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        with contextlib.suppress(RateLimited):
            await check()
