"""Finds groups of audit entries by their terms and times, newest first, on either database."""

from collections.abc import Sequence
from typing import cast

from sayso.adapters.store import transaction
from sayso.adapters.store.rows import Sql
from sayso.runtime.ports.store import Tx

_AFTER_ALL_TIMES = "9999"
# GIN collects every match before it returns one, which is slow for common terms. So this many of
# the newest entries are first searched without it.
_RECENT = 3000
_KEYS = "string_to_array(terms, ' ')"  # The migration has the same expression.
_ON_POSTGRES = """SELECT seq FROM audit_groups WHERE {} @> $1::text[] AND seq BETWEEN $2 AND $3
    AND last_at >= $4 AND first_at <= $5 ORDER BY {} DESC LIMIT $6"""
_RECENT_ON_POSTGRES = _ON_POSTGRES.format("string_to_array(terms || '', ' ')", "seq")
_ALL_ON_POSTGRES = _ON_POSTGRES.format(_KEYS, "seq + 0")
_ON_SQLITE = """SELECT seq FROM fts_audit CROSS JOIN audit_groups ON seq = fts_audit.rowid
    WHERE fts_audit MATCH ? AND fts_audit.rowid BETWEEN ? AND ? AND last_at >= ? AND first_at <= ?
    ORDER BY fts_audit.rowid DESC LIMIT ?"""
# With a plain `seq`, the planner would scan the primary key instead of the index of times.
_PERIOD = (
    "SELECT min(seq + 0), max(seq + 0) FROM audit_groups WHERE last_at >= {} AND first_at <= {}"
)


def newest(
    tx: Tx, terms: Sequence[str], period: tuple[str, str], before: int, limit: int
) -> list[int]:
    """Return the `seq` of the newest groups that have all the terms and overlap the period."""
    sql, times = _sql(tx), (period[0], period[1] or _AFTER_ALL_TIMES)
    on_sqlite = sql.dialect.name == "sqlite"
    if any(period):
        [[low, high]] = sql.fetch(
            _PERIOD.format(*(("?", "?") if on_sqlite else ("$1", "$2"))), times
        )
    else:
        [[low, high]] = sql.fetch("SELECT 0, max(seq) FROM audit_groups")
    if high is None:
        return []
    high = min(high, before - 1) if before else high
    if on_sqlite:
        rows = sql.fetch(_ON_SQLITE, (_match(terms, "AND"), low, high, *times, limit))
    else:
        recent = max(low, high - _RECENT)
        rows = sql.fetch(_RECENT_ON_POSTGRES, (list(terms), recent, high, *times, limit))
        if len(rows) < limit and recent > low:
            rows = sql.fetch(_ALL_ON_POSTGRES, (list(terms), low, high, *times, limit))
    return [row[0] for row in rows]


def with_any(tx: Tx, terms: Sequence[str]) -> list[int]:
    """Return the `seq` of the groups that have any of these rare terms."""
    sql = _sql(tx)
    if not terms:
        return []
    if sql.dialect.name == "sqlite":
        rows = sql.fetch("SELECT rowid FROM fts_audit(?)", (_match(terms, "OR"),))
    else:  # One lookup for each term. For `&&` with many terms, the planner would read every row.
        lookup = f"SELECT seq FROM audit_groups WHERE {_KEYS} @> ARRAY[term] OFFSET 0"
        query = f"SELECT seq FROM unnest($1::text[]) term, LATERAL ({lookup}) found"
        rows = sql.fetch(query, (list(terms),))
    return [row[0] for row in rows]


def _match(terms: Sequence[str], operator: str) -> str:
    return f" {operator} ".join(f'"{term}"' for term in terms)  # No term has punctuation.


def _sql(tx: Tx) -> Sql:
    return cast(transaction.Tx, tx).sql
