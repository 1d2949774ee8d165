"""Sends permitted requests to their servers, directly or through the operator's own proxy."""

import asyncio
import contextlib
import functools
import socket
import ssl
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Any

import aiohttp
from aiohttp_socks import ProxyConnectionError, ProxyConnector, ProxyError, ProxyTimeoutError
from yarl import URL

from sayso.adapters.tools.network.policy import Permit, Policy, Refusal, Request, Unanswered
from sayso.adapters.tools.web.dialling import AddressCheck
from sayso.proxy_variables import proxy_for
from sayso.runtime.core.hosts import Host

CONNECT_SECONDS = 30
MAX_HOSTS = 200  # For one call.
_FAILURES = (aiohttp.ClientError, OSError, ProxyConnectionError, ProxyError, ProxyTimeoutError)
# It takes a credential's name, the method and the address, and returns once the entry is stored.
RecordUse = Callable[[str, str, URL], Awaitable[None]]


class Upstream:
    """The connections of one call. It follows no redirect, and keeps no cookie."""

    def __init__(self, policy: Policy, record_use: RecordUse) -> None:
        self._policy, self._record_use = policy, record_use
        self._routes: dict[URL, tuple[aiohttp.ClientSession, AddressCheck]] = {}

    async def close(self) -> None:
        for session, _ in self._routes.values():
            await session.close()

    @contextlib.asynccontextmanager
    async def send(
        self, request: Request, permit: Permit, body: AsyncIterable[bytes] | bytes | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request and yield its response. Any failure, also a later one, is a `Refusal`."""
        url, host = request.url, Host.of(request.url)
        session, check = await self._route(url.origin())
        if permit.credential:
            await self._record_use(permit.credential.name, request.method, url.with_query(None))
        try:
            async with session.request(
                request.method,
                url,
                headers=permit.headers,
                data=body,
                allow_redirects=False,
                auto_decompress=bool(permit.secrets),  # A compressed secret could not be masked.
                middlewares=() if request.method in ("GET", "HEAD") else (_send_only_once,),
            ) as response:
                yield response
        except _FAILURES as error:
            raise _not_public(host) if check.explains(error) else _failure(host, error) from None

    async def _route(self, origin: URL) -> tuple[aiohttp.ClientSession, AddressCheck]:
        if origin in self._routes:
            return self._routes[origin]
        if len(self._routes) >= MAX_HOSTS:
            raise Refusal(f"One command can reach {MAX_HOSTS} hosts at most.", 429)
        check = AddressCheck(functools.partial(self._policy.may_dial, origin))
        if proxy := proxy_for(origin):
            await self._judge_by_own_lookup(origin)
        tls = await asyncio.to_thread(tls_settings) if origin.scheme == "https" else True
        if origin not in self._routes:  # Another request may have been quicker.
            self._routes[origin] = _session(proxy, check, tls), check
        return self._routes[origin]

    async def _judge_by_own_lookup(self, origin: URL) -> None:
        """The operator's proxy does the dialling. A name that only it knows is left to it."""
        try:
            found = await asyncio.get_running_loop().getaddrinfo(origin.raw_host, origin.port)
        except (socket.gaierror, UnicodeError):
            return
        if not all(self._policy.may_dial(origin, str(info[4][0])) for info in found):
            raise _not_public(Host.of(origin))


def _session(
    proxy: str | None, check: AddressCheck, tls: ssl.SSLContext | bool
) -> aiohttp.ClientSession:
    options: dict[str, Any] = {}
    if proxy is None:
        connector = aiohttp.TCPConnector(socket_factory=check.create_socket, ssl=tls)
    elif proxy.startswith(("http://", "https://")):
        connector, options = aiohttp.TCPConnector(ssl=tls), {"proxy": proxy}
    else:
        try:
            address = proxy.replace("socks5h:", "socks5:", 1)
            connector = ProxyConnector.from_url(address, rdns=True, ssl=tls)
        except ValueError:
            raise Refusal("The gateway's own proxy variables are unusable.", 502) from None
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        max_field_size=2**16,  # Real sites send longer headers than the default allows.
        **options,
    )


@functools.cache
def tls_settings() -> ssl.SSLContext:
    return ssl.create_default_context()


async def _send_only_once(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Keep aiohttp from repeating a PUT or a DELETE whose connection broke."""
    try:
        return await handler(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientError(f"{error}. The server may have acted on it") from error


def _not_public(host: Host) -> Refusal:
    return Refusal(f"{host} is a private address, which only the operator can allow.")


def _failure(host: Host, error: BaseException) -> Refusal:
    if isinstance(error.__cause__, Refusal):  # The request's own body was at fault.
        return error.__cause__
    if isinstance(error, aiohttp.ClientHttpProxyError):  # Its text has the proxy's address.
        return Refusal(f"The gateway's own proxy answered {error.status} for {host}.", 502)
    if isinstance(error, aiohttp.ClientResponseError | aiohttp.ClientPayloadError):
        # Their text quotes a piece of the answer, which may be a piece of a credential.
        return Unanswered(f"The answer of {host} is malformed or incomplete.", 502)
    cause = " ".join(str(error).split())[:200] or type(error).__name__
    never_connected = aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
    kind = Refusal if isinstance(error, never_connected) else Unanswered
    return kind(f"The request to {host} failed: {cause}.", 502)
