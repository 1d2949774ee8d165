"""The rows of spending that a job touches. Every session shares some, so they are saved in turn."""

import copy
import itertools
import operator
from collections.abc import Callable, Sequence

from sayso.runtime.ports.store import Tx
from sayso.runtime.records import Reservation, Spending
from sayso.runtime.values import Json

Key = tuple[str, int, str]  # Tenant, day and holder.
Full = Callable[[list[Spending]], object]
_SUMS = ("tokens", "cost", "reserved_tokens", "reserved_cost", "extra")


class _Overtaken(Exception):
    """It undoes the batch, which the store then tries again with the database to itself."""


class Books:
    def __init__(self, tx: Tx) -> None:
        self._tx = tx
        self._rows: dict[Key, Spending] = {}

    def open(self, tenant: str, day: int, holders: Sequence[str]) -> list[Spending]:
        """A row for each holder. Changes to them are saved."""
        seen = self._tx.notes.setdefault("spending", {})
        keys = [(tenant, day, holder) for holder in holders]
        if unread := [key for key in keys if key not in seen]:
            stored = _read(self._tx, unread)
            seen.update({key: stored.get(key) or _blank(key) for key in unread})
        self._rows |= {key: copy.copy(seen[key]) for key in keys if key not in self._rows}
        return [self._rows[key] for key in keys]

    def hold(self, tenant: str, reservation: Reservation, sign: int) -> None:
        """Set a reservation aside (1), or give it back (-1)."""
        for row in self.open(tenant, reservation.day, reservation.holders):
            row.reserved_tokens += sign * reservation.tokens
            row.reserved_cost += sign * reservation.cost

    def rely_on(self, rows: Sequence[Spending], full: Full) -> None:
        """The job found room in these. It is done again if another node's makes them `full`."""
        keys = tuple((row.tenant, row.day, row.holder) for row in rows)
        self._tx.notes.setdefault("relied on", {})[keys] = full

    def flush(self) -> None:
        tx, seen = self._tx, self._tx.notes.get("spending", {})
        changed = {key: row for key, row in self._rows.items() if row != seen[key]}
        self._rows = {}
        if changed:
            first = "unsaved" not in tx.notes
            unsaved = tx.notes.setdefault("unsaved", {})
            for key, row in changed.items():
                unsaved.setdefault(key, seen[key])
                seen[key] = row
            if first:
                tx.in_turn(lambda: _save(tx))


def _save(tx: Tx) -> None:
    """Add what these jobs have changed to the rows, which another node may have changed too."""
    seen, unsaved = tx.notes.pop("spending"), tx.notes.pop("unsaved")
    relied_on: dict[tuple[Key, ...], Full] = tx.notes.pop("relied on", {})
    stored = _read(tx, sorted(set(unsaved).union(*relied_on)))
    overtaken = {key for key, row in stored.items() if row != unsaved.get(key, seen[key])}
    for key, before in unsaved.items():
        after, row = seen[key], stored.get(key) or _blank(key)
        values: Json = {
            name: max(round(getattr(row, name) + change, 12), 0)
            for name in _SUMS
            if (change := getattr(after, name) - getattr(before, name))
        }
        if sent := after.messages - before.messages * (before.minute == after.minute):
            values["minute"] = after.minute
            values["messages"] = sent + row.messages * (row.minute == after.minute)
        for name, value in values.items():
            setattr(row, name, value)
        if key not in stored:
            tx.spending.add(stored.setdefault(key, row))
        elif values:
            tx.spending.amend(
                {"tenant": row.tenant, "holder": row.holder, "day": row.day}, **values
            )
    for keys, full in relied_on.items():
        if overtaken.intersection(keys) and full([stored.get(k) or _blank(k) for k in keys]):
            raise _Overtaken


def _read(tx: Tx, keys: Sequence[Key]) -> dict[Key, Spending]:
    return {
        (tenant, day, row.holder): row
        for (tenant, day), group in itertools.groupby(keys, operator.itemgetter(0, 1))
        for row in tx.spending.find(tenant=tenant, holder=tuple(k[2] for k in group), day=day)
    }


def _blank(key: Key) -> Spending:
    return Spending(tenant=key[0], day=key[1], holder=key[2])
