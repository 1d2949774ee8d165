"""Calls a homeserver through matrix-nio's client, and translates failures into channel errors."""

import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
import nio
import orjson

from sayso.channels.port import ChannelError, Misconfigured, RateLimited, Undeliverable, Unreachable
from sayso.channels.proxy import connector
from sayso.runtime.core.values import Json

CALL_SECONDS = 20
CONNECTIONS = 256
DEFAULT_WAIT_SECONDS = 5
BAD_TOKEN = "the homeserver refused `token` (MATRIX_BOT_TOKEN): log the bot in again for a new one"

# Its warnings quote decrypted events. Each failure that matters is reported by Sayso.
logging.getLogger("nio").setLevel(logging.CRITICAL)


@dataclass(frozen=True, slots=True)
class Login:
    homeserver: str
    token: str = field(repr=False)
    proxy: str | None = field(repr=False)


class MatrixRefused(Undeliverable):
    """The homeserver refused a request, and would refuse it again."""

    def __init__(self, status: int, code: str, reason: str) -> None:
        super().__init__(f"Matrix: {reason} ({code})")
        self.status, self.code = status, code


def path(template: str, *ids: str, **query: object) -> str:
    """Return a path of the client API, with each id escaped and put in place of a `{}`."""
    given = {name: value for name, value in query.items() if value is not None}
    filled = template.format(*(quote(each, safe="") for each in ids))
    return f"/_matrix/client/{filled}" + (f"?{urlencode(given)}" if given else "")


class Client(nio.AsyncClient):
    """A client that never retries by itself, since the outbox and the runner do that.

    `call` gives plain JSON. nio would check each event against a schema, which costs more CPU than
    the rest of a turn, and it has no class for several kinds of event.
    """

    def __init__(self, login: Login) -> None:
        # nio opens no key store without a path, although Sayso's store has no use for one.
        super().__init__(login.homeserver, store_path="database", ssl=True)
        self.access_token = login.token
        route = connector(login.proxy, login.homeserver, limit=CONNECTIONS)
        self.client_session = aiohttp.ClientSession(
            connector=route, cookie_jar=aiohttp.DummyCookieJar()
        )
        self.before_request: Callable[[], Awaitable[None]] | None = None
        self.limited_at = -math.inf  # When the homeserver last stated a rate limit.
        self.undelivered_keys = 0  # Counts failed messages to devices, which nio does not report.

    async def call(
        self, method: str, target: str, body: Json | None = None, *, seconds: float = CALL_SECONDS
    ) -> Any:
        data = None if body is None else orjson.dumps(body)
        return await self.call_with(method, target, data, "application/json", seconds)

    async def call_with(
        self, method: str, target: str, data: bytes | None, media_type: str, seconds: float
    ) -> Any:
        headers = {"Authorization": f"Bearer {self.access_token}", "Content-Type": media_type}
        response = await self.send(method, target, data, headers, timeout=seconds)
        try:
            return await response.json(content_type=None)
        except ValueError:
            raise ChannelError("the homeserver's answer is not JSON: check `homeserver`") from None

    async def send(
        self,
        method: str,
        path: str,
        data: Any = None,
        headers: dict[str, str] | None = None,
        trace_context: Any = None,
        timeout: float | None = None,
    ) -> aiohttp.ClientResponse:
        """Make one request, of Sayso's or of nio's. Raises a `ChannelError` unless it succeeds."""
        try:
            if self.before_request:
                await self.before_request()
            if self.client_session is None:
                raise Unreachable("not connected to the homeserver")
            response: aiohttp.ClientResponse = await super().send(
                method, path, data, headers, trace_context, timeout or CALL_SECONDS
            )
            body = await response.read()
            if response.status != 200:
                raise self._translate(response, body)
            return response
        except BaseException as error:
            self.undelivered_keys += "/sendToDevice/" in path
            if isinstance(error, aiohttp.ClientConnectorError):
                raise Unreachable(f"the homeserver could not be reached: {error}") from None
            if isinstance(error, aiohttp.ClientError | TimeoutError):
                why = type(error).__name__
                raise ChannelError(f"the homeserver did not answer ({why})") from None
            raise

    def _translate(self, response: aiohttp.ClientResponse, body: bytes) -> ChannelError:
        try:
            error = dict(orjson.loads(body))
        except (ValueError, TypeError):
            error = {}
        status, code = response.status, error.get("errcode")
        if status == 429:
            self.limited_at = time.monotonic()
            stated, header = error.get("retry_after_ms"), response.headers.get("Retry-After", "")
            wait = int(header) if header.isdecimal() else DEFAULT_WAIT_SECONDS
            return RateLimited(stated / 1000 if isinstance(stated, int) else wait, everywhere=True)
        if status == 401 and code:
            return Misconfigured(BAD_TOKEN)
        if status == 413:  # A reverse proxy may say this, without Matrix's form of an error.
            return MatrixRefused(status, "M_TOO_LARGE", "it is too large for the homeserver")
        if status < 500 and code:
            return MatrixRefused(status, str(code), str(error.get("error"))[:300])
        hint = ": check `homeserver`" if status < 500 else ""
        return ChannelError(f"the homeserver answered with status {status}{hint}")

    async def identify(self) -> tuple[str, str]:
        """Return the ids of the token's user and device."""
        found = await self.call("GET", path("v3/account/whoami"))
        if not found.get("device_id"):
            raise Misconfigured("`token` belongs to no device: get one by logging the bot in")
        return found["user_id"], found["device_id"]

    async def published_keys(self, user: str, device: str) -> Json | None:
        """Return the encryption keys that the homeserver has for a device, if it has any."""
        found = await self.call("POST", path("v3/keys/query"), {"device_keys": {user: [device]}})
        keys: Json | None = found.get("device_keys", {}).get(user, {}).get(device)
        return keys
