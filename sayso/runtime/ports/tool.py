"""The port for tools."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import orjson

from sayso.runtime.core.values import Exposure, File, Json, Person, Pin, digest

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


def _nowhere(name: str, data: bytes, media_type: str) -> File:
    raise ToolError("Files cannot be kept here.")


@dataclass(frozen=True, slots=True)
class Result:
    """What a call gives, where that is more than text. Public: `text`, `images`, `files`."""

    text: str
    images: tuple[File, ...] = ()  # For the model to see.
    files: tuple[File, ...] = ()  # For the person to get.
    links: tuple[str, ...] = ()  # Addresses that may now be fetched unasked.
    loaded: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ToolContext:
    """Who calls a tool, and where. Public."""

    session_id: str
    agent_id: int
    person: Person
    workspace: Path  # It may not exist yet.
    # Results are masked anyway. A tool that gives out part of a text masks the whole first.
    mask: Callable[[str], str] = str
    # Stores a name, bytes and a media type for a `Result`. It writes to disk: call it in a thread.
    keep: Callable[[str, bytes, str], File] = _nowhere
    links: frozenset[str] = frozenset()  # Addresses that came from a person or a search result.
    exposure: Exposure = field(default_factory=Exposure)  # What the model has seen so far.
    typed: str = ""  # The message that is being answered, if a person wrote it.
    scheduled: bool = False  # A schedule started the run.
    downstream_token: str | None = field(default=None, repr=False)
    pins: tuple[Pin, ...] = ()  # The files as they were approved, if this call needed approval.
    # Whether the rules let this call go on with other arguments, as after a redirect.
    may_become: Callable[[Json], bool] = lambda arguments: True


@dataclass(frozen=True, slots=True)
class CallInfo:
    """A call as the guard's patterns should see it."""

    arguments: Json  # With paths resolved.
    inner: tuple[Json, ...] = ()  # The same arguments for each command inside a command.
    compound: bool = False  # It chains, pipes, redirects or substitutes.
    understood: bool = True
    caution: str | None = None  # For whoever is asked to approve it.
    harmless: bool | None = None  # Whether it runs when no rule matches. None: if it only reads.
    covers_session: bool = False  # With no rule, one approval covers the session's later calls.
    reveals: tuple[str, Json] | None = None  # The read that would tell as much as its failure does.
    grants: tuple[tuple[str, Json], ...] = ()  # Other calls that approving this one would permit.


class ToolError(Exception):
    """The call failed. The text goes to the model; only a `transient` failure is tried again.

    With `tell`, the person is shown it too, since only they can mend it.
    """

    def __init__(self, text: str, *, transient: bool = False, tell: bool = False) -> None:
        super().__init__(text)
        self.transient, self.tell = transient, tell


class Tool(ABC):
    spec: ToolSpec
    timeout: float = 30
    outside: bool = True  # Its results may hold words that anyone wrote.
    added: bool = False  # Not built in, so its definition may wait to be loaded.
    tenants: frozenset[str] | None = None  # Those that it serves. None: all.
    # Raise a built-in tool's version when the same arguments come to do something else. That voids
    # its grants and open approvals. New wording and new optional arguments need no new version.
    version: int = 1

    @property
    def has_effects(self) -> bool:
        """Whether a call may change something, itself or through a sub-agent."""
        return not self.spec.read_only

    @property
    def exposure(self) -> Exposure:
        """What a model has seen once it has this tool's result."""
        return Exposure(outside=self.outside, private=self.outside)

    @property
    def identity(self) -> str:
        """What approvals and grants are bound to. An added tool has only its definition."""
        return self.spec.digest if self.added else f"{self.spec.name}/{self.version}"

    def is_offered_to(self, agent_id: int) -> bool:
        """Whether this agent's requests should carry its definition. It must be quick."""
        return True

    def briefing(self, context: ToolContext) -> str:
        """A paragraph for the system message. It is asked for at each run, on the event loop."""
        return ""

    async def diff(self, arguments: Json, context: ToolContext) -> str | None:
        """What the call would change, for whoever is asked to approve it.

        Raises `ToolError` if the call is bound to fail.
        """
        return None

    async def pins(self, arguments: Json, context: ToolContext) -> tuple[Pin, ...]:
        """The workspace files that the call would run or change, as they are now."""
        return ()

    def patterns(self, argument: str, pattern: str) -> list[str]:
        """A guard rule's pattern, normalised as `read` normalises that argument.

        The rule matches if any of the results does. Raises `ValueError` if it can never match.
        """
        return [pattern]

    @abstractmethod
    def describe_call(self, arguments: Json, context: ToolContext) -> CallInfo:
        """Check the arguments before anyone is asked. Raises `ToolError`."""

    @abstractmethod
    async def run(self, arguments: Json, context: ToolContext) -> str | Result:
        """Do the work. Raises `ToolError`. When cancelled, leaves nothing running."""
