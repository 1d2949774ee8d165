"""The port for the agents' knowledge bases, and what they store."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from sayso.runtime.core.faults import Faults
from sayso.runtime.core.records import Agent

if TYPE_CHECKING:
    from sayso.runtime.ports.store import Tx

MAX_QUERY_CHARACTERS = 2000


@dataclass(slots=True, kw_only=True)
class Document:
    """One version of a file."""

    id: int = 0  # The store gives it.
    tenant: str
    agent_id: int
    name: str
    folder: str | None = None  # Its name in the settings. None for an upload.
    stamp: str = ""  # Changes whenever the file in the folder does.
    digest: str = ""
    size: int = 0
    passages: int = 0
    problem: str | None = None  # Why it could not be read.
    current: bool = False  # Else it is still being written, or waits to be cleared away.
    embedded_by: str = ""  # The model that has been through all of it.
    updated_at: float


@dataclass(slots=True, kw_only=True)
class Passage:
    id: int = 0
    tenant: str
    agent_id: int
    document_id: int
    section: str  # The headings above it.
    text: str
    terms: str  # What it is found by, each with a space on either side.


@dataclass(slots=True, kw_only=True)
class Vector:
    passage_id: int
    model: str
    tenant: str
    agent_id: int
    numbers: bytes  # Of unit length, as 16-bit floats.


@dataclass(frozen=True, slots=True)
class Hit:
    source: str
    section: str
    text: str


@dataclass(frozen=True, slots=True)
class Found:
    hits: Sequence[Hit]  # The best first.
    notes: Sequence[str]  # Why something may be missing.


def lock_base(tx: "Tx", agent_id: int) -> None:
    """Every change to an agent's documents holds this lock. The agent itself may be gone."""
    tx.lock(f"knowledge/{agent_id}")


class KnowledgeBases(Protocol):
    """Callers check who is asking. Bad input raises `Refused`."""

    async def run(self, faults: Faults) -> None:
        """Its standing work, until cancelled."""

    def drop(self, agent_id: int) -> None:
        """Clear away a deleted agent's documents, which are no longer `current`."""

    async def forget_deleted_files(self) -> None:
        """Remove the documents whose files have left their folders, without waiting for a scan."""

    def index_changed(self, agent_id: int, changes: int, size: int) -> None:
        """Another node has changed this base."""

    def polled(self, state: str) -> None:
        """With several nodes, after each survey. `state` changes with the agents and the bases."""

    async def documents(self, agent: Agent) -> list[Document]: ...

    async def put(self, agent: Agent, name: str, data: bytes, media_type: str) -> Document:
        """Add an upload, or replace the one of this name. It can be found once this returns."""

    async def remove(self, agent: Agent, name: str) -> None: ...

    async def search(self, agent_id: int, query: str, limit: int) -> Found: ...

    def awaits_embedding(self, document: Document) -> bool: ...
