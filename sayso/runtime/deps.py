"""The parts that an engine is made of. What can be saved is in `records`; this is the rest."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from sayso.runtime.admin.agents import AgentReference
from sayso.runtime.approvals.guard import Guard
from sayso.runtime.core import clock
from sayso.runtime.core.encryption import Cipher
from sayso.runtime.core.faults import Faults
from sayso.runtime.core.limits import Limits
from sayso.runtime.core.records import Event, Run
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.workspaces import Workspaces
from sayso.runtime.models.router import Models
from sayso.runtime.node.channels import ChannelSender
from sayso.runtime.node.dispatcher import Dispatcher
from sayso.runtime.node.hub import Hub
from sayso.runtime.node.local import LocalNode
from sayso.runtime.people.identity import People
from sayso.runtime.ports.knowledge import KnowledgeBases
from sayso.runtime.ports.services import Backups, Calendar, Unpacker
from sayso.runtime.ports.store import Store, Tx
from sayso.runtime.tools.toolbox import Toolbox


@dataclass(slots=True)
class LastRestore:
    """When the database was last restored from a backup. Read from the store at the start."""

    at: float = 0
    webhooks_doubted_until: float = 0  # Set if nothing says which deliveries were handled.

    def follows(self, sent_at: float | None) -> bool:
        """Whether a message predates the restore, and so may have been acted on already."""
        return sent_at is not None and sent_at < self.at


@dataclass(frozen=True, slots=True, kw_only=True)
class Deps:
    store: Store
    models: Models
    tools: Toolbox
    guard: Guard
    people: People
    workspaces: Workspaces
    limits: Limits
    secrets: Secrets
    site: LocalNode
    hub: Hub
    dispatcher: Dispatcher
    cipher: Cipher
    faults: Faults
    # An embedded engine may do without these.
    unpacker: Unpacker | None = None
    calendar: Calendar | None = None
    library: KnowledgeBases | None = None
    backups: Backups | None = None
    senders: dict[str, ChannelSender] = field(
        default_factory=dict
    )  # The channels that this node holds.
    languages: dict[str, str] = field(default_factory=dict)  # By channel.
    agent_references: list[AgentReference] = field(default_factory=list)
    # Each sees every stored event inside its transaction, and acts with `Tx.after_commit`.
    observers: list[Callable[[Tx, Run, Event], None]] = field(default_factory=list)
    asked: asyncio.Event = field(default_factory=asyncio.Event)  # A new decision will expire.
    scheduled: asyncio.Event = field(default_factory=asyncio.Event)  # A schedule has changed.
    last_restore: LastRestore = field(default_factory=LastRestore)
    started_at: float = field(default_factory=clock.now)
