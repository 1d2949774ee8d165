"""The ports for a cluster: leases in the database, and signals between nodes that may be lost."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from sayso.runtime.core.records import ChannelLease, NodeLease
from sayso.runtime.core.values import Address

GRACE_SECONDS = 0.5  # If work has waited longer than this, its signal may have been lost.
SETTINGS = "[settings]"  # The key, among the problems of a node's channels, for its failed reload.


@dataclass(frozen=True, slots=True)
class Poll:
    """The result of a node's regular database poll.

    It lists all the work that a lost signal or a dead node could have left undone.
    """

    nodes: list[NodeLease]
    channel_leases: list[ChannelLease]
    working: frozenset[str]  # The ids of the runs that this node still owns.
    ready_sessions: list[str]  # They have work that this node may do, and no live worker.
    unsent: list[Address]  # Chats on this node's channels that have messages in the outbox.
    last_events: dict[str, int]  # The latest event's `seq` for each session that was asked about.
    decisions_due: bool
    schedules_due: bool
    audit_due: bool  # Whether audit entries are waiting to be linked into the chain.
    default_model: str | None
    settings: dict[str, str]  # The preferences under `settings/`, which ask nodes to reload.
    knowledge: str  # A value that changes whenever an agent's name or knowledge base does.


class Registry(Protocol):
    """Manages this node's lease. The store refuses writes from a node without a lease.

    Each call may raise `StoreUnavailable`.
    """

    id: str
    lease: float  # The length of a lease, in seconds.

    @property
    def seconds_left(self) -> float:
        """How long this node may still act. Other nodes wait somewhat longer before taking over."""

    async def join(self, node: NodeLease) -> None:
        """Take a new lease, and end the earlier one."""

    async def renew(self, channels: Sequence[str], problems: Mapping[str, str]) -> None:
        """Extend the lease, and publish this node's channels and their problems."""

    async def poll(self, limit: int, sessions: Collection[str]) -> Poll:
        """Look for waiting work in at most this many sessions, and for new events in `sessions`."""

    async def reap(self) -> None:
        """Remove the nodes whose leases have expired, which frees their runs and channels."""

    def give_up(self) -> None:
        """Treat the lease as lost until the next `join`."""


Signal = list[Any]  # A name and its arguments, all JSON-serialisable.


class Bus(Protocol):
    """Carries signals between nodes. The signals from one node arrive in order, or are lost."""

    problem: str | None

    def send(self, signal: Signal, to: str | None) -> None:
        """Send a signal to one listener, or to all listeners if `to` is None. This never waits."""

    async def listen(self, name: str, receive: Callable[[Signal], None]) -> NoReturn:
        """Send and receive signals until cancelled, and reconnect after any outage."""

    async def close(self) -> None:
        """Send the remaining signals, if that is possible without waiting."""
