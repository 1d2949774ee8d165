"""Runs uvicorn on the gateway's event loop, and leaves signal handling to the gateway."""

import contextlib
from collections.abc import Iterator
from urllib.parse import quote_from_bytes

import uvicorn
from quart import Quart
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 128 * 2**10
_ASCII = bytes(range(128))


class _LimitedProtocol(HttpToolsProtocol):
    """Limits the size of a request's URL and headers, and accepts raw UTF-8 in the URL.

    httptools would buffer a URL and headers of any size, before any token is checked. It would also
    reject a URL that contains raw UTF-8, which curl sends as it was typed. uvicorn has no setting
    for either, so this is the one place that depends on the methods of its protocol class.
    """

    _head_bytes = 0
    _in_first_line = True

    def data_received(self, data: bytes) -> None:
        if self._in_first_line:
            line, end, rest = data.partition(b"\n")
            self._in_first_line = not end
            if not line.isascii():
                data = quote_from_bytes(line, safe=_ASCII).encode() + end + rest
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over {MAX_HEAD_BYTES // 2**10} KiB.")

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_headers_complete(self) -> None:
        self._in_first_line = False
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes, self._in_first_line = 0, True
        super().on_message_complete()


class UvicornServer(uvicorn.Server):
    def __init__(self, app: Quart) -> None:
        config = uvicorn.Config(
            app,
            http=_LimitedProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # An access log would contain sign-in tokens and whole messages.
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield
