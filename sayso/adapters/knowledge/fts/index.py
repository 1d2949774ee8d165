"""The interface of the full-text index. Both databases give the same results through it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

from sayso.adapters.store.rows import Sql
from sayso.runtime.ports.store import Tx

SAMPLE = 31  # One passage in this many is indexed a second time, to estimate how common a term is.

Span = tuple[int, int]  # An inclusive range of passage ids.
ALL: Span = (0, 2**62)


class Index(ABC):
    """One agent's part of the index. An instance is valid for one transaction."""

    def __init__(self, tx: Tx, sql: Sql, agent_id: int) -> None:
        self._tx, self._sql, self._agent_id = tx, sql, agent_id

    @abstractmethod
    def add(self, document_id: int, span: Span = ALL) -> None: ...

    @abstractmethod
    def remove(self, document_id: int, span: Span) -> None:
        """Remove passages from the index. Call this before their rows are deleted."""

    @abstractmethod
    def find_passages(self, terms: Sequence[str], limit: int) -> list[int]:
        """Return the ids of the first passages of current documents that contain all the terms."""

    @abstractmethod
    def estimate(self, term: str) -> int:
        """Estimate the number of passages that contain a common term."""

    @cached_property
    def _hidden(self) -> list[int]:
        """The ids of the documents that are partly written or partly deleted."""
        return self._tx.documents.distinct("id", agent_id=self._agent_id, current=False)
