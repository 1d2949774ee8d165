"""The full-text index on PostgreSQL: a GIN index over 64-bit hashes of the terms.

GIN collects every match before it returns the first. So terms are indexed by partition, which is an
agent's passages within a range of ids, and a search reads one partition after another until it has
enough results. The partition's number is stored in the column `shelf`.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import cast

from sayso.adapters.knowledge.fts.index import ALL, SAMPLE, Index, Span

_PARTITION = "(agent_id << 32) + (id >> 12)"
_KEYS = "array(SELECT hashtextextended(term, {}) FROM unnest(string_to_array({}, ' ')) term {})"
_CHOSEN = "FROM passages WHERE document_id = $1 AND id BETWEEN $2 AND $3"
_ADD = f"""WITH sampled AS (
        INSERT INTO fts_sample SELECT id, {_KEYS.format("agent_id", "terms", "GROUP BY term")}
        {_CHOSEN} AND id % {SAMPLE} = 0)
    INSERT INTO fts
    SELECT id, document_id, {_PARTITION}, {_KEYS.format(_PARTITION, "terms", "GROUP BY term")}
    {_CHOSEN}"""
_REMOVE = f"""WITH sampled AS (DELETE FROM fts_sample WHERE id = ANY (array(SELECT id {_CHOSEN})))
    DELETE FROM fts WHERE id = ANY (array(SELECT id {_CHOSEN}))"""
_LIST_PARTITIONS = """WITH RECURSIVE walk (shelf) AS (
        SELECT min(shelf) FROM fts WHERE shelf >= $1
        UNION ALL
        SELECT (SELECT min(shelf) FROM fts WHERE shelf > walk.shelf) FROM walk WHERE shelf < $2)
    SELECT array(SELECT shelf FROM walk WHERE shelf < $2)"""
# With a plain `ORDER BY id`, the planner would scan the primary key instead of using GIN.
_FIND = f"""SELECT array(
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

    def find_passages(self, terms: Sequence[str], limit: int) -> list[int]:
        values = (self._partitions, " ".join(terms), self._hidden, limit)
        return cast(list[int], self._sql.fetch(_FIND, values)[0][0])

    def estimate(self, term: str) -> int:
        [[count]] = self._sql.fetch(_SAMPLED, (term, self._agent_id))
        return SAMPLE * int(count)

    @cached_property
    def _partitions(self) -> list[int]:
        [[found]] = self._sql.fetch(
            _LIST_PARTITIONS, (self._agent_id << 32, (self._agent_id + 1) << 32)
        )
        return cast(list[int], found)
