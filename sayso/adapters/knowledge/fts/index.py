"""What each database's index does. Given the same passages, they give the same answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

from sayso.adapters.store.rows import Sql
from sayso.runtime.ports.store import Tx

SAMPLE = 31  # One passage in so many is filed a second time, for estimating how common terms are.

Span = tuple[int, int]  # The first and the last of some passages' ids.
ALL: Span = (0, 2**62)


class Index(ABC):
    """One agent's part of it, for the length of one job."""

    def __init__(self, tx: Tx, sql: Sql, agent_id: int) -> None:
        self._tx, self._sql, self._agent_id = tx, sql, agent_id

    @abstractmethod
    def add(self, document_id: int, span: Span = ALL) -> None: ...

    @abstractmethod
    def remove(self, document_id: int, span: Span) -> None:
        """Before the passages themselves go."""

    @abstractmethod
    def holding(self, terms: Sequence[str], limit: int) -> list[int]:
        """The first passages of current documents that hold all of these terms."""

    @abstractmethod
    def estimate(self, term: str) -> int:
        """Roughly how many passages hold a common term."""

    @cached_property
    def _hidden(self) -> list[int]:
        """The documents that are half written, or half cleared away."""
        return self._tx.documents.distinct("id", agent_id=self._agent_id, current=False)
