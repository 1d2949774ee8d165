"""Copies all stored data from one database to another of either kind, and verifies the copy."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any, cast

import sqlalchemy as sa

from sayso.adapters.knowledge import fts
from sayso.adapters.store import transaction
from sayso.adapters.store.database import UnusableDatabase
from sayso.adapters.store.rows import Sql
from sayso.adapters.store.schema import metadata
from sayso.runtime.audit import reports
from sayso.runtime.core.errors import Conflict
from sayso.runtime.ports.store import Tx

# Leases are not copied.
TABLES = [
    table for table in metadata.sorted_tables if table.name not in ("nodes", "channel_leases")
]
COUNTED = [table.name for table in TABLES if table.info["counted"]]
PAGE = 500
SEARCHED_DOCUMENTS = 50  # The most documents per agent that are used to compare the search indexes.
_CONSTRAINTS = """SELECT conrelid::regclass::text, quote_ident(conname), pg_get_constraintdef(oid)
    FROM pg_constraint WHERE contype IN ('f', 'c') AND conrelid = ANY ($1::text[]::regclass[])"""


def is_empty(tx: Tx) -> bool:
    return not any(_sql(tx).fetch(f"SELECT 1 FROM {table.name} LIMIT 1") for table in TABLES)


def copy(source: Tx, target: Tx) -> None:
    """Copy into an empty database of the same format. The search index is rebuilt, not copied."""
    old, new = _sql(source), _sql(target)
    with _without_constraints(new):
        for table in TABLES:
            placeholders = _placeholders(new, len(table.c))
            insert = f"INSERT INTO {table.name} ({_column_list(table.c)}) VALUES ({placeholders})"
            for page in _pages(old, table):
                new.insert(insert, page, table)
    for document in target.documents.find(order="id"):
        fts.index(target, document.agent_id).add(document.id)
    for name in COUNTED:
        if last := _last_number(old, name):
            _set_last_number(new, name, last)
    if not _is_sqlite(new):
        new.change(f"ANALYZE {', '.join(table.name for table in TABLES)}, fts, fts_sample")


def difference(source: Tx, target: Tx) -> str | None:
    """Describe the first difference between two databases, or return None if there is none."""
    old, new = _sql(source), _sql(target)
    for table in TABLES:
        if _digest(old, table) != _digest(new, table):
            return f"the table {table.name}"
    for name in COUNTED:
        if _last_number(new, name) < _last_number(old, name):
            return f"the numbering of {name}"
    return None if _search_agrees(source, target) else "the search index"


def copy_and_verify(source: Tx, target: Tx) -> None:
    copy(source, target)
    if part := difference(source, target):
        raise UnusableDatabase(f"The copy differs from the original in {part}.")


def summary(tx: Tx) -> list[str]:
    """Describe a finished copy. A broken audit chain is reported, but is kept as evidence."""
    counts = {table.name: getattr(tx, table.name).count() for table in TABLES}
    shown = ", ".join(f"{name} {counts[name]:,}" for name in ("sessions", "runs", "documents"))
    try:
        head = reports.verify(reports.entries(tx))
        log = f"The audit log is whole. Its head is {head}" if head else "The audit log is empty."
    except Conflict as fault:
        log = f"The audit log has a fault, as the original has: {fault}"
    return [f"{sum(counts.values()):,} rows match the original ({shown}).", log]


@contextlib.contextmanager
def _without_constraints(sql: Sql) -> Iterator[None]:
    """Drop PostgreSQL's foreign keys and checks during a copy, and add them again afterwards.

    SQLite does not enforce them, and a row that violates one must not be lost. A constraint that
    the copied rows violate comes back as NOT VALID, so it applies only to new rows.
    """
    lifted = [] if _is_sqlite(sql) else sql.fetch(_CONSTRAINTS, ([table.name for table in TABLES],))
    for table, name, _ in lifted:
        sql.change(f"ALTER TABLE {table} DROP CONSTRAINT {name}")
    yield
    for table, name, definition in lifted:
        add = f"ALTER TABLE {table} ADD CONSTRAINT {name} {definition.removesuffix(' NOT VALID')}"
        otherwise = f"EXCEPTION WHEN integrity_constraint_violation THEN {add} NOT VALID"
        sql.change(f"DO $$ BEGIN {add}; {otherwise}; END $$")


def _pages(sql: Sql, table: sa.Table) -> Iterator[list[Any]]:
    """Yield a table's rows in pages, in the order of its primary key."""
    key = table.primary_key.columns
    key_positions = [table.c.keys().index(column.name) for column in key]
    select = f"SELECT {_column_list(table.c)} FROM {table.name}"
    after = f"WHERE ({_column_list(key)}) > ({_placeholders(sql, len(key))})"
    order = f"ORDER BY {_column_list(key)} LIMIT {PAGE}"
    # SQLite returns booleans as integers.
    flags = [isinstance(column.type, sa.Boolean) for column in table.c]
    page = sql.fetch(f"{select} {order}")
    while page:
        yield [
            [bool(value) if flag else value for value, flag in zip(row, flags, strict=True)]
            for row in page
        ]
        page = sql.fetch(f"{select} {after} {order}", [page[-1][index] for index in key_positions])


def _digest(sql: Sql, table: sa.Table) -> int:
    """Hash every value in a table, independently of the order of the rows."""
    total = 0
    for page in _pages(sql, table):
        for row in page:
            total += int.from_bytes(hashlib.sha256(repr(row).encode()).digest())
    return total


def _search_agrees(source: Tx, target: Tx) -> bool:
    """Check that both search indexes give the same results for the last words of documents."""
    for agent_id in source.documents.distinct("agent_id"):
        if not _is_sqlite(_sql(source)) and source.documents.count(
            agent_id=agent_id, current=False
        ):
            # Nodes were writing documents concurrently. SQLite's index gives the same results only
            # after the unfinished ones are removed, at the next start.
            continue
        old, new = fts.index(source, agent_id), fts.index(target, agent_id)
        found = source.documents.find(agent_id=agent_id, current=True, order="id")
        for document in found[:: len(found) // SEARCHED_DOCUMENTS + 1]:
            for last in source.passages.find(document_id=document.id, order="-id", limit=1):
                if not (words := last.terms.split()[-3:]):
                    continue
                if old.find_passages(words, PAGE) != new.find_passages(words, PAGE):
                    return False
                if old.estimate(words[0]) != new.estimate(words[0]):
                    return False
    return True


def _last_number(sql: Sql, table: str) -> int:
    """Return the highest id ever assigned in a table, which may be that of a deleted row."""
    if _is_sqlite(sql):
        found = sql.fetch("SELECT seq FROM sqlite_sequence WHERE name = ?", (table,))
    else:
        found = sql.fetch(f"SELECT last_value FROM {table}_id_seq WHERE is_called")
    return int(found[0][0]) if found else 0


def _set_last_number(sql: Sql, table: str, last: int) -> None:
    if _is_sqlite(sql):
        sql.change("DELETE FROM sqlite_sequence WHERE name = ?", (table,))
        sql.change("INSERT INTO sqlite_sequence VALUES (?, ?)", (table, last))
    elif last > _last_number(sql, table):
        # A rollback does not undo `setval`, so never lower the sequence.
        sql.fetch(f"SELECT setval('{table}_id_seq', $1)", (last,))


def _column_list(columns: Any) -> str:
    return ", ".join(f'"{column.name}"' for column in columns)


def _placeholders(sql: Sql, count: int) -> str:
    return ", ".join("?" if _is_sqlite(sql) else f"${n + 1}" for n in range(count))


def _is_sqlite(sql: Sql) -> bool:
    return sql.dialect.name == "sqlite"


def _sql(tx: Tx) -> Sql:
    return cast(transaction.Tx, tx).sql
