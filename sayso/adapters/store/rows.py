"""The `Rows` and `Tx` ports, for any database that SQLAlchemy can write SQL for."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import sqlalchemy as sa

from sayso.adapters.store.schema import metadata
from sayso.adapters.store.statements import Verb, compiled, parted

T = TypeVar("T")


class Rows(Generic[T]):
    def __init__(self, connection: sa.Connection, table: sa.Table) -> None:
        self._cursor = connection.connection.cursor
        self._dialect, self._table = connection.dialect, table
        self._record: Callable[..., T] = table.info["record"]
        self._columns = tuple(column.name for column in table.columns)
        self._given = self._columns[1:] if table.info["counted"] else self._columns
        self._values_of = operator.attrgetter(*self._given)
        self._readers = [
            (column.name, read)
            for column in table.columns
            if (
                read := column.type.dialect_impl(self._dialect).result_processor(
                    self._dialect, None
                )
            )
        ]

    def get(self, **where: object) -> T | None:
        found = self._records(self._run("select", where))
        return found[0] if found else None

    def lock(self, **where: object) -> T | None:
        found = self._records(self._run("lock", where))
        return found[0] if found else None

    def find(self, *, order: str = "", limit: int | None = None, **where: object) -> list[T]:
        more = None if limit is None else {"limit": limit}
        return self._records(self._run("select", where, (order,) if order else (), more))

    def count(self, **where: object) -> int:
        return int(self._run("count", where).fetchall()[0][0])

    def distinct(self, field: str, **where: object) -> list[Any]:
        return [value for [value] in self._run("distinct", where, (field,)).fetchall()]

    def add(self, *rows: T) -> None:
        if rows:
            statement = compiled(self._dialect, self._table, "insert", (), self._given)
            values = [dict(zip(self._given, self._values_of(row), strict=True)) for row in rows]
            self._cursor().executemany(statement.text, [statement.parameters(v) for v in values])

    def update(self, where: Mapping[str, object], **values: object) -> int:
        return int(self._run("update", where, tuple(values), values).rowcount)

    def delete(self, **where: object) -> int:
        return int(self._run("delete", where).rowcount)

    def _run(
        self,
        verb: Verb,
        where: Mapping[str, object],
        fields: tuple[str, ...] = (),
        more: Mapping[str, object] | None = None,
    ) -> Any:
        shape, values = parted(where)
        limited = more is not None and verb == "select"
        statement = compiled(self._dialect, self._table, verb, shape, fields, limited)
        values.update(more or ())
        cursor = self._cursor()
        cursor.execute(statement.text, statement.parameters(values))
        return cursor

    def _records(self, cursor: Any) -> list[T]:
        records = []
        for row in cursor.fetchall():
            fields = dict(zip(self._columns, row, strict=True))
            for name, read in self._readers:
                if fields[name] is not None:
                    fields[name] = read(fields[name])
            records.append(self._record(**fields))
        return records


class Tx:
    def __init__(self, connection: sa.Connection) -> None:
        self.effects: list[Callable[[], object]] = []
        self.wakes: list[Callable[[], object]] = []
        self.connection = connection

    def __getattr__(self, table: str) -> Any:
        """Each table is an attribute, as the port lists them."""
        setattr(self, table, rows := Rows[Any](self.connection, metadata.tables[table]))
        return rows

    def after_commit(self, effect: Callable[[], object]) -> None:
        self.effects.append(effect)

    def once_visible(self, wake: Callable[[], object]) -> None:
        self.wakes.append(wake)
