"""The proxy between a coding agent and its model. It adds the key, and meters every request.

The agent takes it for the provider's own server, so it needs no support for proxies.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

import aiohttp
import h11
from yarl import URL

from sayso.adapters.coding_agents.inference import COUNT_TOKENS, ModelRoute
from sayso.adapters.coding_agents.metering import Meter
from sayso.adapters.tools.network.connection import Connection, Gone
from sayso.adapters.tools.network.masking import ByteMask
from sayso.adapters.tools.network.policy import Policy, Refusal, Request
from sayso.adapters.tools.network.proxy import Proxy
from sayso.runtime.core import clock
from sayso.runtime.core.i18n import Text
from sayso.runtime.ports.coding_process import ModelUse

log = logging.getLogger(__name__)
MAX_BODY_BYTES = 32 * 2**20
MAX_REQUESTS = 4  # At a time. It bounds the memory, and how far a budget can be overdrawn.
_REQUEST_HEADERS = ("accept", "user-agent", "anthropic-version", "anthropic-beta", "openai-beta")
_ANSWER_HEADERS = ("content-type", "retry-after", "x-should-retry")


class ModelProxy(Proxy):
    def __init__(
        self,
        route: ModelRoute,
        origin: URL,
        may_send: Callable[[], Awaitable[bool]],
        uses: list[ModelUse],
        mask: Callable[[str], str],
    ) -> None:
        """`origin` is the address by which the agent knows this proxy."""
        policy = Policy(credentials=[route.credential], known=[route.credential])
        super().__init__(policy, _no_audit, log.debug)
        self.problem: str | None = None  # Why the latest step of the work failed, if it did.
        self._route, self._origin, self._may_send = route, origin, may_send
        self._uses, self._mask = uses, mask
        self._room = asyncio.Semaphore(MAX_REQUESTS)
        self._under_way, self._ended_at = 0, 0.0

    @property
    def active_at(self) -> float:
        """The last moment, on the monotonic clock, at which a request was under way."""
        return time.monotonic() if self._under_way else self._ended_at

    async def _serve_requests(self, connection: Connection, tunnel: URL | None) -> None:
        await super()._serve_requests(connection, self._origin)

    async def _forward(self, connection: Connection, request: Request) -> None:
        route, path = self._route, request.url.raw_path
        headers = [header for header in request.headers if header[0] in _REQUEST_HEADERS]
        headers += [("content-type", "application/json"), *route.headers.items()]
        outgoing = Request("POST", route.url_for(request.method, request.url), headers)
        async with self._room:
            body = b"".join([part async for part in connection.body(MAX_BODY_BYTES)])
            try:
                body, is_step = route.body_for(path, self._mask(body.decode(errors="replace")))
            except Refusal as refusal:
                self.problem = str(refusal)
                raise
            if not await self._may_send():
                raise Refusal("The run has stopped, or has used up a budget.")
            self._under_way += 1
            meter, started_at = Meter(len(body)), clock.now()
            try:
                await self._send(connection, outgoing, body, meter)
            finally:
                self._under_way, self._ended_at = self._under_way - 1, time.monotonic()
                if path != COUNT_TOKENS:
                    self._uses.append(ModelUse(started_at, clock.now(), meter.usage(), meter.error))
                    self.problem = meter.error if is_step else self.problem

    async def _send(
        self, connection: Connection, request: Request, body: bytes, meter: Meter
    ) -> None:
        permit, seconds = self._policy.permit(request), self._route.timeout
        mask = ByteMask(permit.secrets)
        try:
            async with (
                asyncio.timeout(seconds) as silence,
                self._upstream.send(request, permit, body) as response,
            ):
                meter.begin(response.status, is_stream=response.content_type == "text/event-stream")
                # The usage comes last, so the answer is read to its end even if the agent hangs up.
                with contextlib.suppress(Gone):
                    await connection.respond(response.status, _headers_of(response, mask))
                async for chunk in response.content.iter_any():
                    silence.reschedule(asyncio.get_running_loop().time() + seconds)
                    meter.feed(masked := mask.feed(chunk))
                    with contextlib.suppress(Gone):
                        await connection.send(h11.Data(masked))
            meter.feed(mask.held)
            await connection.send(h11.Data(mask.held))
            await connection.send(h11.EndOfMessage())
        except TimeoutError:
            meter.failure = Text("Its model sent nothing for {seconds} s.", seconds=f"{seconds:g}")
            raise Refusal(meter.failure, 504) from None
        except Refusal as refusal:
            meter.failure = str(refusal)
            raise


def _headers_of(response: aiohttp.ClientResponse, mask: ByteMask) -> list[tuple[bytes, bytes]]:
    kept = (h for h in response.raw_headers if h[0].lower().decode("latin-1") in _ANSWER_HEADERS)
    return [(name, mask.mask(value).strip()) for name, value in kept]


async def _no_audit(credential: str, method: str, url: URL) -> None:
    """A model request is stored as an event of its run, as for any agent."""
