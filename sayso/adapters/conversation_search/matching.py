"""Finds indexed messages by their terms, newest first, on either database.

The database keeps its own index in step with the table `message_terms`, and deletes a row there
with its ledger entry. So erasure and retention need not know about the index.
"""

from collections.abc import Sequence
from typing import cast

from sayso.adapters.store import transaction
from sayso.adapters.store.rows import Sql
from sayso.runtime.ports.store import Tx

# GIN collects every match before it returns one. So each row is also indexed under its block of
# ids, and the newest blocks are tried first. The migration has the same expression.
_BLOCK_BITS, _RECENT_BLOCKS = 11, (2, 32)
_KEYS = f"(string_to_array(terms, ' ') || ('#' || (id >> {_BLOCK_BITS})::text))"
_ON_POSTGRES = (
    f"SELECT id FROM message_terms WHERE {_KEYS} @> $1::text[] AND id + 0 < $3 {{}} "
    "ORDER BY id + 0 DESC LIMIT $2"  # With a plain `id`, the planner would scan the primary key.
)
_ON_SQLITE = (
    "SELECT rowid FROM fts_messages WHERE fts_messages MATCH ? AND rowid < ? "
    "ORDER BY rowid DESC LIMIT ?"
)
_WAITING = "SELECT id FROM sessions WHERE indexed_entry < last_entry ORDER BY active_at LIMIT "


def newest(tx: Tx, terms: Sequence[str], limit: int, before: int = 0) -> list[int]:
    """Return the ids of the newest rows that have all the terms, and lie below any `before`."""
    sql, before = _sql(tx), before or 2**62
    if sql.dialect.name == "sqlite":  # A term has no punctuation, so it needs no escaping.
        query = " ".join(f'"{term}"' for term in terms)
        return [row[0] for row in sql.fetch(_ON_SQLITE, (query, before, limit))]
    values = list(terms), limit, before
    last = min(sql.fetch("SELECT max(id) FROM message_terms")[0][0] or 0, before) >> _BLOCK_BITS
    for count in (count for count in _RECENT_BLOCKS if count <= last):
        blocks = [f"#{last - back}" for back in range(count)]
        rows = sql.fetch(_ON_POSTGRES.format(f"AND {_KEYS} && $4::text[]"), (*values, blocks))
        if len(rows) == limit:
            return [row[0] for row in rows]
    return [row[0] for row in sql.fetch(_ON_POSTGRES.format(""), values)]


def waiting_sessions(tx: Tx, limit: int) -> list[str]:
    """Return the sessions that have entries which are not indexed yet, the longest idle first."""
    return [row[0] for row in _sql(tx).fetch(f"{_WAITING}{limit:d}")]


def _sql(tx: Tx) -> Sql:
    return cast(transaction.Tx, tx).sql
