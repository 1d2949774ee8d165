"""One HTTP/1.1 connection from a sandboxed command, with limits on its size and pace."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Sequence

import anyio
import h11
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream
from anyio.streams.tls import TLSStream

from sayso.adapters.tools.network.policy import Refusal

MAX_HEAD_BYTES = 64 * 1024
HEAD_SECONDS = 30  # For a whole head to arrive, or for an idle connection to be used again.
STALL_SECONDS = 300  # For the next part of a body. Git may think for minutes during a push.
CHUNK_BYTES = 64 * 1024
BYTES_PER_SECOND = 125_000_000  # One gigabit.
_SHORTEST_PAUSE = 0.001
_TLS_HANDSHAKE = 0x16  # The first byte of every TLS connection.


class Gone(Exception):
    """The command has closed or broken its connection."""


_BROKEN = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.BusyResourceError, OSError)


class _Pace:
    """Limits the speed of all connections together, since they share the event loop with chats."""

    def __init__(self) -> None:
        self._busy_until = 0.0

    async def take(self, size: int) -> None:
        now = time.monotonic()
        self._busy_until = max(self._busy_until, now) + size / BYTES_PER_SECOND
        if self._busy_until - now > _SHORTEST_PAUSE:
            await asyncio.sleep(self._busy_until - now)


_pace = _Pace()


class Connection:
    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._http = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)

    async def next_request(self) -> h11.Request | None:
        """Return the next request's head, or None if there will be no more."""
        if self._http.our_state is not h11.IDLE:
            if (self._http.our_state, self._http.their_state) != (h11.DONE, h11.DONE):
                return None
            self._http.start_next_cycle()
        try:
            async with asyncio.timeout(HEAD_SECONDS):
                event = await self._next_event()
        except TimeoutError:
            if not self._http.trailing_data[0]:
                return None
            raise Refusal(f"A request's head took over {HEAD_SECONDS} s.", 408) from None
        if not isinstance(event, h11.Request):
            return None
        if len(event.target) + sum(len(a) + len(b) for a, b in event.headers) > MAX_HEAD_BYTES:
            raise _head_too_large()
        return event

    async def body(self, max_bytes: int) -> AsyncIterator[bytes]:
        if self._http.they_are_waiting_for_100_continue:
            await self.send(h11.InformationalResponse(status_code=100, headers=[]))
        size = 0
        while True:
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    event = await self._next_event()
            except TimeoutError:
                raise Refusal(f"A request's body stalled for {STALL_SECONDS} s.", 408) from None
            if not isinstance(event, h11.Data):
                return
            if (size := size + len(event.data)) > max_bytes:
                raise body_too_large(max_bytes)
            await _pace.take(len(event.data))
            yield bytes(event.data)

    async def end_empty_body(self) -> None:
        await self._next_event()

    async def respond(self, status: int, headers: Sequence[tuple[bytes, bytes]]) -> None:
        await self.send(h11.Response(status_code=status, headers=list(headers)))

    async def send(self, event: h11.Event) -> None:
        try:
            if data := self._http.send(event):
                await self._stream.send(data)
                await _pace.take(len(data))
        except _BROKEN:
            raise Gone from None

    async def refuse(self, refusal: Refusal, *, with_body: bool) -> None:
        """Answer with an error, unless another answer has begun."""
        if self._http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            text = f"Sayso: {refusal}\n".encode()
            await self.respond(
                refusal.status,
                [
                    (b"Content-Type", b"text/plain; charset=utf-8"),
                    (b"Content-Length", b"%d" % len(text)),
                    (b"Connection", b"close"),
                ],
            )
            await self.send(h11.Data(text if with_body else b""))

    async def open_tunnel(self, tls: ssl.SSLContext) -> tuple[str, "Connection"]:
        """Accept a CONNECT request. Returns the scheme that is spoken in it, and its connection."""
        await self.end_empty_body()
        await self.respond(200, [])
        stream = BufferedByteStream(self._stream)
        try:
            async with asyncio.timeout(HEAD_SECONDS):
                stream.feed_data(first := self._http.trailing_data[0] or await stream.receive())
                if first[0] != _TLS_HANDSHAKE:
                    return "http", Connection(stream)
                secure = await TLSStream.wrap(
                    stream, server_side=True, ssl_context=tls, standard_compatible=False
                )
                return "https", Connection(secure)
        except ssl.SSLError:
            raise Refusal(
                "A program did not accept the proxy's certificate. It is in $SSL_CERT_FILE."
            ) from None
        except (anyio.EndOfStream, *_BROKEN):
            raise Gone from None

    async def _next_event(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                try:
                    self._http.receive_data(await self._stream.receive(CHUNK_BYTES))
                except anyio.EndOfStream:
                    self._http.receive_data(b"")
                except _BROKEN:
                    raise Gone from None
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise _head_too_large() from None
            raise Refusal("A request was malformed. Only HTTP and HTTPS work here.", 400) from None
        return event


def body_too_large(max_bytes: int) -> Refusal:
    return Refusal(f"A request's body is over {max_bytes // 2**20:,} MB.", 413)


def _head_too_large() -> Refusal:
    return Refusal(f"A request's head is over {MAX_HEAD_BYTES // 1024} KB.", 431)
