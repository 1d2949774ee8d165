"""What a program that we start and a server on the network have in common."""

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
_US = Implementation(name="sayso", version=version("sayso"))


class Endpoint(ABC):
    about: str  # For people. It holds no arguments, path or query, since those may be secret.
    modes: tuple[str, ...]  # The SDK's ways to shake hands, in the order that they are tried.

    @abstractmethod
    def open(self, ended: Callable[[], None]) -> Transport:
        """A new connection. It calls `ended` if it notices its own end."""

    @abstractmethod
    def explain(self, error: BaseException) -> str:
        """Why the last connection failed, for an admin."""

    @contextlib.asynccontextmanager
    async def connect(
        self, ended: Callable[[], None] = lambda: None, **options: Any
    ) -> AsyncIterator[Client]:
        async with contextlib.AsyncExitStack() as stack:
            for mode in self.modes:
                client = Client(
                    self.open(ended),
                    mode=mode,
                    client_info=_US,
                    cache=None,
                    validate_tool_results=False,  # A call that ran must not look as if it failed.
                    **options,
                )
                try:
                    await stack.enter_async_context(client)
                    break
                except Exception as errors:
                    broken = isinstance(error := cause(errors), ConnectionClosedError)
                    if mode == self.modes[-1] or broken or not isinstance(error, MCPError):
                        raise
            yield client


def cause(error: BaseException) -> BaseException:
    """The SDK's task groups wrap each error several times."""
    return cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def said(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    return " ".join(str(error).split())[:300] or type(error).__name__
