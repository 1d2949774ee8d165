"""Builds the SQL for the `Rows` port. SQLAlchemy compiles each shape of statement once.

The compiled text then goes straight to the driver's cursor. `Connection.execute` would redo its
bookkeeping on every call. That costs several times what SQLite needs for the statement, and about
doubles the node's cost of a statement on PostgreSQL.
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
    "select",
    "pluck",
    "lock",
    "claim",
    "count",
    "distinct",
    "sums",
    "insert",
    "put",
    "update",
    "delete",
]
# A WHERE clause without its values: each field, with its kind of test or its number of choices.
Shape = tuple[tuple[str, type | int], ...]

# A list of more than FEW_CHOICES values is padded to a multiple of CHOICES_STEP.
FEW_CHOICES, CHOICES_STEP = 8, 32
_TESTS: dict[object, Callable[[Any, Any], Any]] = {
    Above: operator.gt,
    Below: operator.lt,
    Containing: lambda column, pattern: column.ilike(pattern, escape="/"),
    object: operator.eq,
}


@dataclass(frozen=True, slots=True)
class Statement:
    """Compiled SQL, and the recipe for turning a caller's values into the driver's parameters."""

    text: str
    # For each SQL parameter, its index in the caller's values followed by `constants`.
    positions: list[int]
    constants: list[Any]
    converters: tuple[tuple[int, Callable[[Any], Any]], ...]

    def parameters(self, values: list[Any]) -> list[Any]:
        """Order and convert `values`: first the conditions', then those to write or the limit."""
        available = values + self.constants
        bound = [available[index] for index in self.positions]
        for position, convert in self.converters:
            bound[position] = convert(bound[position])
        return bound


def split_where(where: Mapping[str, object]) -> tuple[Shape, list[Any]]:
    """Split a WHERE clause into its shape and its values."""
    shape: list[tuple[str, type | int]] = []
    values: list[Any] = []
    for name, value in where.items():
        test, given = (object, (value,)) if type(value) is str else _split_condition(value)
        shape.append((name, test))
        values += given
    return tuple(shape), values


def _split_condition(value: object) -> tuple[type | int, tuple[Any, ...]]:
    match value:
        case tuple():
            if len(value) > FEW_CHOICES:  # Each length needs its own statement, so round it up.
                value += value[-1:] * (-len(value) % CHOICES_STEP)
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
def compile_statement(
    dialect: sa.Dialect,
    table: sa.Table,
    verb: Verb,
    shape: Shape = (),
    fields: tuple[str, ...] = (),
    limited: bool = False,
) -> Statement:
    """Compile a statement. `fields` are the columns to write or, in a query, to list or sort by."""
    names: list[str] = []  # The parameters' names, in the order of the caller's values.

    def bind(kind: Any = None) -> Any:
        names.append(f"where_{len(names)}")
        return sa.bindparam(names[-1], type_=kind)

    conditions = [_condition(table.c[name], test, bind) for name, test in shape]
    clause = _build(dialect, table, verb, conditions, fields)
    if limited:
        clause = clause.limit(bind())
    writes = list(fields) if verb in ("insert", "put", "update") else None
    return compile_clause(dialect, clause, names + (writes or []), writes)


def compile_clause(
    dialect: sa.Dialect, clause: Any, names: list[str], writes: list[str] | None = None
) -> Statement:
    """Compile a clause. `names` lists its parameters in the order of the caller's values.

    This is the only code that inspects SQLAlchemy's compiler. `positiontup`, `binds` and
    `bind_names` are documented, but among SQLAlchemy's "Core Internals". So a test compares the
    result with what `Connection.execute` sends, and SQLAlchemy's version is capped.
    """
    sql: SQLCompiler = clause.compile(dialect=dialect, column_keys=writes)
    binds = [sql.binds[name] for name in sql.positiontup or ()]
    # The dialect adds parameters with fixed values, such as an offset of 0.
    added = [bind for bind in binds if not bind.required]
    names = names + [sql.bind_names[bind] for bind in added]
    converters = (bind.type.dialect_impl(dialect).bind_processor(dialect) for bind in binds)
    return Statement(
        str(sql),
        [names.index(sql.bind_names[bind]) for bind in binds],
        [bind.value for bind in added],
        tuple((position, convert) for position, convert in enumerate(converters) if convert),
    )


def upsert(dialect: sa.Dialect, table: sa.Table) -> Any:
    """Return an INSERT that supports ON CONFLICT, importing only this dialect's module."""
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
        case "sums":
            by, *summed = (table.c[name] for name in fields)
            sums = (sa.cast(sa.func.sum(column), column.type) for column in summed)
            return sa.select(by, *sums).where(*conditions).group_by(by)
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
    if test is Containing:  # For a nested value, this searches the JSON text.
        return _TESTS[test](column, bind(sa.Text()))
    return column.is_(None) if test is type(None) else _TESTS[test](column, bind())
