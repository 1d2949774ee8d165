"""The `Rows` and `Tx` ports, for any database that SQLAlchemy can write SQL for."""

import dataclasses
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import sqlalchemy as sa

from sayso.adapters.store.schema import metadata
from sayso.adapters.store.statements import Verb, compiled, parted

T = TypeVar("T")
Values = Sequence[Any]
CHANGED = "It has changed meanwhile."


class Sql(Protocol):
    """A connection, inside a transaction."""

    dialect: sa.Dialect

    def fetch(self, text: str, values: Values = (), table: sa.Table | None = None) -> list[Any]:
        """`table` is the only one that the statement reads, if it may be answered from memory."""

    def ahead(self, reads: Callable[[], object]) -> None: ...

    def change(self, text: str, values: Values = (), table: sa.Table | None = None) -> int: ...

    def send(
        self, text: str, each: list[Values], table: sa.Table | None = None, must: bool = False
    ) -> None:
        """Write without waiting. If it `must` change a row and does not, that is a `Conflict`."""

    def mark(self) -> None:
        """A job begins."""

    def undo(self) -> None: ...

    def keep(self) -> None:
        """The job is over, undone or not."""


class Rows(Generic[T]):
    def __init__(self, sql: Sql, table: sa.Table) -> None:
        self._sql, self._dialect, self._table = sql, sql.dialect, table
        self._record: Callable[..., T] = table.info["record"]
        # SQLAlchemy's names are of a subclass of `str`, which makes keyword arguments slow.
        self._columns = tuple(field.name for field in dataclasses.fields(table.info["record"]))
        self._given = self._columns[1:] if table.info["counted"] else self._columns
        self._values_of = operator.attrgetter(*self._given)
        self._readers = [
            (name, read)
            for name, column in zip(self._columns, table.columns, strict=True)
            if (
                read := column.type.dialect_impl(self._dialect).result_processor(
                    self._dialect, None
                )
            )
        ]

    def get(self, **where: object) -> T | None:
        found = self._records(self._fetch("select", where))
        return found[0] if found else None

    def lock(self, **where: object) -> T | None:
        found = self._records(self._sql.fetch(*self._statement("lock", where)))
        return found[0] if found else None

    def find(self, *, order: str = "", limit: int | None = None, **where: object) -> list[T]:
        more = () if limit is None else (limit,)
        return self._records(self._fetch("select", where, (order,) if order else (), more))

    def pluck(
        self, field: str, *, order: str = "", limit: int | None = None, **where: object
    ) -> list[Any]:
        fields, more = (field, order) if order else (field,), () if limit is None else (limit,)
        return [value for [value] in self._fetch("pluck", where, fields, more)]

    def count(self, **where: object) -> int:
        return sum(int(count) for [count] in self._fetch("count", where))

    def distinct(self, field: str, **where: object) -> list[Any]:
        return [value for [value] in self._fetch("distinct", where, (field,))]

    def add(self, *rows: T) -> None:
        if rows:
            statement = compiled(self._dialect, self._table, "insert", (), self._given)
            each: list[Values] = [statement.parameters([*self._values_of(row)]) for row in rows]
            self._sql.send(statement.text, each, self._table)

    def update(self, where: Mapping[str, object], **values: object) -> int:
        text, given = self._statement("update", where, tuple(values), values.values())
        return self._sql.change(text, given, self._table)

    def amend(self, where: Mapping[str, object], must: bool = False, /, **values: object) -> None:
        text, given = self._statement("update", where, tuple(values), values.values())
        self._sql.send(text, [given], self._table, must)

    def delete(self, **where: object) -> int:
        return self._sql.change(*self._statement("delete", where), self._table)

    def _fetch(self, *question: Any) -> list[Any]:
        return self._sql.fetch(*self._statement(*question), self._table)

    def _statement(
        self,
        verb: Verb,
        where: Mapping[str, object],
        fields: tuple[str, ...] = (),
        more: Collection[object] = (),
    ) -> tuple[str, Values]:
        shape, values = parted(where)
        limited = verb in ("select", "pluck") and bool(more)
        statement = compiled(self._dialect, self._table, verb, shape, fields, limited)
        values += more
        return statement.text, statement.parameters(values)

    def _records(self, rows: list[Any]) -> list[T]:
        records = []
        for row in rows:
            fields = dict(zip(self._columns, row, strict=True))
            for name, read in self._readers:
                if fields[name] is not None:
                    fields[name] = read(fields[name])
            records.append(self._record(**fields))
        return records


class Tx:
    def __init__(self, sql: Sql) -> None:
        self.sql, self.ahead = sql, sql.ahead
        self.shared = False  # Whether the job at hand is.
        self.notes: dict[str, Any] = {}
        self.effects: list[Callable[[], object]] = []
        self.wakes: list[Callable[[], object]] = []
        self.last_steps: list[Callable[[], object]] = []

    def __getattr__(self, table: str) -> Any:
        """Each table is an attribute, as the port lists them."""
        if table not in metadata.tables:
            raise AttributeError(f"There is no table {table!r}.")
        setattr(self, table, rows := Rows[Any](self.sql, metadata.tables[table]))
        return rows

    def begin_job(self, shared: bool) -> None:
        self.shared, self._earlier = shared, (len(self.effects), len(self.last_steps))
        self.sql.mark()

    def undo(self) -> None:
        effects, steps = self._earlier
        del self.effects[effects:], self.last_steps[steps:]
        self.sql.undo()
        if not self.shared:  # Then they are its own.
            self.notes.clear()

    def after_commit(self, effect: Callable[[], object]) -> None:
        self.effects.append(effect)

    def once_visible(self, wake: Callable[[], object]) -> None:
        self.wakes.append(wake)

    def in_turn(self, step: Callable[[], object]) -> None:
        if self.shared:
            self.last_steps.append(step)
        else:
            step()

    def settle(self) -> None:
        """Take the steps that waited for their turn."""
        self.shared = False
        for step in self.last_steps:
            step()
        self.last_steps.clear()
        self.notes.clear()

    def forget(self) -> None:
        """The transaction was rolled back."""
        self.effects.clear()
        self.last_steps.clear()
        self.notes.clear()
