"""SQL for the `Rows` port: built and compiled by SQLAlchemy, once for each shape of question.

The compiled text then goes straight to the driver's cursor. `Connection.execute` would redo its
bookkeeping on every call, which costs several times what SQLite needs for the statement, and
about doubles the node's cost of a statement on PostgreSQL.
"""

import dataclasses
import functools
import importlib
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy.sql.compiler import SQLCompiler

from sayso.adapters.store import message_templates
from sayso.runtime.ports.store import Above, Below, Between, Containing

Verb = Literal[
    "select", "pluck", "lock", "claim", "count", "distinct", "insert", "put", "update", "delete"
]
# A condition without its values: each field, with the kind of test or the number of choices.
Shape = tuple[tuple[str, type | int], ...]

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
    places: list[int]  # Where each value that it binds stands among those given, and `constants`.
    constants: list[Any]
    converters: tuple[tuple[int, Callable[[Any], Any]], ...]

    def parameters(self, values: list[Any]) -> list[Any]:
        """`values` are the conditions', then those of the fields to write, or the limit."""
        bound = list(map((values + self.constants).__getitem__, self.places))
        for at, convert in self.converters:
            bound[at] = convert(bound[at])
        return bound


def parted(where: Mapping[str, object]) -> tuple[Shape, list[Any]]:
    """A condition's shape, and its values."""
    shape: list[tuple[str, type | int]] = []
    values: list[Any] = []
    for name, value in where.items():
        test, given = (object, (value,)) if type(value) is str else _test(value)
        shape.append((name, test))
        values += given
    return tuple(shape), values


def _test(value: object) -> tuple[type | int, tuple[Any, ...]]:
    match value:
        case tuple():
            if len(value) > FEW:  # Each length is a statement of its own, so round it up.
                value += value[-1:] * (-len(value) % ROUND)
            return len(value), value
        case None:
            return type(None), ()
        case Above() | Below():
            return type(value), (value.bound,)
        case Between():
            return Between, (value.low, value.high)
        case Containing():
            return Containing, ("%" + re.sub("[%_/]", r"/\g<0>", value.text) + "%",)
    return object, (value,)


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
    given: list[str] = []  # The names of the values, as they will come.

    def bind(kind: Any = None) -> Any:
        given.append(f"where_{len(given)}")
        return sa.bindparam(given[-1], type_=kind)

    conditions = [_condition(table.c[name], test, bind) for name, test in shape]
    clause = _build(dialect, table, verb, conditions, fields)
    if limited:
        clause = clause.limit(bind())
    writes = list(fields) if verb in ("insert", "put", "update") else None
    return compile_clause(dialect, clause, given + (writes or []), writes)


def compile_clause(
    dialect: sa.Dialect, clause: Any, given: list[str], writes: list[str] | None = None
) -> Statement:
    """`given` names the clause's parameters, in the order in which their values will come."""
    sql: SQLCompiler = clause.compile(dialect=dialect, column_keys=writes)
    binds = [sql.binds[name] for name in sql.positiontup or ()]
    added = [bind for bind in binds if not bind.required]  # By the dialect, as an offset of 0 is.
    given = given + [sql.bind_names[bind] for bind in added]
    converters = (bind.type.dialect_impl(dialect).bind_processor(dialect) for bind in binds)
    return Statement(
        str(sql),
        [given.index(sql.bind_names[bind]) for bind in binds],
        [bind.value for bind in added],
        tuple((at, convert) for at, convert in enumerate(converters) if convert),
    )


def upsert(dialect: sa.Dialect, table: sa.Table) -> Any:
    """An INSERT that takes ON CONFLICT. Each dialect has its own, and only one is loaded."""
    return importlib.import_module(f"sqlalchemy.dialects.{dialect.name}").insert(table).inline()


def _build(
    dialect: sa.Dialect, table: sa.Table, verb: Verb, conditions: list[Any], fields: tuple[str, ...]
) -> Any:
    names = [field.name for field in dataclasses.fields(table.info["record"])]
    names += map(message_templates.column_for, table.info["messages"])
    record = sa.select(*(table.c[name] for name in names))
    match verb:
        case "insert":
            return table.insert().inline()
        case "put":
            insert = upsert(dialect, table)
            new = {name: insert.excluded[name] for name in fields if not table.c[name].primary_key}
            return insert.on_conflict_do_update(index_elements=[*table.primary_key], set_=new)
        case "update":
            return table.update().where(*conditions)
        case "delete":
            return table.delete().where(*conditions)
        case "count":
            return sa.select(sa.func.count()).select_from(table).where(*conditions)
        case "distinct":
            return sa.select(table.c[fields[0]]).where(*conditions).distinct()
        case "lock" | "claim":
            return record.where(*conditions).with_for_update(skip_locked=verb == "claim")
        case "pluck":
            selected, fields = sa.select(table.c[fields[0]]), fields[1:]
        case _:
            selected = record
    order = (table.c[f[1:]].desc() if f.startswith("-") else table.c[f] for f in fields)
    return selected.where(*conditions).order_by(*order)


def _condition(column: sa.Column[Any], test: type | int, bind: Callable[..., Any]) -> Any:
    if isinstance(test, int):
        return column.in_([bind(column.type) for _ in range(test)]) if test else sa.false()
    if test is Between:
        return column.between(bind(column.type), bind(column.type))
    if test is Containing:  # In a nested value, it searches the JSON text.
        return _TESTS[test](column, bind(sa.Text()))
    return column.is_(None) if test is type(None) else _TESTS[test](column, bind())
