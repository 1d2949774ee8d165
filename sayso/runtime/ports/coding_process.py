"""The port for a coding agent's running process, and the events that it reports."""

import asyncio
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from sayso.runtime.core.records import Outcome, PlanStep
from sayso.runtime.core.values import Json, Usage


@dataclass(frozen=True, slots=True)
class AgentCall:
    """A coding agent's tool call, described as a call of one of Sayso's tools."""

    id: str  # The agent's own id for it.
    tool: str
    arguments: Json


@dataclass(frozen=True, slots=True)
class Said:
    text: str
    starts_message: bool = False


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


@dataclass(frozen=True, slots=True)
class Warned:
    """A warning from the agent's program, and not from its model."""

    text: str


@dataclass(frozen=True, slots=True)
class Planned:
    steps: tuple[PlanStep, ...]


@dataclass(frozen=True, slots=True)
class CallRunning:
    """The agent is making a call for which it has not asked."""

    call: AgentCall


@dataclass(frozen=True, slots=True)
class CallEnded:
    call: AgentCall
    outcome: Outcome


@dataclass(frozen=True, slots=True)
class PermissionRequest:
    call: AgentCall
    allowed: asyncio.Future[bool]  # The agent waits until this is set.


@dataclass(frozen=True, slots=True)
class ModelRequest:
    """The agent wants to call its model."""

    allowed: asyncio.Future[bool]  # The request is sent only if this is set to True.


@dataclass(frozen=True, slots=True)
class TurnEnded:
    problem: str | None = None  # Why the answer may be incomplete.


Report: TypeAlias = Said | Thought | Warned | Planned | CallRunning | CallEnded
AgentEvent: TypeAlias = Report | PermissionRequest | ModelRequest | TurnEnded


@dataclass(frozen=True, slots=True)
class ModelUse:
    """One of the agent's model requests, as the proxy saw it."""

    started_at: float
    ended_at: float
    usage: Usage
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Bookmark:
    """How much of the ledger the agent's own session holds."""

    seq: int  # The last entry that existed when the agent was last prompted.
    run_id: str  # The run in which that happened.


class AgentProcess(Protocol):
    """A coding agent's running process. Its methods raise `CodingAgentFailed`."""

    @property
    def bookmark(self) -> Bookmark | None:
        """The bookmark of the agent's earlier session in this conversation, if it had one."""

    async def open_session(self, *, resume: bool) -> bool:
        """Open the agent's session. Returns whether it is the earlier one."""

    def prompt(self, text: str, bookmark: Bookmark) -> None:
        """Start the agent's turn. The bookmark is saved once the agent has taken the prompt."""

    async def next_event(self) -> AgentEvent: ...
