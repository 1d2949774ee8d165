"""The rows of spending that a transaction touches, read once and saved once."""

import operator
from collections.abc import Sequence

from sayso.runtime.ports.store import Tx
from sayso.runtime.records import Reservation, Spending

_values = operator.attrgetter(*Spending.__slots__)


class Books:
    def __init__(self, tx: Tx) -> None:
        self._tx = tx
        self._rows: dict[tuple[str, int, str], Spending] = {}
        self._stored: dict[tuple[str, int, str], tuple[object, ...]] = {}

    def open(self, tenant: str, day: int, holders: Sequence[str]) -> list[Spending]:
        """A row for each holder. Changes to them are saved."""
        if unread := tuple(h for h in holders if (tenant, day, h) not in self._rows):
            for holder in unread:
                self._rows[tenant, day, holder] = Spending(tenant=tenant, holder=holder, day=day)
            for row in self._tx.spending.find(tenant=tenant, holder=unread, day=day):
                self._rows[tenant, day, row.holder] = row
                self._stored[tenant, day, row.holder] = _values(row)
        return [self._rows[tenant, day, holder] for holder in holders]

    def hold(self, tenant: str, reservation: Reservation, sign: int) -> None:
        """Set a reservation aside (1), or give it back (-1)."""
        for row in self.open(tenant, reservation.day, reservation.holders):
            row.reserved_tokens = max(row.reserved_tokens + sign * reservation.tokens, 0)
            row.reserved_cost = max(round(row.reserved_cost + sign * reservation.cost, 9), 0)

    def flush(self) -> None:
        for key, row in self._rows.items():
            if (before := self._stored.get(key)) is None:
                if row != Spending(tenant=row.tenant, holder=row.holder, day=row.day):
                    self._tx.spending.add(row)
                continue
            values = zip(Spending.__slots__, _values(row), before, strict=True)
            if changed := {name: now for name, now, was in values if now != was}:
                where = {"tenant": row.tenant, "holder": row.holder, "day": row.day}
                self._tx.spending.update(where, **changed)
        self._rows, self._stored = {}, {}
