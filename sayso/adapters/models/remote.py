"""What every model behind an HTTP API shares: posting, and learning from refusals."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import httpx2

from sayso.adapters.models import stream
from sayso.adapters.models.dialect import Dialect
from sayso.adapters.models.failures import Failure
from sayso.adapters.models.sight import Sight, has_pictures
from sayso.runtime.ports.model import Completion, Listener, ModelError, Request
from sayso.runtime.ports.tool import ToolSpec

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10
MAX_REWORDINGS = 12
KEY_ADVICE = "Check the model's api_key."


_Body = TypeVar("_Body")


class RemoteModel(ABC):
    _dialect: Dialect
    _stream_statuses: Mapping[str, int] = {}  # By the type of an error inside a stream.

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

    async def _read(self, client: Any, path: str, body: bytes, reader: stream.Reader) -> bool:
        """Post through an SDK's client, whose errors pass. Returns whether `[DONE]` came."""
        options = {"headers": {"Content-Type": "application/json"}}
        posted = client.post(
            path, content=body, options=options, cast_to=httpx2.Response, stream=True
        )
        try:
            return await stream.read(self.name, posted, reader, self._patience)
        except stream.Broken:
            raise self._unreachable(client.base_url.netloc) from None
        except stream.Stated as stated:
            kind = stated.error.get("type") if isinstance(stated.error, dict) else None
            status = self._stream_statuses.get(str(kind))
            raise Failure.read(status, stated.error, {}, midway=reader.size > 0) from None

    def _unreachable(self, host: bytes) -> ModelError:
        text = f"The connection to {self.name} at {host.decode()} failed."
        # Some servers, llama.cpp's among them, drop a kept connection just as it is reused.
        stale = time.monotonic() - self._finished_at < 1
        self._finished_at = 0
        return ModelError(text, transient=True, wait=0 if stale else None)
