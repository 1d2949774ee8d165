"""The port for tools: the `Tool` base class, and the values that a tool takes and returns."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import orjson

from sayso.runtime.core.records import Agent, CallFailure
from sayso.runtime.core.values import Address, Exposure, File, Json, Person, Pin, Proposal, digest
from sayso.runtime.core.workspaces import WorkArea

SEARCH_TOOL = "web_search"  # The tool that a message's `webSearch` mode controls.


@dataclass(frozen=True)
class ToolSpec:
    """A tool's definition, as sent to the model and as seen by the guard."""

    name: str
    description: str
    parameters: Json  # A JSON Schema.
    read_only: bool = False
    # Whether running a call twice is harmless, so it can be retried without asking.
    repeatable: bool = False

    @cached_property
    def digest(self) -> str:
        return digest(self.name, self.description, self.parameters, self.read_only, self.repeatable)

    @cached_property
    def size(self) -> int:
        """The approximate size of the definition in a request, in bytes."""
        return len(orjson.dumps((self.name, self.description, self.parameters)))


def _cannot_keep(name: str, data: bytes, media_type: str) -> File:
    raise ToolError("Files cannot be kept here.")


async def _do_nothing(*_: object, **__: object) -> None:
    """Stands in for the engine when a tool is called outside a run."""


def _cannot_send(text: str) -> None:
    raise ToolError("Private messages cannot be sent here.")


@dataclass(frozen=True, slots=True)
class Result:
    """A call's result, when it is more than text. `text`, `images` and `files` are public."""

    text: str
    images: tuple[File, ...] = ()  # Shown to the model.
    files: tuple[File, ...] = ()  # Sent to the person.
    links: tuple[str, ...] = ()  # Addresses that may now be fetched without approval.
    loaded: tuple[str, ...] = ()  # The names of the tools that `load_tools` loaded.


@dataclass(frozen=True, slots=True)
class ToolContext:
    """Tells a tool who is calling it, and where. This class is public."""

    session_id: str
    agent_id: int
    person: Person
    workspace: Path  # The folder may not exist yet.
    # Masks secrets. Results are always masked, but a tool that returns only part of a text must
    # mask the whole text first, because half a secret would not be recognised.
    mask: Callable[[str], str] = str
    # Stores a name, bytes and a media type as a `File` for a `Result`. It writes to disk, so call
    # it in a thread.
    keep: Callable[[str, bytes, str], File] = _cannot_keep
    links: frozenset[str] = frozenset()  # Addresses that came from a person or a search result.
    exposure: Exposure = field(default_factory=Exposure)  # What the model has seen so far.
    typed: str = ""  # The message that is being answered, if a person wrote it.
    scheduled: bool = False  # Whether a schedule started the run.
    # A token that the HTTP caller passed for tools to use on their behalf.
    downstream_token: str | None = field(default=None, repr=False)
    # The next five fields are set only while a tool with `needs_caller` runs.
    accounts: tuple[str, ...] = ()  # The person's id, and then the ids of their linked accounts.
    private: bool = False  # Whether the answer goes to the person alone, and not to a group.
    approved_by: tuple[str, ...] = ()  # The ids of the people who approved or granted the call.
    call_id: str = ""  # The same for every attempt at this call, and different for any other call.
    # Sends the person a text that no model or group sees. It leaves when the call has ended.
    send_private: Callable[[str], None] = _cannot_send
    pins: tuple[Pin, ...] = ()  # The files as they were approved, if this call needed approval.
    # Tells whether the rules let this call continue with other arguments, as after a redirect.
    may_become: Callable[[Json], bool] = lambda arguments: True
    # Tells whether the rules would allow another tool's call, given by name and arguments.
    allows: Callable[[str, Json], bool] = lambda tool, arguments: True
    area: WorkArea | None = None  # What kind of folder `workspace` is. None outside a run.
    # Whether the call is allowed only because it is contained. The tool must then keep it so.
    contained: bool = False
    task_id: str = ""  # The id of the person's own run, even for a sub-agent's call.
    proposal: Proposal | None = None  # What `Tool.propose` stored for this call.
    agent_name: str = ""
    # Commits an audit entry for this call. It takes the kind, a text that can be erased later, and
    # facts by name. Raises `ToolError` if the run has ended.
    audit: Callable[..., Awaitable[None]] = _do_nothing
    # Raises `ToolError` if the files that the call's approval is bound to have changed.
    check_files: Callable[[], Awaitable[None]] = _do_nothing
    address: Address | None = None  # The run's chat. None over HTTP, and for a sub-agent.


@dataclass(frozen=True, slots=True)
class CallInfo:
    """A tool's description of one call, which the guard matches its rules against."""

    arguments: Json  # With paths resolved.
    inner: tuple[Json, ...] = ()  # For a shell command, the arguments for each command inside it.
    compound: bool = False  # Whether the command chains, pipes, redirects or substitutes.
    chain: tuple["CallInfo", ...] = ()  # The calls that it consists of, if it only joins them.
    understood: bool = True  # False if the command could not be parsed.
    caution: str | None = None  # A warning for the approver.
    # Whether it may run when no rule matches. If None, `read_only` decides.
    harmless: bool | None = None
    # Whether, if no rule matches, one approval covers the tool's later calls in the session.
    covers_session: bool = False
    # A read call, as a tool and its arguments, that would reveal as much as this call's failure.
    reveals: tuple[str, Json] | None = None
    # Whether it can change only the workspace, and has no credential and no open network. The
    # engine withdraws this if it cannot take a checkpoint, since the change could not be undone.
    contained: bool = False
    summary: str | None = None  # What the call would do, in words. It opens the call's card.
    # For a call that writes to a copy's real folder, the paths. Such a call always asks.
    applies: tuple[str, ...] | None = None
    # Calls of other tools that this one amounts to. The strictest verdict on any of them decides.
    includes: tuple[tuple[str, Json], ...] = ()
    grants: tuple[tuple[str, Json], ...] = ()  # Other calls that approving this one would permit.
    # The arguments, each a list of names, that give the call more rights than others of its tool.
    # An allow rule covers the call only if it names them, and any approval of it is bound to the
    # files that the agent has changed.
    rights: tuple[str, ...] = ()
    # Whether it has a credential or an open network, so that its card lists the agent's files.
    lists_changes: bool = False


class ToolError(Exception):
    """A tool call failed. The message goes to the model. Only a `transient` failure is retried.

    Set `tell` to show the message to the person too, when only they can fix the cause.
    """

    failure: CallFailure = "failed"

    def __init__(self, text: str, *, transient: bool = False, tell: bool = False) -> None:
        super().__init__(text)
        self.transient, self.tell = transient, tell


class NotRun(ToolError):
    """The call failed before it could have any effect."""

    failure = "not_run"


class OutcomeUnknown(ToolError):
    """The call broke off, and may have done all, part or none of its work."""

    failure = "unknown"


class SignInRequired(Exception):
    """The call did not run, because the person must first connect their account at a service."""

    def __init__(self, service: str) -> None:
        super().__init__(service)
        self.service = service


class Tool(ABC):
    """The base class of all tools.

    A subclass sets `spec` and implements `describe_call` and `run`.
    """

    spec: ToolSpec
    timeout: float = 30
    outside: bool = True  # Whether its results may contain text that an outsider wrote.
    added: bool = False  # True if it is not built in. `load_tools` may then defer its definition.
    # A private copy is made before a call that uses the workspace. A call that changes it also
    # waits for its turn to write, and runs between two checkpoints.
    workspace_use: Literal["none", "reads", "changes"] = "none"
    tenants: frozenset[str] | None = None  # The tenants that may use it. None means all.
    needs_verifying: bool = False  # Whether it implements `verify`.
    needs_caller: bool = False  # Whether its context needs the details that cost a query.
    # Increase a built-in tool's version when the same arguments start to do something else. That
    # voids its grants and open approvals. New wording or optional arguments need no new version.
    version: int = 1
    other_arguments: tuple[str, ...] = ()  # Rules can match these, though the schema lacks them.

    @property
    def has_effects(self) -> bool:
        """Whether a call may change something, directly or through a sub-agent."""
        return not self.spec.read_only

    @property
    def exposure(self) -> Exposure:
        """The exposure that a model gains from this tool's results."""
        return Exposure(outside=self.outside, private=self.outside)

    @property
    def identity(self) -> str:
        """The value that approvals and grants are bound to.

        For an added tool, its definition's digest.
        """
        return self.spec.digest if self.added else f"{self.spec.name}/{self.version}"

    @property
    def argument_names(self) -> set[str]:
        """The arguments that a guard rule can match."""
        return {*self.spec.parameters.get("properties", ()), *self.other_arguments}

    def broke_off(self, text: str, *, transient: bool = False) -> ToolError:
        """Build the error for a call that ended without an answer, and so may have had effects."""
        if self.spec.read_only:
            return ToolError(text, transient=transient)
        text += " Its outcome is unknown: it may have taken effect."
        return OutcomeUnknown(text, transient=transient)

    def is_offered_to(self, agent: Agent) -> bool:
        """Whether this agent's requests should include the tool. This must be quick."""
        return True

    def is_offered_in(self, area: WorkArea) -> bool:
        """Whether the tool is of any use in this kind of workspace. This must be quick."""
        return True

    def spec_at(self, address: Address | None) -> ToolSpec | None:
        """Return the definition to offer in this chat, or None if the tool is of no use there."""
        return self.spec

    async def verify(self, arguments: Json, context: ToolContext) -> None:
        """Raise `ToolError` if another service says that this person may not make the call.

        It is called before the guard sees the call, and again after an approval.
        """
        return

    def briefing(self, context: ToolContext) -> str:
        """Return a paragraph for the system message.

        It is called once per run, on the event loop.
        """
        return ""

    async def propose(self, arguments: Json, context: ToolContext) -> Proposal | None:
        """Store the changes that the call would make, so that its approval is for exactly those.

        This is called once, before the guard sees the call. Raises `ToolError` if it cannot work.
        """
        return None

    async def diff(self, arguments: Json, context: ToolContext) -> str | None:
        """Describe what the call would change, for the approver.

        Raises `ToolError` if the call is certain to fail.
        """
        return None

    async def pins(self, arguments: Json, context: ToolContext) -> tuple[Pin, ...]:
        """Return the workspace files that the call would run or change, in their current state."""
        return ()

    def patterns(self, argument: str, pattern: str) -> list[str]:
        """Normalise a guard rule's pattern as `describe_call` normalises that argument.

        The rule matches if any of the results does. Raises `ValueError` if it can never match.
        """
        return [pattern]

    def wider_patterns(self, argument: str, pattern: str) -> list[str]:
        """Add the spellings that a rule which asks or denies should also catch."""
        return [pattern]

    @abstractmethod
    def describe_call(self, arguments: Json, context: ToolContext) -> CallInfo:
        """Validate a call and describe it for the guard. Raises `ToolError` for bad arguments."""

    @abstractmethod
    async def run(self, arguments: Json, context: ToolContext) -> str | Result:
        """Run the call. Raises `ToolError`. If cancelled, it must leave nothing running."""
