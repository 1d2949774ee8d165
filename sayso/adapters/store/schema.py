"""The tables. Columns follow from the fields of `runtime.records`; keys and indexes are here."""

import dataclasses
import types
import typing
from collections.abc import Callable
from enum import Enum
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from sayso.runtime import records

metadata = sa.MetaData(naming_convention={"ix": "ix_%(table_name)s_%(column_0_N_name)s"})
_WHOLE = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_PLAIN: dict[object, sa.types.TypeEngine[Any]] = {
    str: sa.Text(),
    int: _WHOLE,
    float: sa.Double(),
    bool: sa.Boolean(),
}


class Typed(sa.TypeDecorator[Any]):
    """A nested value, kept as JSON text."""

    impl = sa.Text
    cache_ok = True

    def __init__(self, kind: Any) -> None:
        super().__init__()
        self.kind = kind
        self._adapter = TypeAdapter(kind)

    def bind_processor(self, dialect: sa.Dialect) -> Callable[[Any], str | None]:
        dump = self._adapter.serializer.to_json
        return lambda value: None if value is None else dump(value).decode()

    def result_processor(self, dialect: sa.Dialect, coltype: object) -> Callable[[Any], Any]:
        return self._adapter.validator.validate_json  # `Rows` passes it no NULL.


def _column(name: str, kind: Any, *, primary_key: bool) -> sa.Column[Any]:
    nullable = False
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        [kind], nullable = [k for k in typing.get_args(kind) if k is not type(None)], True
    if typing.get_origin(kind) is typing.Literal:
        kind = str
    if isinstance(kind, type) and issubclass(kind, Enum):
        stored: sa.types.TypeEngine[Any] = sa.Enum(kind, native_enum=False, length=32)
    else:
        stored = _PLAIN.get(kind) or Typed(kind)
    return sa.Column(name, stored, nullable=nullable, primary_key=primary_key)


def _table(name: str, record: type, key: str, *indexes: sa.Index) -> sa.Table:
    """`key` names the primary key's columns. A key that is one number is given by the store."""
    kinds = {field.name: field.type for field in dataclasses.fields(record)}
    columns = [_column(n, kind, primary_key=n in key.split()) for n, kind in kinds.items()]
    counted = kinds.get(key) is int
    return sa.Table(
        name,
        metadata,
        *columns,
        *indexes,
        info={"record": record, "counted": counted},
        sqlite_autoincrement=counted,  # So that a number is never given twice.
    )


def _index(columns: str, **options: Any) -> sa.Index:
    return sa.Index(None, *columns.split(), **options)


_OPEN = sa.column("open", sa.Boolean)

_table("agents", records.Agent, "id", _index("tenant name", unique=True))
_table(
    "sessions",
    records.Session,
    "id",
    _index("conversation"),
    _index("owner"),
    _index("tenant conversation", unique=True, sqlite_where=_OPEN, postgresql_where=_OPEN),
)
_table(
    "runs",
    records.Run,
    "id",
    _index("session_id status position"),
    _index("session_id created_at"),
    _index("status"),
)
_table("entries", records.Entry, "session_id seq")
_table("events", records.Event, "session_id seq")
_table("decisions", records.Decision, "id", _index("status expires_at"), _index("session_id"))
_table("outbox", records.Post, "id", _index("slot", unique=True), _index("lane status"))
_table("inbox", records.Receipt, "key")
_table("places", records.Place, "key")
_table("members", records.Member, "tenant channel user")
_table("tokens", records.Token, "hash")
_table("spending", records.Spending, "tenant person_id day")
