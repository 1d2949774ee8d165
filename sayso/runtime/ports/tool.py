"""The port for tools."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import orjson

from sayso.runtime.values import Json, Person, digest

SEARCH_TOOL = "web_search"  # The one that a message's `webSearch` mode is about.


@dataclass(frozen=True)
class ToolSpec:
    name: str
    description: str
    parameters: Json  # A JSON Schema.
    read_only: bool = False
    repeatable: bool = False  # Running it twice does no harm, so it may be tried again unasked.

    @cached_property
    def digest(self) -> str:
        return digest(self.name, self.description, self.parameters, self.read_only, self.repeatable)

    @cached_property
    def size(self) -> int:
        """In bytes, roughly as it is sent."""
        return len(orjson.dumps((self.name, self.description, self.parameters)))


@dataclass(frozen=True, slots=True)
class ToolContext:
    session_id: str
    agent_id: int
    person: Person
    workspace: Path  # It may not exist yet.
    # Results are masked anyway. A tool that gives out part of a text masks the whole first.
    mask: Callable[[str], str] = str


@dataclass(frozen=True, slots=True)
class Reading:
    """A call as the guard's patterns should see it."""

    arguments: Json  # With paths resolved.
    inner: tuple[Json, ...] = ()  # The same arguments for each command inside a command.
    compound: bool = False  # It chains, pipes, redirects or substitutes.
    understood: bool = True
    unconfined: bool = False  # A sandbox was wanted and there is none.
    caution: str | None = None  # For whoever is asked to approve it.


class ToolError(Exception):
    """The call failed. The text goes to the model; only a `transient` failure is tried again."""

    def __init__(self, text: str, *, transient: bool = False) -> None:
        super().__init__(text)
        self.transient = transient


class Tool(ABC):
    spec: ToolSpec
    timeout: float = 30

    @abstractmethod
    def read(self, arguments: Json, context: ToolContext) -> Reading:
        """Check the arguments before anyone is asked. Raises `ToolError`."""

    @abstractmethod
    async def run(self, arguments: Json, context: ToolContext) -> str:
        """Do the work. Raises `ToolError`. When cancelled, leaves nothing running."""
