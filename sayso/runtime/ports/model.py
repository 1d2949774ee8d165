"""The port for language models."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from sayso.runtime.core.values import Json, Message, Usage
from sayso.runtime.ports.tool import ToolSpec


@dataclass(frozen=True, slots=True)
class Request:
    messages: Sequence[Message]  # One system message first; every call directly before its result.
    tools: Sequence[
        ToolSpec
    ] = ()  # The history may hold calls of others, also when there are none.
    # A JSON Schema for the reply, for models that can enforce one. The prompt states it too.
    schema: Json | None = None
    files: Path = Path()  # Where the keys of the messages' images start.
    # What had to go so that it fits: earlier turns' messages, and part of the sender's own.
    messages_left_out: int = 0
    characters_left_out: int = 0
    # When False, the tools are still sent, so that the cached prefix holds, but none may be called.
    may_call: bool = True


@dataclass(frozen=True, slots=True)
class Completion:
    message: Message
    usage: Usage = field(default_factory=Usage)
    sent: bytes = field(default=b"", repr=False, compare=False)  # The request, as it went out.


class Listener(Protocol):
    """Hears a reply as it is written."""

    def write(self, delta: str) -> None: ...

    def think(self, delta: str) -> None: ...

    def restart(self) -> None:
        """Withdraw what has been heard of this reply."""
        ...


class ModelError(Exception):
    """No reply. The text is for the person who asked. Only a `transient` one is tried again."""

    def __init__(self, text: str, *, transient: bool = False, wait: float | None = None) -> None:
        super().__init__(text)
        self.transient, self.wait = transient, wait
        self.retries: int | None = None  # For a transient error that deserves fewer than usual.
        self.billed = False  # Whether the model worked on the request, even if nothing was heard.
        self.usage = Usage()  # What the server counted for a reply that cannot be used.


class KeyRefused(ModelError):
    """The server does not take the API key."""


class ContextOverflow(ModelError):
    """The request was too long for the model."""


class Model(Protocol):
    name: str
    context_tokens: int

    async def complete(self, request: Request, listener: Listener) -> Completion:
        """Ask once, without retries. Raises `ModelError`, also when the reply stalls."""
        ...

    async def serialize(self, request: Request) -> bytes:
        """What `complete` would send."""
        ...

    async def close(self) -> None: ...
