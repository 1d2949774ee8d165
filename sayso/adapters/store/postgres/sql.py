"""What `Rows` needs of a connection, in as few round trips as will do."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.base import PGDialect

from sayso.adapters.store.postgres.wire import Wire, statement
from sayso.adapters.store.rows import CHANGED, Values
from sayso.runtime.errors import Conflict

DIALECT = PGDialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
# Every turn reads these, and only a job that has the database to itself changes a row of them.
STEADY = frozenset({"agents", "accounts", "members", "tokens", "facts", "prompts", "nodes"})


class PostgresSql:
    dialect: sa.Dialect = DIALECT
    wire: Wire

    def begin(self, wire: Wire, how: str = "", *, eager: bool = False) -> None:
        """If `eager`, each write is waited for, so an error is raised where it is caused."""
        self.wire, self._eager, self.wrote = wire, eager, False
        self._known: dict[object, list[Any]] = {}
        self.keep()
        wire.send(f"BEGIN ISOLATION LEVEL {how or 'READ COMMITTED'}")

    def fetch(self, text: str, values: Values = (), table: sa.Table | None = None) -> list[Any]:
        if table is None or table.name not in STEADY:
            self._save()
            return self.wire.fetch(text, values)
        if (key := (text, *values)) not in self._known:
            self._known[key] = self.fetch(text, values)
        return self._known[key]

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
        self._unsent: int | None = None  # Where in the queue this job's writes begin.

    def _writing(self, table: sa.Table | None) -> None:
        self.wrote = True
        if table is None or table.name in STEADY:
            self._known.clear()
        if self._in_job and self._unsent is None:
            self._unsent = len(self.wire.queue)

    def _save(self) -> None:
        """Writes that are still queued can be dropped. Only those that go out need a savepoint."""
        if self._unsent is not None and not self._saved:
            self.wire.queue.insert(self._unsent, statement("SAVEPOINT job"))
            self._saved = True
