"""The ports for several nodes: leases in the database, and signals that may be lost."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from sayso.runtime.core.records import ChannelLease, NodeLease
from sayso.runtime.core.values import Address

GRACE_SECONDS = 0.5  # Work that has waited longer may have lost its signal.


@dataclass(frozen=True, slots=True)
class Poll:
    """What the database says of everything that a lost signal or a dead node can leave undone."""

    nodes: list[NodeLease]
    channel_leases: list[ChannelLease]
    working: frozenset[str]  # The runs that are still this node's.
    lanes: list[str]  # Sessions that have work for this node or any, and no live worker.
    unsent: list[Address]  # Where the outbox has something, on this node's channels.
    last_events: dict[str, int]  # Of the sessions asked about.
    decisions_due: bool
    schedules_due: bool
    audit_due: bool  # Audit entries wait to be linked into the chain.
    default_model: str | None
    knowledge: str  # It changes when an agent's name or knowledge base does.


class Registry(Protocol):
    """This node's lease. Without it the store refuses. Each call may raise `StoreUnavailable`."""

    id: str
    lease: float

    @property
    def seconds_left(self) -> float:
        """For which it may act. The others wait somewhat longer before they take over."""

    async def join(self, node: NodeLease) -> None:
        """Take a new lease, and end the earlier one."""

    async def renew(self, problems: Mapping[str, str]) -> None: ...

    async def poll(self, lanes: int, sessions: Collection[str]) -> Poll: ...

    async def reap(self) -> None:
        """Remove the nodes whose leases have ended, which frees all that they held."""

    def give_up(self) -> None: ...


Signal = list[Any]  # A name and its arguments, as JSON can hold them.


class Bus(Protocol):
    """Signals between nodes. Those from one node arrive in order, or not at all."""

    problem: str | None

    def send(self, signal: Signal, to: str | None) -> None:
        """To one listener, or to all. Never waits."""

    async def listen(self, name: str, receive: Callable[[Signal], None]) -> NoReturn:
        """Send and receive until cancelled, through any outage."""

    async def close(self) -> None:
        """Send what is left, if that can be done at once."""
