"""Runs the statements of `Rows` in one PostgreSQL transaction.

A round trip costs the node more than most statements cost the server. So writes whose results are
not needed are buffered, as in an ORM, and sent together as one WITH statement.
"""

import functools
import hashlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import psycopg
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.base import PGDialect

from sayso.adapters.store.rows import CHANGED, Values
from sayso.adapters.store.schema import metadata
from sayso.runtime.core.errors import Conflict, RowLocked

MAX_BUFFERED = 24
NOW = "extract(epoch FROM clock_timestamp())::float8"
READ_WRITE = "BEGIN ISOLATION LEVEL READ COMMITTED"
SNAPSHOT = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
_TABLE = re.compile(r"\b(?:FROM|JOIN|INTO|UPDATE)\s+(\w+)")


def with_settings(begin_sql: str, **settings: object) -> str:
    """Add settings to a BEGIN. They end with the transaction, so they are safe with a pooler."""
    return "; ".join([begin_sql, *(f"SET LOCAL {k} = '{v}'" for k, v in settings.items())])


class _Write(NamedTuple):
    text: str
    values: Values
    table: sa.Table | None
    is_insert: bool  # Any other write must change a row, or it fails with `Conflict`.


class PostgresSql:
    """The `Sql` interface on a PostgreSQL connection. `begin` attaches it to a connection."""

    dialect: sa.Dialect = PGDialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
    is_sole_writer, stripe = False, 0

    def __init__(self, on_lock_wait: Callable[[str], object] = str) -> None:
        self._on_lock_wait = on_lock_wait
        self.statements_sent = 0

    def begin(self, connection: sa.Connection, begin_sql: str | None) -> None:
        """Start a job.

        `begin_sql` is the SQL that begins its transaction, or None to run without one.
        """
        self.connection, self._begin_sql = connection, begin_sql
        self._cursor = connection.connection.cursor()
        self._buffer: list[_Write] = []
        self._failure: Exception | None = None
        self.has_written = False
        if begin_sql:
            self._cursor.execute(begin_sql)

    def commit(self) -> None:
        self.flush()
        self.connection.connection.commit()

    def undo(self) -> None:
        if self._failure and not isinstance(self._failure, RowLocked):
            raise self._failure
        self.connection.connection.rollback()
        self.begin(self.connection, self._begin_sql)

    def fetch(self, text: str, values: Values = (), table: sa.Table | None = None) -> list[Any]:
        if any(table in (write.table, None) for write in self._buffer):
            self.flush()
        self._execute(self._cursor.execute, text, values)
        return list(self._cursor.fetchall())

    def change(self, text: str, values: Values = ()) -> int:
        self.flush()
        self.has_written = True
        self._execute(self._cursor.execute, text, values)
        return self._cursor.rowcount

    def insert(self, text: str, each: list[Values], table: sa.Table) -> None:
        # The parts of one WITH statement run in no fixed order, and do not see each other's
        # changes.
        needs_order = table.info["counted"]
        if len(each) > (1 if needs_order else MAX_BUFFERED):
            self.flush()
            self.has_written = True
            self._execute(self._cursor.executemany, text, each)
            return
        earlier = (write for write in self._buffer if write.table is table)
        if any(needs_order or not write.is_insert for write in earlier):
            self.flush()
        self._add(*(_Write(text, values, table, True) for values in each))

    def change_one(self, text: str, values: Values, table: sa.Table | None) -> None:
        if any(write.table is table for write in self._buffer):
            self.flush()
        self._add(_Write(text, values, table, False))

    def lock(self, name: str, *, shared: bool = False) -> None:
        key = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], signed=True)
        text = f"SELECT pg_advisory_xact_lock{'_shared' if shared else ''}($1::int8)"
        self._execute(self._cursor.execute, text, (key,), name.partition("/")[0])

    def locked(self, target: str) -> RowLocked:
        self._on_lock_wait(target)
        return RowLocked(target)

    def flush(self, last: tuple[str, Values] | None = None) -> bool:
        """Send the buffered writes, followed by `last`. Return whether `last` changed a row."""
        if self._failure:  # The job caught this error, but COMMIT would roll back silently.
            raise self._failure
        writes, self._buffer = self._buffer, []
        writes += [_Write(*last, None, False)] if last else []
        if not writes:
            return False
        text = _combine(tuple((w.text, len(w.values), w.is_insert) for w in writes))
        self._execute(self._cursor.execute, text, [v for write in writes for v in write.values])
        [[_, *changed]] = self._cursor.fetchall()
        last_changed = bool(last and changed.pop())
        if not all(changed):
            self._failure = Conflict(CHANGED)
            raise self._failure
        return last_changed

    def _add(self, *writes: _Write) -> None:
        if len(self._buffer) + len(writes) > MAX_BUFFERED:
            self.flush()
        self._buffer += writes
        self.has_written = True

    def _execute(self, execute: Callable[..., Any], text: str, values: Any, lock: str = "") -> None:
        if self._failure:
            raise self._failure
        self.statements_sent += 1
        try:
            execute(text, values)
        except psycopg.errors.LockNotAvailable as error:
            self._failure = self.locked(lock or _locked_table(error, text))
            raise self._failure from None
        except psycopg.Error as error:
            self._failure = error
            raise


def _locked_table(error: psycopg.Error, statement: str) -> str:
    """Name the table whose lock was not granted. The server names it only for a locked row."""
    if named := re.search(r'relation "(\w+)"', error.diag.context or ""):
        return named[1]
    tables = dict.fromkeys(name for name in _TABLE.findall(statement) if name in metadata.tables)
    return " or ".join(tables) or "a table"


@functools.lru_cache(maxsize=512)
def _combine(writes: tuple[tuple[str, int, bool], ...]) -> str:
    """Combine writes into one statement. It returns true, then whether each update matched."""
    parts, results, offset = [], ["true"], 0
    for number, (text, parameters, is_insert) in enumerate(writes):
        shifted = _renumber_parameters(text, offset)
        parts.append(f"w{number} AS ({shifted}{'' if is_insert else ' RETURNING 1'})")
        results += [] if is_insert else [f"EXISTS (SELECT FROM w{number})"]
        offset += parameters
    return f"WITH {', '.join(parts)} SELECT {', '.join(results)}"


def _renumber_parameters(text: str, offset: int) -> str:
    return re.sub(r"\$(\d+)", lambda parameter: f"${int(parameter[1]) + offset}", text)
