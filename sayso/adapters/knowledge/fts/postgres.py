"""The index on PostgreSQL's GIN, over 64-bit hashes of the terms.

GIN gathers every match before it yields one. So terms are filed by shelf, which is an agent's
passages within a range of ids, and a search goes from shelf to shelf until it has enough.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import cast

from sayso.adapters.knowledge.fts.index import ALL, SAMPLE, Index, Span

_SHELF = "(agent_id << 32) + (id >> 12)"
_KEYS = "array(SELECT hashtextextended(term, {}) FROM unnest(string_to_array({}, ' ')) term {})"
_CHOSEN = "FROM passages WHERE document_id = $1 AND id BETWEEN $2 AND $3"
_ADD = f"""WITH sampled AS (
        INSERT INTO fts_sample SELECT id, {_KEYS.format("agent_id", "terms", "GROUP BY term")}
        {_CHOSEN} AND id % {SAMPLE} = 0)
    INSERT INTO fts
    SELECT id, document_id, {_SHELF}, {_KEYS.format(_SHELF, "terms", "GROUP BY term")} {_CHOSEN}"""
_REMOVE = f"""WITH sampled AS (DELETE FROM fts_sample WHERE id = ANY (array(SELECT id {_CHOSEN})))
    DELETE FROM fts WHERE id = ANY (array(SELECT id {_CHOSEN}))"""
_SHELVES = """WITH RECURSIVE walk (shelf) AS (
        SELECT min(shelf) FROM fts WHERE shelf >= $1
        UNION ALL
        SELECT (SELECT min(shelf) FROM fts WHERE shelf > walk.shelf) FROM walk WHERE shelf < $2)
    SELECT array(SELECT shelf FROM walk WHERE shelf < $2)"""
# Ordered by plain `id`, it would be planned as a walk through the primary key.
_HOLDING = f"""SELECT array(
    SELECT id FROM unnest($1::int8[]) place, LATERAL (
        SELECT id FROM fts
        WHERE keys @> {_KEYS.format("place", "$2", "")} AND document_id <> ALL ($3::int8[])
        ORDER BY id + 0) found
    LIMIT $4)"""
_SAMPLED = "SELECT count(*) FROM fts_sample WHERE keys @> array[hashtextextended($1, $2)]"


class GinIndex(Index):
    def add(self, document_id: int, span: Span = ALL) -> None:
        self._sql.change(_ADD, (document_id, *span))

    def remove(self, document_id: int, span: Span) -> None:
        self._sql.change(_REMOVE, (document_id, *span))

    def holding(self, terms: Sequence[str], limit: int) -> list[int]:
        values = (self._shelves, " ".join(terms), self._hidden, limit)
        return cast(list[int], self._sql.fetch(_HOLDING, values)[0][0])

    def estimate(self, term: str) -> int:
        [[count]] = self._sql.fetch(_SAMPLED, (term, self._agent_id))
        return SAMPLE * int(count)

    @cached_property
    def _shelves(self) -> list[int]:
        [[found]] = self._sql.fetch(_SHELVES, (self._agent_id << 32, (self._agent_id + 1) << 32))
        return cast(list[int], found)
