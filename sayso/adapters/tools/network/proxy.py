"""The HTTP proxy of one sandboxed command.

It listens on a socket inside the command's own network, which has no other way out. It reads every
request, HTTPS included, and sends the permitted ones on as new requests of its own.
"""

import asyncio
import contextlib
import logging
import re
import socket
from collections.abc import Callable

import aiohttp
import h11
from anyio.abc import SocketStream
from yarl import URL

from sayso.adapters.tools.network.certificates import authority
from sayso.adapters.tools.network.connection import Connection, Gone, body_too_large
from sayso.adapters.tools.network.masking import ByteMask
from sayso.adapters.tools.network.policy import HOP_HEADERS, Policy, Refusal, Request
from sayso.adapters.tools.network.upstream import RecordUse, Upstream
from sayso.runtime.core.hosts import Host, name_in, same_origin

log = logging.getLogger(__name__)
MAX_CONNECTIONS = 100  # Further connections wait until one of these has ended.
_ACCEPT_PAUSE_SECONDS = 0.1
_DECODED = ("gzip", "deflate", "br", "zstd")  # The encodings that aiohttp decodes.
_CONTROL = re.compile(r"[\0-\x08\n-\x1f\x7f]")
_ABSOLUTE = re.compile(r"(https?)://([^/]*)(.*)", re.IGNORECASE)


class Proxy:
    def __init__(
        self, policy: Policy, record_use: RecordUse, report: Callable[[str], None]
    ) -> None:
        """`report` is told why a request was refused, or failed."""
        self._policy, self._upstream, self._report = policy, Upstream(policy, record_use), report

    async def serve(self, listener: socket.socket) -> None:
        """Serve until cancelled, and then close every connection."""
        loop, room = asyncio.get_running_loop(), asyncio.Semaphore(MAX_CONNECTIONS)
        listener.setblocking(False)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._upstream.close)
            tasks = await stack.enter_async_context(asyncio.TaskGroup())
            while True:
                await room.acquire()
                try:
                    client, _ = await loop.sock_accept(listener)
                except OSError as error:  # The gateway may have run out of file descriptors.
                    self._report(f"The proxy could not take a connection: {error.strerror}.")
                    room.release()
                    await asyncio.sleep(_ACCEPT_PAUSE_SECONDS)
                else:
                    task = tasks.create_task(self._serve_client(client), name="proxy connection")
                    task.add_done_callback(lambda _: room.release())

    async def _serve_client(self, client: socket.socket) -> None:
        try:
            stream = await SocketStream.from_socket(client)
        except (ValueError, OSError):  # The command has already closed it.
            client.close()
            return
        try:
            async with stream:
                await self._serve_requests(Connection(stream), None)
        except Gone:
            pass
        except Exception:
            log.exception("The proxy failed on a connection")
            self._report("The proxy failed on a request. The gateway's log has the cause.")

    async def _serve_requests(self, connection: Connection, tunnel: URL | None) -> None:
        """Serve a connection's requests. In a tunnel, all of them are for the origin `tunnel`."""
        method = None
        try:
            while head := await connection.next_request():
                method = head.method
                if method == b"CONNECT" and tunnel is None:
                    return await self._serve_tunnel(connection, head)
                await self._forward(connection, _parse(head, tunnel))
                method = None
        except Refusal as refusal:
            self._report(str(refusal))
            await connection.refuse(refusal, with_body=method != b"HEAD")

    async def _serve_tunnel(self, connection: Connection, head: h11.Request) -> None:
        target = _origin("https", head.target.decode())
        self._policy.check_host(target)
        scheme, inner = await connection.open_tunnel(authority().server_settings(name_in(target)))
        await self._serve_requests(inner, target.with_scheme(scheme).with_port(target.port))

    async def _forward(self, connection: Connection, request: Request) -> None:
        permit = self._policy.permit(request)
        if int(request.header("content-length") or 0) > permit.max_body_bytes:
            raise body_too_large(permit.max_body_bytes)
        body = connection.body(permit.max_body_bytes) if request.has_body else None
        if body is None:
            await connection.end_empty_body()
        mask = ByteMask(permit.secrets)
        async with self._upstream.send(request, permit, body) as response:
            try:
                await connection.respond(response.status, _headers_of(response, mask))
                async for chunk in response.content.iter_any():
                    await connection.send(h11.Data(mask.feed(chunk)))
                await connection.send(h11.Data(mask.held))
                await connection.send(h11.EndOfMessage())
            except h11.LocalProtocolError:
                raise Refusal(f"The answer of {Host.of(request.url)} is malformed.", 502) from None


def _parse(head: h11.Request, tunnel: URL | None) -> Request:
    """Work out a request's URL, and check that every host which it names is the same."""
    target = head.target.decode()
    try:
        headers = [(name.decode(), value.decode()) for name, value in head.headers]
    except UnicodeDecodeError:
        raise Refusal("A request has a header that is not UTF-8.", 400) from None
    if any(_CONTROL.search(value) for _, value in headers):
        raise Refusal("A request has a header with a control character.", 400)
    if {"content-length", "transfer-encoding"} <= {name for name, _ in headers}:
        raise Refusal("A request gives the length of its body in two ways.", 400)
    if absolute := _ABSOLUTE.fullmatch(target):
        origin, target = _origin(absolute[1].lower(), absolute[2]), absolute[3] or "/"
    elif tunnel:
        origin = tunnel
    else:
        raise Refusal("A request named no host. This port is an HTTP proxy.", 400)
    if not target.startswith("/") or "#" in target or head.method != head.method.upper():
        raise Refusal("A request was malformed.", 400)
    named = [_origin(origin.scheme, value) for name, value in headers if name == "host"]
    expected = tunnel or origin
    for other in (origin, *named):
        if not same_origin(other, expected):
            raise Refusal(f"A request to {Host.of(expected)} named another host.", 421)
    # The path is kept exactly as it came, so that the server gets the one that was judged.
    return Request(head.method.decode(), URL(f"{origin}{target}", encoded=True), headers)


def _origin(scheme: str, name: str) -> URL:
    with contextlib.suppress(ValueError):
        if not (host := Host.parse(name)).is_wildcard:
            return URL(f"{scheme}://{host}")
    raise Refusal("A request named a malformed host.", 400)


def _headers_of(response: aiohttp.ClientResponse, mask: ByteMask) -> list[tuple[bytes, bytes]]:
    dropped = {*HOP_HEADERS, "alt-svc", *(["accept-ranges"] if mask.is_needed else [])}
    encoding = response.headers.get("Content-Encoding", "identity").lower()
    if mask.is_needed and encoding != "identity":
        if encoding not in _DECODED:
            raise Refusal(f"The answer of {Host.of(response.url)} cannot be masked.", 502)
        dropped |= {"content-encoding", "content-length"}
    kept = (h for h in response.raw_headers if h[0].lower().decode("latin-1") not in dropped)
    return [(mask.mask(name), mask.mask(value).strip()) for name, value in kept]
