"""The index from terms to passages, on SQLite's FTS5. No other part of knowledge knows SQLite.

Each term is filed under its agent's number, so one agent's documents neither slow down nor
colour another's search. FTS5's own ranking is not used: it reads every match of every term.
"""

from collections.abc import Sequence
from typing import cast

import orjson

from sayso.adapters.store import rows
from sayso.runtime.ports.store import Tx

SAMPLE = 31  # One passage in so many is filed a second time, for estimating how common terms are.
_FILED = f"""
    id, replace(terms, ' ', ' ' || agent_id || 't')
        || iif(id % {SAMPLE}, '', replace(terms, ' ', ' ' || agent_id || 's'))
    FROM passages WHERE document_id = ? AND id BETWEEN ? AND ? ORDER BY id
"""

Span = tuple[int, int]  # The first and the last of some passages' ids.


def add(tx: Tx, document_id: int, span: Span) -> None:
    _sql(tx).change(f"INSERT INTO fts (rowid, terms) SELECT {_FILED}", (document_id, *span))


def remove(tx: Tx, document_id: int, span: Span) -> None:
    """Before the passages themselves go."""
    statement = f"INSERT INTO fts (fts, rowid, terms) SELECT 'delete', {_FILED}"
    _sql(tx).change(statement, (document_id, *span))


def holding(
    tx: Tx, agent_id: int, terms: Sequence[str], limit: int, hidden: Sequence[Span]
) -> list[int]:
    """The first passages that hold all of these terms."""
    query = " ".join(f'"{agent_id}t{term}"' for term in terms)
    outside = " AND rowid NOT BETWEEN ? AND ?" * len(hidden)
    [found] = _sql(tx).fetch(
        "SELECT json_group_array(rowid) "
        f"FROM (SELECT rowid FROM fts WHERE fts MATCH ?{outside} LIMIT ?)",
        (query, *(end for span in hidden for end in span), limit),
    )
    return cast(list[int], orjson.loads(found[0]))


def estimate(tx: Tx, agent_id: int, term: str) -> int:
    """Roughly how many passages hold a common term."""
    statement = "SELECT count(*) FROM fts WHERE fts MATCH ?"
    [found] = _sql(tx).fetch(statement, (f'"{agent_id}s{term}"',))
    return SAMPLE * int(found[0])


def _sql(tx: Tx) -> rows.Sql:
    return cast(rows.Tx, tx).sql
