"""The endpoint of a remote MCP server, over streamable HTTP or the older SSE transport."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

import httpx2
from mcp.client.oauth import AuthorizationRequiredError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from sayso.adapters.mcp.transport import MAX_MESSAGE_BYTES, TOO_LARGE, Endpoint, describe_error

CONNECT_SECONDS, CLOSE_SECONDS = 10, 2
# The downstream token of the current call. The SDK sends each request in its caller's context, so
# one caller's token never reaches another caller's request.
forwarded_token: ContextVar[str | None] = ContextVar("forwarded", default=None)


class HttpEndpoint(Endpoint):
    def __init__(
        self,
        name: str,
        url: str,
        headers: Mapping[str, str],
        auth: httpx2.Auth | None,
        *,
        sse: bool,
        timeout: float,
    ) -> None:
        self.about = httpx2.URL(url).netloc.decode()
        self.modes = ("legacy",) if sse else ("auto",)
        self._name, self._url, self._headers, self._auth, self._sse = name, url, headers, auth, sse
        # Calls have their own timeout. This longer one frees the connections of abandoned calls.
        self._timeout = httpx2.Timeout(timeout + 300, connect=CONNECT_SECONDS)
        self._error_status: int | None = None  # The SDK's errors do not include the HTTP status.

    @contextlib.asynccontextmanager
    async def open(self, ended: Callable[[], None]) -> AsyncIterator[Any]:
        self._error_status = None
        if self._sse:
            async with sse_client(
                self._url, httpx_client_factory=self._client, max_sse_event_size=MAX_MESSAGE_BYTES
            ) as streams:
                yield streams
            return
        async with (
            self._client() as client,
            streamable_http_client(
                self._url,
                http_client=client,
                max_sse_event_size=MAX_MESSAGE_BYTES,
                keep_open_on_network_error=True,  # One failed call must not end concurrent calls.
            ) as streams,
        ):
            yield streams

    def explain(self, error: BaseException) -> str:
        if isinstance(error, AuthorizationRequiredError):
            return f"it wants a sign-in. Run `sayso mcp login {self._name}`, or give it headers"
        if isinstance(failure := error.__cause__ or error, httpx2.RequestError):
            return f"the connection to {self.about} failed: {describe_error(failure)}"
        if (status := self._error_status) is None:
            return describe_error(error)
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return f"it answered HTTP {status}. Check its headers"
        if status in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
            return f"it answered HTTP {status}. If that lasts, check its url and transport"
        return f"it answered HTTP {status}"

    def _client(self, *_: object, **__: object) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=dict(self._headers),
            auth=self._auth,
            timeout=self._timeout,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            event_hooks={"request": [self._prepare], "response": [self._inspect]},
        )

    async def _prepare(self, request: httpx2.Request) -> None:
        if request.method == "DELETE":
            request.extensions["timeout"] = httpx2.Timeout(CLOSE_SECONDS).as_dict()
        elif request.method == "GET":  # The stream of notifications may be silent for days.
            request.extensions["timeout"] = self._timeout.as_dict() | {"read": None}
        elif token := forwarded_token.get():
            request.headers["X-Downstream-Token"] = token

    async def _inspect(self, response: httpx2.Response) -> None:
        if response.request.method == "POST" or self._sse:
            self._error_status = response.status_code if response.is_error else None
        if "event-stream" not in response.headers.get("Content-Type", ""):
            assert isinstance(response.stream, httpx2.AsyncByteStream)
            response.stream = _SizeLimitedStream(response.stream)


class _SizeLimitedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > MAX_MESSAGE_BYTES:
                raise httpx2.ReadError(TOO_LARGE)
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
