"""The port for the agents' knowledge bases, and what they store."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from sayso.runtime.core.faults import Faults
from sayso.runtime.core.records import Agent, Document
from sayso.runtime.ports.store import Tx

MAX_QUERY_CHARACTERS = 2000


@dataclass(frozen=True, slots=True)
class Hit:
    source: str
    section: str
    text: str


@dataclass(frozen=True, slots=True)
class Found:
    hits: Sequence[Hit]  # The best first.
    notes: Sequence[str]  # Why something may be missing.


def lock_base(tx: Tx, agent_id: int) -> None:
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

    async def documents(self, agent: Agent) -> list[Document]: ...

    async def put(self, agent: Agent, name: str, data: bytes, media_type: str) -> Document:
        """Add an upload, or replace the one of this name. It can be found once this returns."""

    async def remove(self, agent: Agent, name: str) -> None: ...

    async def search(self, agent_id: int, query: str, limit: int) -> Found: ...

    def awaits_embedding(self, document: Document) -> bool: ...
