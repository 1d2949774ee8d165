"""The `Rows` and `Tx` ports on SQLAlchemy Core, for any database."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import sqlalchemy as sa

from sayso.adapters.store.schema import metadata
from sayso.runtime.ports.store import Above, Below

T = TypeVar("T")
Shape = tuple[tuple[str, type], ...]  # A condition without its values: fields, and kinds of test.

_TESTS: dict[type, Callable[[Any, Any], Any]] = {
    Above: operator.gt,
    Below: operator.lt,
    object: operator.eq,
}


def _parted(where: Mapping[str, object]) -> tuple[Shape, dict[str, object]]:
    shape, values = [], {}
    for name, value in where.items():
        kind = type(value)
        if isinstance(value, Above | Below):
            value = value.bound
        elif kind is not tuple and value is not None:
            kind = object
        shape.append((name, kind))
        if value is not None:
            values[f"where_{name}"] = value
    return tuple(shape), values


def _conditions(table: sa.Table, shape: Shape) -> list[sa.ColumnElement[bool]]:
    conditions: list[sa.ColumnElement[bool]] = []
    for name, kind in shape:
        column, key = table.c[name], f"where_{name}"
        if kind is type(None):
            conditions.append(column.is_(None))
        elif kind is tuple:
            conditions.append(column.in_(sa.bindparam(key, expanding=True)))
        else:
            conditions.append(_TESTS[kind](column, sa.bindparam(key)))
    return conditions


@functools.cache
def _statement(table: sa.Table, verb: str, shape: Shape, order: str = "") -> Any:
    """Building a statement costs more than running it, so each shape is built once."""
    conditions = _conditions(table, shape)
    match verb:
        case "insert":
            return table.insert()
        case "update":
            return table.update().where(*conditions)
        case "delete":
            return table.delete().where(*conditions)
        case "count":
            return sa.select(sa.func.count()).select_from(table).where(*conditions)
        case "distinct":
            return sa.select(table.c[order]).where(*conditions).distinct()
    select = table.select().where(*conditions)
    if order:
        column = table.c[order.removeprefix("-")]
        select = select.order_by(column.desc() if order.startswith("-") else column)
    if verb == "lock":
        return select.with_for_update()
    return select.limit(sa.bindparam("limit")) if verb == "some" else select


class Rows(Generic[T]):
    def __init__(self, connection: sa.Connection, table: sa.Table) -> None:
        self._execute, self._table = connection.execute, table
        self._record: Callable[..., T] = table.info["record"]
        self._columns = [column.name for column in table.columns]
        self._given = self._columns[1:] if table.info["counted"] else self._columns

    def get(self, **where: object) -> T | None:
        return next(iter(self._select("all", where)), None)

    def lock(self, **where: object) -> T | None:
        return next(iter(self._select("lock", where)), None)

    def find(self, *, order: str = "", limit: int | None = None, **where: object) -> list[T]:
        return self._select("all" if limit is None else "some", where, order, limit)

    def count(self, **where: object) -> int:
        return int(self._run("count", where).scalar_one())

    def distinct(self, field: str, **where: object) -> list[Any]:
        return list(self._run("distinct", where, field).scalars())

    def add(self, *rows: T) -> None:
        if rows:
            values = [{name: getattr(row, name) for name in self._given} for row in rows]
            self._execute(_statement(self._table, "insert", ()), values)

    def update(self, where: Mapping[str, object], **values: object) -> int:
        return self._run("update", where, more=values).rowcount

    def delete(self, **where: object) -> int:
        return self._run("delete", where).rowcount

    def _select(
        self, verb: str, where: Mapping[str, object], order: str = "", limit: int | None = None
    ) -> list[T]:
        rows = self._run(verb, where, order, None if limit is None else {"limit": limit}).all()
        return [self._record(**dict(zip(self._columns, row, strict=True))) for row in rows]

    def _run(
        self,
        verb: str,
        where: Mapping[str, object],
        order: str = "",
        more: Mapping[str, object] | None = None,
    ) -> sa.CursorResult[Any]:
        shape, values = _parted(where)
        values.update(more or ())
        return self._execute(_statement(self._table, verb, shape, order), values)


class Tx:
    def __init__(self, connection: sa.Connection) -> None:
        self.effects: list[Callable[[], object]] = []
        self._connection = connection

    def __getattr__(self, table: str) -> Any:
        """Each table is an attribute, as the port lists them."""
        setattr(self, table, rows := Rows[Any](self._connection, metadata.tables[table]))
        return rows

    def after_commit(self, effect: Callable[[], object]) -> None:
        self.effects.append(effect)
