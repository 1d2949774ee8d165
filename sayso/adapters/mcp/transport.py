"""The base class of MCP endpoints, for both local processes and remote servers."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from importlib.metadata import version
from typing import Any

from mcp import Client
from mcp.client import Transport
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp_types import Implementation

MAX_MESSAGE_BYTES = 32 * 2**20
TOO_LARGE = f"it sent a message of over {MAX_MESSAGE_BYTES // 2**20} MiB"
_CLIENT_INFO = Implementation(name="sayso", version=version("sayso"))


class Endpoint(ABC):
    about: str  # A label for people. It omits arguments, paths and queries, which may be secret.
    modes: tuple[str, ...]  # The SDK's handshake modes, in the order in which they are tried.

    @abstractmethod
    def open(self, ended: Callable[[], None]) -> Transport:
        """Open a transport, which calls `ended` if it notices that the connection has closed."""

    @abstractmethod
    def explain(self, error: BaseException) -> str:
        """Explain to an admin why the last connection failed."""

    @contextlib.asynccontextmanager
    async def connect(
        self, ended: Callable[[], None] = lambda: None, **options: Any
    ) -> AsyncIterator[Client]:
        async with contextlib.AsyncExitStack() as stack:
            for mode in self.modes:
                client = Client(
                    self.open(ended),
                    mode=mode,
                    client_info=_CLIENT_INFO,
                    cache=None,
                    validate_tool_results=False,  # A call that ran must not be reported as failed.
                    **options,
                )
                try:
                    await stack.enter_async_context(client)
                    break
                except Exception as errors:
                    broken = isinstance(error := root_cause(errors), ConnectionClosedError)
                    if mode == self.modes[-1] or broken or not isinstance(error, MCPError):
                        raise
            yield client


def root_cause(error: BaseException) -> BaseException:
    """Unwrap an error from the nested exception groups of the SDK's task groups."""
    return root_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def describe_error(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    return " ".join(str(error).split())[:300] or type(error).__name__
