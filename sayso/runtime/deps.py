"""The parts that an engine is made of. What can be saved is in `records`; this is the rest."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sayso.runtime.dispatcher import Dispatcher
from sayso.runtime.guard import Guard
from sayso.runtime.hub import Hub
from sayso.runtime.limits import Limits
from sayso.runtime.models import Models
from sayso.runtime.people import People
from sayso.runtime.ports.outlet import Outlet
from sayso.runtime.ports.store import Store
from sayso.runtime.ports.tool import Tool
from sayso.runtime.records import Session
from sayso.runtime.secrets import Secrets


@dataclass(frozen=True, slots=True)
class Workspaces:
    root: Path  # Holds the sessions' own folders.
    named: Mapping[str, Path] = field(default_factory=dict)

    def path(self, session: Session) -> Path:
        return self.named[session.workspace] if session.workspace else self.root / session.folder


@dataclass(frozen=True, slots=True, kw_only=True)
class Deps:
    store: Store
    models: Models
    tools: Mapping[str, Tool]
    guard: Guard
    people: People
    workspaces: Workspaces
    limits: Limits
    secrets: Secrets
    hub: Hub
    dispatcher: Dispatcher
    outlets: dict[str, Outlet] = field(default_factory=dict)  # The channels that this node holds.
    asked: asyncio.Event = field(default_factory=asyncio.Event)  # A new decision will expire.
    started_at: float = field(default_factory=time.time)
