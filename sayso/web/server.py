"""uvicorn, inside our own event loop and under our own signal handling."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Self

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

App = Callable[[Any, Any, Any], Awaitable[None]]  # ASGI.
RETRY_SECONDS = 5
MAX_HEAD_BYTES = 128 * 2**10


def sign_in_link(base_url: str, token: str) -> str:
    return f"{base_url.rstrip('/')}/login?token={token}"


class _OnDemand:
    """Loads the application at the first request, so a gateway used from chats does without."""

    def __init__(self, load: Callable[[], App]) -> None:
        self._load, self._lock = load, asyncio.Lock()
        self._app: App | None = None

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if self._app is None:
            async with self._lock:
                self._app = self._app or await asyncio.to_thread(self._load)
        await self._app(scope, receive, send)


class _Bounded(HttpToolsProtocol):
    """httptools would take in an address and headers of any size, before any token is checked."""

    _head_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over {MAX_HEAD_BYTES // 2**10} KiB.")

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()


class _Embedded(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class Server:
    """Takes its port at once, so that a taken one is known before anything slow starts."""

    def __init__(self, host: str, port: int) -> None:
        self.port = port
        self.problem: str | None = None
        self._host = host
        self._socket: socket.socket | None = None
        self._uvicorn: _Embedded | None = None
        self._stopped = asyncio.Event()

    def __enter__(self) -> Self:
        self._bind()
        return self

    def __exit__(self, *_: object) -> None:
        if self._socket:
            self._socket.close()

    async def serve(self, load: Callable[[], App]) -> None:
        while self._socket is None:
            await asyncio.sleep(RETRY_SECONDS)
            self._bind()
        config = uvicorn.Config(
            _OnDemand(load),
            http=_Bounded,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # A line would hold a sign-in token, or a whole message.
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        self._uvicorn = _Embedded(config)
        try:
            await self._uvicorn.serve([self._socket])
        finally:
            self._stopped.set()

    async def stop(self) -> None:
        if self._uvicorn:
            self._uvicorn.should_exit = True
            await self._stopped.wait()

    def _bind(self) -> None:
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        try:
            self._socket = socket.create_server(
                (self._host, self.port), family=family, backlog=2048
            )
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                self.problem = f"Port {self.port} is already in use. Set another as [server] port."
            else:
                where = f"{self._host}:{self.port}"
                self.problem = f"Cannot listen on {where}: {error.strerror}. See [server] host."
        else:
            self.port, self.problem = self._socket.getsockname()[1], None
