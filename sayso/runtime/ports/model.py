"""The port for language models."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from sayso.runtime.core.values import Json, Message, Usage
from sayso.runtime.ports.tool import ToolSpec


@dataclass(frozen=True, slots=True)
class Request:
    """One request to a model, in Sayso's own format."""

    # One system message comes first, and each call is directly followed by its result.
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()  # The history may also contain calls of other tools.
    # A JSON Schema for the reply, for models that can enforce one. The prompt states it too.
    schema: Json | None = None
    files: Path = Path()  # The folder that the keys of the messages' images are relative to.
    # How much was dropped to fit the window: earlier messages, and part of the sender's message.
    messages_left_out: int = 0
    characters_left_out: int = 0
    # When False, the tools are still sent, so that the cached prefix holds, but none may be called.
    may_call: bool = True
    # Whether the history is so long that keeping it cached matters more than enforcing `may_call`.
    # The last message forbids calls too, and a reply that makes one is asked for again.
    is_long: bool = False


@dataclass(frozen=True, slots=True)
class Completion:
    """A model's complete reply."""

    message: Message
    usage: Usage = field(default_factory=Usage)
    # The request's body, exactly as it was sent.
    sent: bytes = field(default=b"", repr=False, compare=False)


class Listener(Protocol):
    """Receives a reply's text and reasoning as they are streamed."""

    def write(self, delta: str) -> None: ...

    def think(self, delta: str) -> None: ...

    def restart(self) -> None:
        """Discard everything received so far, because the reply starts again."""
        ...


class ModelError(Exception):
    """The model gave no usable reply. The message is shown to the person who asked.

    Only a `transient` error is retried. `wait` is the delay in seconds that the server asked for.
    """

    def __init__(self, text: str, *, transient: bool = False, wait: float | None = None) -> None:
        super().__init__(text)
        self.transient, self.wait = transient, wait
        self.retries: int | None = None  # Set to retry a transient error less often than usual.
        self.billed = False  # Whether the model worked on the request, even if no text arrived.
        self.usage = Usage()  # What the server counted for a reply that cannot be used.


class KeyRefused(ModelError):
    """The server rejected the API key."""


class ContextOverflow(ModelError):
    """The request was too long for the model."""


class Model(Protocol):
    """A connection to one model."""

    name: str
    context_tokens: int  # The size of its context window.

    async def complete(self, request: Request, listener: Listener) -> Completion:
        """Send one request, without retries. Raises `ModelError`, also when the reply stalls."""
        ...

    async def serialize(self, request: Request) -> bytes:
        """Return the body that `complete` would send for this request."""
        ...

    async def close(self) -> None: ...
