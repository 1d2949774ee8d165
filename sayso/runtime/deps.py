"""The parts that an engine is made of. What can be saved is in `records`; this is the rest."""

import asyncio
import hashlib
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sayso.runtime import clock
from sayso.runtime.approval.guard import Guard
from sayso.runtime.limits import Limits
from sayso.runtime.models import Models
from sayso.runtime.ports.calendar import Calendar
from sayso.runtime.ports.library import Library
from sayso.runtime.ports.outlet import Outlet
from sayso.runtime.ports.store import Store, Tx
from sayso.runtime.ports.unpacker import Unpacker
from sayso.runtime.reading.hub import Hub
from sayso.runtime.records import Event, Run, Session
from sayso.runtime.runs.dispatcher import Dispatcher
from sayso.runtime.secrets import Secrets
from sayso.runtime.site import Site
from sayso.runtime.team.people import People
from sayso.runtime.tools.box import Toolbox
from sayso.runtime.values import DEFAULT_TENANT, File


@dataclass(frozen=True, slots=True)
class Workspaces:
    root: Path  # Holds the sessions' own folders.
    named: Mapping[str, Path] = field(default_factory=dict)
    tenants: Mapping[str, Sequence[str]] = field(default_factory=dict)  # Whom each of those serves.

    def serving(self, tenant: str) -> list[str]:
        return [name for name in self.named if tenant in self.tenants.get(name, [DEFAULT_TENANT])]

    def path(self, session: Session) -> Path:
        return self.named[session.workspace] if session.workspace else self.root / session.folder

    def keep(self, folder: str, name: str, data: bytes, media_type: str) -> File:
        """Store bytes durably, beside a session's or a person's `folder` and erased with it."""
        key = f"{folder}.kept/{hashlib.sha256(data).hexdigest()[:32]}"
        if not (path := self.root / key).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            Path(file.name).replace(path)
        return File(name, media_type, len(data), key)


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
    site: Site
    hub: Hub
    dispatcher: Dispatcher
    # An embedded engine may do without these.
    unpacker: Unpacker | None = None
    calendar: Calendar | None = None
    library: Library | None = None
    outlets: dict[str, Outlet] = field(default_factory=dict)  # The channels that this node holds.
    languages: dict[str, str] = field(default_factory=dict)  # By channel.
    # Each sees every stored event inside its transaction, and acts with `Tx.after_commit`.
    observers: list[Callable[[Tx, Run, Event], None]] = field(default_factory=list)
    asked: asyncio.Event = field(default_factory=asyncio.Event)  # A new decision will expire.
    scheduled: asyncio.Event = field(default_factory=asyncio.Event)  # A schedule has changed.
    started_at: float = field(default_factory=clock.now)
