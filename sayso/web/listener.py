"""The HTTP port. What answers there is loaded at the first connection.

So a gateway that is used only from chats does without the web stack's memory and start time.
"""

import asyncio
import errno
import socket
from collections.abc import Callable
from typing import Protocol, Self

RETRY_SECONDS = 5


class Server(Protocol):
    should_exit: bool

    async def serve(self, sockets: list[socket.socket]) -> None: ...


def sign_in_link(base_url: str, token: str) -> str:
    return f"{base_url.rstrip('/')}/login?token={token}"


class Port:
    """Is taken at once, so that a taken one is known before anything slow starts."""

    def __init__(self, host: str, number: int) -> None:
        self.number = number
        self.problem: str | None = None
        self._host = host
        self._socket: socket.socket | None = None
        self._server: Server | None = None
        self._serving: asyncio.Task[None]  # Set with the server.

    def __enter__(self) -> Self:
        self._bind()
        return self

    def __exit__(self, *_: object) -> None:
        if self._socket:
            self._socket.close()

    async def serve(self, load: Callable[[], Server]) -> None:
        if self._socket and self._socket.fileno() < 0:  # A server that failed has closed it.
            self._socket = None
            self._bind()
        while self._socket is None:
            await asyncio.sleep(RETRY_SECONDS)
            self._bind()
        await _called(self._socket)
        self._server = await asyncio.to_thread(load)
        self._serving = asyncio.create_task(self._server.serve([self._socket]), name="web")
        # Only `stop` ends it. Cancelled, it would go on listening and keep its connections.
        await asyncio.shield(self._serving)

    async def stop(self) -> None:
        if self._server:
            self._server.should_exit = True
            await asyncio.wait([self._serving])

    def _bind(self) -> None:
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        where = (self._host, self.number)
        try:
            self._socket = socket.create_server(where, family=family, backlog=2048)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                self.problem = f"Port {where[1]} is already in use. Set another as [server] port."
            else:
                place = f"{self._host}:{self.number}"
                self.problem = f"Cannot listen on {place}: {error.strerror}. See [server] host."
        else:
            self.number, self.problem = self._socket.getsockname()[1], None


async def _called(listener: socket.socket) -> None:
    """Wait until a connection is there to be accepted."""
    loop, called = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener.fileno(), called.set)
    try:
        await called.wait()
    finally:
        loop.remove_reader(listener.fileno())
