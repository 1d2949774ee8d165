"""The listening socket. The web server behind it is loaded at the first connection.

A gateway that is used only from chats thus avoids the web stack's memory use and start-up time.
"""

import asyncio
import errno
import socket
from collections.abc import Callable
from typing import Protocol, Self

RETRY_SECONDS = 5


class HttpServer(Protocol):
    should_exit: bool

    async def serve(self, sockets: list[socket.socket]) -> None: ...


def sign_in_link(base_url: str, token: str) -> str:
    return f"{base_url.rstrip('/')}/login?token={token}"


class Port:
    """The HTTP port. It is bound on entry, so that a conflict is found before any slow start-up."""

    def __init__(self, host: str, number: int) -> None:
        self.number = number
        self.problem: str | None = None
        self._host = host
        self._socket: socket.socket | None = None
        self._server: HttpServer | None = None
        self._serving: asyncio.Task[None]  # This is set together with `_server`.

    def __enter__(self) -> Self:
        self._bind()
        return self

    def __exit__(self, *_: object) -> None:
        if self._socket:
            self._socket.close()

    async def serve(self, load: Callable[[], HttpServer]) -> None:
        """Wait until the port is bound and a client connects. Then `load` the server and run it."""
        if self._socket and self._socket.fileno() < 0:  # A server that failed has closed it.
            self._socket = None
            self._bind()
        while self._socket is None:
            await asyncio.sleep(RETRY_SECONDS)
            self._bind()
        await _wait_for_connection(self._socket)
        self._server = await asyncio.to_thread(load)
        self._serving = asyncio.create_task(self._server.serve([self._socket]), name="web")
        # Only `stop` ends the server. If cancelled, it would keep its socket and connections open.
        await asyncio.shield(self._serving)

    async def stop(self) -> None:
        if self._server:
            self._server.should_exit = True
            await asyncio.wait([self._serving])

    def _bind(self) -> None:
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        address = (self._host, self.number)
        try:
            self._socket = socket.create_server(address, family=family, backlog=2048)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                self.problem = f"Port {address[1]} is already in use. Set another as [server] port."
            else:
                place = f"{self._host}:{self.number}"
                self.problem = f"Cannot listen on {place}: {error.strerror}. See [server] host."
        else:
            self.number, self.problem = self._socket.getsockname()[1], None


async def _wait_for_connection(listener: socket.socket) -> None:
    """Wait until a connection is ready to be accepted, without accepting it."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(listener.fileno())
