"""The usage counters. Each is split over several rows, so that commits do not queue for one row."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from sayso.adapters.store.rows import Rows
from sayso.adapters.store.schema import metadata
from sayso.adapters.store.statements import Statement, compile_clause, upsert
from sayso.runtime.core.records import Spending

_TABLE = metadata.tables["spending"]
_KEY = ("tenant", "day", "holder")
_SUMS = ("tokens", "cost", "reserved_tokens", "reserved_cost", "extra")
_WRITTEN = (*_KEY, *_SUMS, "minute", "messages")
_key_of, _values_of = operator.attrgetter(*_KEY), operator.attrgetter(*_WRITTEN)


class SpendingRows(Rows[Spending]):
    def totals(self, tenant: str, day: int, holders: Sequence[str], minute: int) -> list[Spending]:
        statement = _totals(self._dialect, len(holders))
        values = statement.parameters([tenant, day, minute, *holders])
        found = self._sql.fetch(statement.text, values, _TABLE)
        return [
            Spending(
                tenant=tenant,
                day=day,
                holder=holder,
                tokens=tokens,
                cost=round(cost, 12),
                reserved_tokens=max(reserved_tokens, 0),
                reserved_cost=max(round(reserved_cost, 12), 0),
                extra=extra,
                minute=minute,
                messages=messages,
            )
            for holder, tokens, cost, reserved_tokens, reserved_cost, extra, messages in found
        ]

    def increase(self, *amounts: Spending) -> None:
        statement, values = _increase(self._dialect, len(amounts)), [self._sql.stripe]
        # Locking rows in a fixed order prevents deadlocks.
        for amount in sorted(amounts, key=_key_of):
            values += _values_of(amount)
        self._sql.change_one(statement.text, statement.parameters(values), _TABLE)


@functools.cache
def _totals(dialect: sa.Dialect, holders: int) -> Statement:
    row, names = _TABLE.c, [f"holder_{number}" for number in range(holders)]
    this_minute = row.minute == sa.bindparam("minute")
    messages = sa.case((this_minute, row.messages), else_=sa.literal_column("0"))
    sums = [sa.cast(sa.func.sum(part), part.type) for part in (*(row[n] for n in _SUMS), messages)]
    today = (row.tenant == sa.bindparam("tenant")) & (row.day == sa.bindparam("day"))
    per_holder = sa.select(row.holder, *sums).where(today).group_by(row.holder)
    # A union, because with IN PostgreSQL reads all of the day's rows until it has statistics for
    # that day.
    query = sa.union_all(*(per_holder.where(row.holder == sa.bindparam(name)) for name in names))
    return compile_clause(dialect, query, ["tenant", "day", "minute", *names])


@functools.cache
def _increase(dialect: sa.Dialect, count: int) -> Statement:
    names = [{column: f"new_{column}_{number}" for column in _WRITTEN} for number in range(count)]
    stripe: dict[str, Any] = {"stripe": sa.bindparam("new_stripe")}
    rows: list[Any] = [
        {column: sa.bindparam(name) for column, name in row_names.items()} | stripe
        for row_names in names
    ]
    insert = upsert(dialect, _TABLE).values(rows)
    old, new = _TABLE.c, insert.excluded
    has_messages = new.messages > sa.literal_column("0")
    # A commit can arrive just after its minute ended. Any other difference starts a new count,
    # also when the clock was set back.
    is_late = new.minute + sa.literal_column("1") == old.minute
    changes = {name: old[name] + new[name] for name in _SUMS} | {
        "minute": sa.case((has_messages & ~is_late, new.minute), else_=old.minute),
        "messages": sa.case(
            (is_late, old.messages),
            (has_messages & (new.minute != old.minute), new.messages),
            else_=old.messages + new.messages,
        ),
    }
    insert = insert.on_conflict_do_update(index_elements=[*_TABLE.primary_key], set_=changes)
    parameter_names = ["new_stripe", *(name for row_names in names for name in row_names.values())]
    return compile_clause(dialect, insert, parameter_names)
