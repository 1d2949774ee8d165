"""The `Rows` port: queries and writes on one table, for both databases."""

import dataclasses
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import sqlalchemy as sa

from sayso.adapters.store import message_templates
from sayso.adapters.store.statements import Verb, compile_statement, split_where
from sayso.runtime.core.errors import RowLocked

T = TypeVar("T")
Values = Sequence[Any]
CHANGED = "It has changed meanwhile."


class Sql(Protocol):
    """A connection inside a transaction. It takes SQL text in the driver's parameter style."""

    dialect: sa.Dialect
    is_sole_writer: bool
    stripe: int  # The row of each striped counter that this transaction adds to.

    def fetch(self, text: str, values: Values = (), table: sa.Table | None = None) -> list[Any]:
        """Run a query. Pass `table` if the query reads only that table."""

    def change(self, text: str, values: Values = ()) -> int:
        """Run a statement, and return the number of rows that it changed."""

    def insert(self, text: str, each: list[Values], table: sa.Table) -> None:
        """Run a plain INSERT once for each list of values. A later call may raise its error."""

    def change_one(self, text: str, values: Values, table: sa.Table) -> None:
        """Run an UPDATE or upsert. If no row changes, this or a later call raises `Conflict`."""

    def lock(self, name: str, *, shared: bool = False) -> None: ...

    def locked(self, target: str) -> RowLocked:
        """Record that another transaction holds a row of this table, and return the error."""

    def undo(self) -> None:
        """Roll back the current job's statements."""


class Rows(Generic[T]):
    """Reads and writes one table's rows as dataclass records."""

    def __init__(self, sql: Sql, table: sa.Table) -> None:
        self._sql, self._dialect, self._table = sql, sql.dialect, table
        self._record: Callable[..., T] = table.info["record"]
        # SQLAlchemy's column names are a subclass of `str`, which is slow as keyword arguments.
        self._fields = tuple(field.name for field in dataclasses.fields(table.info["record"]))
        # The record's fields, then any derived column, then the template columns.
        columns = tuple(table.c.keys())
        self._inserted = columns[1:] if table.info["counted"] else columns
        self._messages: tuple[str, ...] = table.info["messages"]
        attributes = self._inserted[: len(self._inserted) - len(self._messages)]
        self._attributes_of = operator.attrgetter(*attributes)
        types = ((name, table.c[name].type.dialect_impl(sql.dialect)) for name in self._fields)
        self._readers = [
            (name, read)
            for name, kind in types
            if (read := kind.result_processor(sql.dialect, None))
        ]

    def get(self, **where: object) -> T | None:
        return self._first("select", where)

    def lock(self, **where: object) -> T | None:
        return self._first("lock", where)

    def claim(self, **where: object) -> T | None:
        found = self._first("claim", where)
        if found is None and not self._sql.is_sole_writer and self.count(**where):
            raise self._sql.locked(self._table.name)
        return found

    def find(self, *, order: str = "", limit: int | None = None, **where: object) -> list[T]:
        more = () if limit is None else (limit,)
        return self._records(self._fetch("select", where, (order,) if order else (), more))

    def pluck(
        self, field: str, *, order: str = "", limit: int | None = None, **where: object
    ) -> list[Any]:
        fields = (field, order) if order else (field,)
        more = () if limit is None else (limit,)
        return [value for [value] in self._fetch("pluck", where, fields, more)]

    def count(self, **where: object) -> int:
        return int(self._fetch("count", where)[0][0])

    def distinct(self, field: str, **where: object) -> list[Any]:
        return [value for [value] in self._fetch("distinct", where, (field,))]

    def sums(self, by: str, *fields: str, **where: object) -> dict[Any, tuple[float, ...]]:
        return {key: tuple(sums) for key, *sums in self._fetch("sums", where, (by, *fields))}

    def add(self, *rows: T) -> None:
        if rows:
            statement = compile_statement(self._dialect, self._table, "insert", (), self._inserted)
            each: list[Values] = [statement.parameters(self._values_of(row)) for row in rows]
            self._sql.insert(statement.text, each, self._table)

    def put(self, row: T) -> None:
        statement = compile_statement(self._dialect, self._table, "put", (), self._inserted)
        values = statement.parameters(self._values_of(row))
        self._sql.change_one(statement.text, values, self._table)

    def update(self, where: Mapping[str, object], **values: object) -> int:
        return self._sql.change(*self._update(where, values))

    def update_one(self, where: Mapping[str, object], **values: object) -> None:
        self._sql.change_one(*self._update(where, values), self._table)

    def delete(self, **where: object) -> int:
        return self._sql.change(*self._statement("delete", where))

    def _values_of(self, row: T) -> list[Any]:
        values = [*self._attributes_of(row)]
        for field in self._messages:
            values.append(message_templates.dump(getattr(row, field)))
        return values

    def _update(self, where: Mapping[str, object], values: dict[str, object]) -> tuple[str, Values]:
        for field in self._messages:
            if field in values:
                values[message_templates.column_for(field)] = message_templates.dump(values[field])
        return self._statement("update", where, tuple(values), values.values())

    def _first(self, verb: Verb, where: Mapping[str, object]) -> T | None:
        found = self._fetch(verb, where)
        return self._records(found[:1])[0] if found else None

    def _fetch(
        self,
        verb: Verb,
        where: Mapping[str, object],
        fields: tuple[str, ...] = (),
        more: Collection[object] = (),
    ) -> list[Any]:
        text, values = self._statement(verb, where, fields, more)
        return self._sql.fetch(text, values, self._table)

    def _statement(
        self,
        verb: Verb,
        where: Mapping[str, object],
        fields: tuple[str, ...] = (),
        more: Collection[object] = (),
    ) -> tuple[str, Values]:
        """Return the SQL and its parameters. `more` holds the values to write, or the limit."""
        shape, values = split_where(where)
        limited = verb in ("select", "pluck") and bool(more)
        statement = compile_statement(self._dialect, self._table, verb, shape, fields, limited)
        values += more
        return statement.text, statement.parameters(values)

    def _records(self, rows: list[Any]) -> list[T]:
        records = []
        for row in rows:
            # The row continues with the template columns.
            fields = dict(zip(self._fields, row, strict=False))
            for name, read in self._readers:
                if fields[name] is not None:
                    fields[name] = read(fields[name])
            for position, name in enumerate(self._messages, len(fields)):
                if row[position] is not None:
                    fields[name] = message_templates.restore(fields[name], row[position])
            records.append(self._record(**fields))
        return records
