"""Events that a platform posts to the gateway's port. The answer is the acknowledgement."""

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
OPENING_SECONDS = 2  # Of the three in which Slack wants its answer.

Headers = Mapping[str, str]  # With names in lower case.
Handle = Callable[[Headers, bytes], Coroutine[Any, Any, Reply]]


def path(channel: str) -> str:
    return f"/api/v1/channels/{channel}/events"


class Webhook(ABC):
    """It takes events only while its channel listens. Otherwise the platform must try again."""

    def __init__(self) -> None:
        self.trouble: str | None = None  # Why events do not arrive, though we could take them.
        self._handle: Handle | None = None
        self._opened = asyncio.Event()

    @abstractmethod
    def refusal(self, headers: Headers, body: bytes) -> str | None:
        """Why this request is not the platform's, if it is not."""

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
        if trouble and not self.trouble:
            log.error("%s", trouble)
        self.trouble = trouble

    @contextlib.contextmanager
    def opened(self, handle: Handle) -> Iterator[None]:
        self._handle = handle
        self._opened.set()
        try:
            yield
        finally:
            self._handle = None
            self._opened.clear()


class Hooked(Channel):
    """A channel that can be set to take its events this way."""

    hook: Webhook | None


async def watch(check: Callable[[], Awaitable[object]]) -> NoReturn:
    """There is no connection whose loss would tell us, so ask the platform now and then."""
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        with contextlib.suppress(RateLimited):
            await check()
