"""SQL for the `Rows` port: built and compiled by SQLAlchemy, once for each shape of question.

The compiled text then goes straight to the driver's cursor. `Connection.execute` would redo its
bookkeeping on every call, which costs several times what SQLite needs for the statement.
"""

import functools
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy.sql.compiler import SQLCompiler

from sayso.runtime.ports.store import Above, Below, Between, Containing

Verb = Literal["select", "lock", "count", "distinct", "insert", "update", "delete"]
# A condition without its values: each field, with the kind of test or the number of choices.
Shape = tuple[tuple[str, type | int], ...]
Convert = Callable[[Any], Any] | None

FEW, ROUND = 8, 32
_TESTS: dict[object, Callable[[Any, Any], Any]] = {
    Above: operator.gt,
    Below: operator.lt,
    Containing: lambda column, pattern: column.ilike(pattern, escape="/"),
    object: operator.eq,
}


@dataclass(frozen=True, slots=True)
class Statement:
    text: str
    binds: tuple[tuple[str, Convert], ...]
    constants: Mapping[str, Any]  # Values that the dialect added, such as an offset of 0.

    def parameters(self, values: Mapping[str, Any]) -> list[Any]:
        if self.constants:
            values = {**self.constants, **values}
        return [convert(values[name]) if convert else values[name] for name, convert in self.binds]


def parted(where: Mapping[str, object]) -> tuple[Shape, dict[str, object]]:
    """A condition's shape, and its values under the names that the statement gives them."""
    shape: list[tuple[str, type | int]] = []
    values: dict[str, object] = {}
    for name, value in where.items():
        if type(value) is tuple:
            if len(value) > FEW:  # Each length is a statement of its own, so round it up.
                value += value[-1:] * (-len(value) % ROUND)
            shape.append((name, len(value)))
            values |= {f"where_{name}_{n}": choice for n, choice in enumerate(value)}
        elif type(value) is Above or type(value) is Below:
            shape.append((name, type(value)))
            values["where_" + name] = value.bound
        elif type(value) is Between:
            shape.append((name, Between))
            values |= {f"where_{name}_0": value.low, f"where_{name}_1": value.high}
        elif type(value) is Containing:
            shape.append((name, Containing))
            values["where_" + name] = "%" + re.sub("[%_/]", r"/\g<0>", value.text) + "%"
        else:
            shape.append((name, type(None) if value is None else object))
            values["where_" + name] = value
    return tuple(shape), values


@functools.lru_cache(maxsize=1024)
def compiled(
    dialect: sa.Dialect,
    table: sa.Table,
    verb: Verb,
    shape: Shape = (),
    fields: tuple[str, ...] = (),
    limited: bool = False,
) -> Statement:
    """`fields` are those to write or, in a query, the one to order by or to list."""
    clause = _build(table, verb, _conditions(table, shape), fields)
    if limited:
        clause = clause.limit(sa.bindparam("limit"))
    writes = list(fields) if verb in ("insert", "update") else None
    sql: SQLCompiler = clause.compile(dialect=dialect, column_keys=writes)
    binds = [sql.binds[name] for name in sql.positiontup or ()]
    names = [sql.bind_names[bind] for bind in binds]
    converters = [bind.type.dialect_impl(dialect).bind_processor(dialect) for bind in binds]
    constants = {sql.bind_names[bind]: bind.value for bind in binds if not bind.required}
    pairs = tuple(zip(names, converters, strict=True))
    return Statement(str(sql), pairs, constants)


def _build(table: sa.Table, verb: Verb, conditions: list[Any], fields: tuple[str, ...]) -> Any:
    match verb:
        case "insert":
            return table.insert().inline()
        case "update":
            return table.update().where(*conditions)
        case "delete":
            return table.delete().where(*conditions)
        case "count":
            return sa.select(sa.func.count()).select_from(table).where(*conditions)
        case "distinct":
            return sa.select(table.c[fields[0]]).where(*conditions).distinct()
        case "lock":
            return table.select().where(*conditions).with_for_update()
    order = (table.c[f[1:]].desc() if f.startswith("-") else table.c[f] for f in fields)
    return table.select().where(*conditions).order_by(*order)


def _conditions(table: sa.Table, shape: Shape) -> list[Any]:
    conditions: list[Any] = []
    for name, test in shape:
        column = table.c[name]
        if isinstance(test, int):
            choices = [sa.bindparam(f"where_{name}_{n}", type_=column.type) for n in range(test)]
            conditions.append(column.in_(choices) if choices else sa.false())
        elif test is Between:
            low, high = (sa.bindparam(f"where_{name}_{n}", type_=column.type) for n in (0, 1))
            conditions.append(column.between(low, high))
        elif test is type(None):
            conditions.append(column.is_(None))
        else:
            conditions.append(_TESTS[test](column, sa.bindparam(f"where_{name}")))
    return conditions
