"""The full-text index on SQLite's FTS5."""

from collections.abc import Sequence
from functools import cached_property
from typing import cast

import orjson

from sayso.adapters.knowledge.fts.index import ALL, SAMPLE, Index, Span

# Each term is prefixed with the agent's id and "t". Sampled passages repeat their terms with "s".
_INDEXED_ROWS = f"""
    id, replace(terms, ' ', ' ' || agent_id || 't')
        || iif(id % {SAMPLE}, '', replace(terms, ' ', ' ' || agent_id || 's'))
    FROM passages WHERE document_id = ? AND id BETWEEN ? AND ? ORDER BY id
"""


class Fts5Index(Index):
    def add(self, document_id: int, span: Span = ALL) -> None:
        self._sql.change(
            f"INSERT INTO fts (rowid, terms) SELECT {_INDEXED_ROWS}", (document_id, *span)
        )

    def remove(self, document_id: int, span: Span) -> None:
        statement = f"INSERT INTO fts (fts, rowid, terms) SELECT 'delete', {_INDEXED_ROWS}"
        self._sql.change(statement, (document_id, *span))

    def find_passages(self, terms: Sequence[str], limit: int) -> list[int]:
        query = " ".join(f'"{self._agent_id}t{term}"' for term in terms)
        outside = " AND rowid NOT BETWEEN ? AND ?" * (len(self._hidden_bounds) // 2)
        [[found]] = self._sql.fetch(
            "SELECT json_group_array(rowid) "
            f"FROM (SELECT rowid FROM fts WHERE fts MATCH ?{outside} LIMIT ?)",
            (query, *self._hidden_bounds, limit),
        )
        return cast(list[int], orjson.loads(found))

    def estimate(self, term: str) -> int:
        statement = "SELECT count(*) FROM fts WHERE fts MATCH ?"
        [[count]] = self._sql.fetch(statement, (f'"{self._agent_id}s{term}"',))
        return SAMPLE * int(count)

    @cached_property
    def _hidden_bounds(self) -> list[int]:
        """The first and last passage id of each hidden document.

        An agent's documents are written one at a time, so each has its own range of ids.
        """
        return [
            passage.id
            for document_id in self._hidden
            for order in ("id", "-id")
            for passage in self._tx.passages.find(document_id=document_id, order=order, limit=1)
        ]
