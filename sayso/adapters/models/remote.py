"""What every model behind an HTTP API shares: the stall deadline, and learning from refusals."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable
from typing import Any, Protocol, TypeVar, cast

from sayso.adapters.models.dialect import Dialect
from sayso.adapters.models.failures import Failure
from sayso.adapters.models.sight import Sight, has_pictures
from sayso.runtime.ports.model import Completion, Listener, ModelError, Request
from sayso.runtime.ports.tool import ToolSpec
from sayso.runtime.values import Json

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10
MAX_REWORDINGS = 12
KEY_ADVICE = "Check the model's api_key."


class Events(AsyncIterable[object], Protocol):
    async def __aenter__(self) -> object: ...

    async def __aexit__(self, kind: Any, error: Any, traceback: Any, /) -> None: ...


class Reader(Protocol):
    size: int  # Grows only with real progress; keep-alives leave it as it is.

    def feed(self, event: Json, /) -> None: ...


_Events = TypeVar("_Events", bound=Events)
_Body = TypeVar("_Body")


class RemoteModel(ABC):
    _dialect: Dialect

    def __init__(
        self,
        name: str,
        context_tokens: int,
        timeout: float,
        vision: bool | None,
        key_advice: str = KEY_ADVICE,
    ) -> None:
        self.name, self.context_tokens = name, context_tokens
        self._patience = timeout
        self._key_advice = key_advice
        self._sight = Sight(name, vision)
        self._lessons = 0
        self._finished_at = 0.0

    @abstractmethod
    async def _ask(self, request: Request, listener: Listener) -> Completion:
        """One HTTP request. Raises `Failure` for whatever the server refuses."""

    @abstractmethod
    def _body(self, request: Request) -> bytes: ...

    @abstractmethod
    def _learn(self, failure: Failure, request: Request) -> str | None:
        """Change how requests are worded, and say how; None if the refusal teaches nothing."""

    async def complete(self, request: Request, listener: Listener) -> Completion:
        try:
            if has_pictures(request):
                return await self._sight.show(request, lambda shown: self._insist(shown, listener))
            return await self._insist(request, listener)
        except Failure as failure:
            raise failure.explained(self.name, self._key_advice) from None

    def refuses(self, tool: ToolSpec) -> bool:
        return tool.digest in self._dialect.withheld

    async def wording(self, request: Request) -> bytes:
        return await self._worded(self._body, await self._sight.shown(request))

    async def _worded(self, word: Callable[[Request], _Body], request: Request) -> _Body:
        """With pictures, this reads and encodes megabytes."""
        return await asyncio.to_thread(word, request) if has_pictures(request) else word(request)

    async def _insist(self, request: Request, listener: Listener) -> Completion:
        rewordings = 0
        while True:
            known = self._lessons
            try:
                completion = await self._ask(request, listener)
            except Failure as failure:
                rewordings += 1
                if rewordings > MAX_REWORDINGS or not self._reworded(failure, request, known):
                    raise
            else:
                self._finished_at = time.monotonic()
                return completion

    def _reworded(self, failure: Failure, request: Request, known: int) -> bool:
        if not failure.about_wording:
            return False
        # If another request has learned something meanwhile, this refusal may be out of date.
        if self._lessons == known and (lesson := self._learn(failure, request)):
            log.warning("%s refused a request, so from now on %s.", self.name, lesson)
            self._lessons += 1
        return self._lessons != known

    async def _read(self, post: Callable[[], Awaitable[_Events]], reader: Reader) -> _Events:
        """Feed a stream to `reader`, for as long as it makes progress."""
        clock = asyncio.get_running_loop().time
        renewed, progress, events = clock(), 0, 0
        try:
            async with asyncio.timeout(self._patience) as deadline:
                stream = await post()
                async with stream:
                    async for event in stream:
                        events += 1
                        reader.feed(cast(Json, event))
                        # Moving a timer for each token would cost more than the token.
                        if reader.size > progress and clock() - renewed > self._patience / 50:
                            renewed, progress = clock(), reader.size
                            deadline.reschedule(renewed + self._patience)
        except TimeoutError:
            raise ModelError(f"{self.name} sent nothing for {self._patience:g} s.") from None
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            text = f"{self.name} sent a reply that is not a chat completion ({error})."
            raise ModelError(text, transient=True) from error
        if not events:
            raise ModelError(f"{self.name} sent no stream of events. Check its base_url.")
        return stream

    def _unreachable(self, host: bytes) -> ModelError:
        text = f"The connection to {self.name} at {host.decode()} failed."
        # Some servers, llama.cpp's among them, drop a kept connection just as it is reused.
        stale = time.monotonic() - self._finished_at < 1
        self._finished_at = 0
        return ModelError(text, transient=True, wait=0 if stale else None)
