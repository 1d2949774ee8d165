"""What `Rows` needs of a connection, in as few round trips as will do."""

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.base import PGDialect

from sayso.adapters.store.postgres.wire import Wire, statement
from sayso.adapters.store.rows import CHANGED, Values
from sayso.runtime.errors import Conflict

Question = tuple[Any, ...]  # A statement's text, then its values.
DIALECT = PGDialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
# Every turn reads these, and only a job that has the database to itself changes a row of them.
STEADY = frozenset({"agents", "accounts", "members", "tokens", "facts", "prompts", "nodes"})


class PostgresSql:
    dialect: sa.Dialect = DIALECT
    wire: Wire
    _wanted: dict[Question, bool] | None = None  # While `ahead` listens: is the table steady?

    def begin(self, wire: Wire, how: str = "", *, eager: bool = False) -> None:
        """If `eager`, each write is waited for, so an error is raised where it is caused."""
        self.wire, self._eager, self.wrote = wire, eager, False
        self._known: dict[Question, list[Any]] = {}
        self.keep()
        wire.send(f"BEGIN ISOLATION LEVEL {how or 'READ COMMITTED'}")

    def fetch(self, text: str, values: Values = (), table: sa.Table | None = None) -> list[Any]:
        key, steady = (text, *values), table is not None and table.name in STEADY
        if steady and key in self._known:
            return self._known[key]
        if self._wanted is not None:
            self._wanted[key] = steady
            return []
        if key in self._fetched:
            return self._fetched.pop(key)
        self._fetched.clear()  # This may wait for a lock, and they would be older than that.
        self._save()
        rows = self.wire.fetch(text, values)
        if steady:
            self._known[key] = rows
        return rows

    def ahead(self, reads: Callable[[], object]) -> None:
        self._wanted = wanted = dict[Question, bool]()
        try:
            reads()
        finally:
            self._wanted = None
        if wanted:
            self._fetched.clear()
            self._save()
            answers = self.wire.fetch_all([statement(text, values) for text, *values in wanted])
            for (key, steady), rows in zip(wanted.items(), answers, strict=True):
                (self._known if steady else self._fetched)[key] = rows

    def change(self, text: str, values: Values = (), table: sa.Table | None = None) -> int:
        self._writing(table)
        self._save()
        return self.wire.change(text, values)

    def send(
        self, text: str, each: list[Values], table: sa.Table | None = None, must: bool = False
    ) -> None:
        self._writing(table)
        self.wire.queue += [statement(text, values, must and not self._eager) for values in each]
        if self._eager:
            self._save()
            if not self.wire.exchange().command_tuples and must:
                raise Conflict(CHANGED)

    def mark(self) -> None:
        self._in_job = True

    def undo(self) -> None:
        self._known.clear()
        if self._saved:
            self.wire.queue.clear()
            self.wire.send("ROLLBACK TO job")
        elif self._unsent is not None:
            del self.wire.queue[self._unsent :]

    def keep(self) -> None:
        self._in_job = self._saved = False
        self._fetched: dict[Question, list[Any]] = {}  # Ahead of need. Each is given out once.
        self._unsent: int | None = None  # Where in the queue this job's writes begin.

    def _writing(self, table: sa.Table | None) -> None:
        self.wrote = True
        self._fetched.clear()
        if table is None or table.name in STEADY:
            self._known.clear()
        if self._in_job and self._unsent is None:
            self._unsent = len(self.wire.queue)

    def _save(self) -> None:
        """Writes that are still queued can be dropped. Only those that go out need a savepoint."""
        if self._unsent is not None and not self._saved:
            self.wire.queue.insert(self._unsent, statement("SAVEPOINT job"))
            self._saved = True
