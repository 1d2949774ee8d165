"""The port for the agents' knowledge bases."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from sayso.runtime.core.faults import Faults
from sayso.runtime.core.records import Agent, Document
from sayso.runtime.ports.store import Tx

MAX_QUERY_CHARACTERS = 2000


@dataclass(frozen=True, slots=True)
class Hit:
    """A passage that matches a search."""

    source: str
    section: str
    text: str


@dataclass(frozen=True, slots=True)
class SearchResult:
    hits: Sequence[Hit]  # The best match comes first.
    notes: Sequence[str]  # Reasons why the result may be incomplete.


def lock_knowledge_base(tx: Tx, agent_id: int) -> None:
    """Take the lock that every change to an agent's documents needs, even a deleted agent's."""
    tx.lock(f"knowledge/{agent_id}")


class KnowledgeBases(Protocol):
    """Indexes and searches each agent's documents.

    Callers check access. Bad input raises `Refused`.
    """

    async def run(self, faults: Faults) -> None:
        """Do the background indexing, until cancelled."""

    def drop(self, agent_id: int) -> None:
        """Delete a deleted agent's documents, which are already marked as not `current`."""

    async def forget_deleted_files(self) -> None:
        """Remove the documents whose files have left their folders, without waiting for a scan."""

    async def documents(self, agent: Agent) -> list[Document]: ...

    async def put(self, agent: Agent, name: str, data: bytes, media_type: str) -> Document:
        """Add an upload, or replace the upload with this name.

        It is searchable once this returns.
        """

    async def remove(self, agent: Agent, name: str) -> None: ...

    async def search(self, agent_id: int, query: str, limit: int) -> SearchResult: ...

    def awaits_embedding(self, document: Document) -> bool: ...
