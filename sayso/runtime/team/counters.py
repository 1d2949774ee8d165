"""The usage counters that one job reads and adds to. Its additions are stored as the job ends."""

from collections.abc import Sequence

from sayso.runtime.ports.store import Tx
from sayso.runtime.records import Reservation, Spending

_SUMS = ("tokens", "cost", "reserved_tokens", "reserved_cost", "extra", "messages")


class UsageCounters:
    def __init__(self, tx: Tx) -> None:
        self._tx = tx
        self._additions: dict[tuple[str, int, str], Spending] = {}

    def totals(self, tenant: str, day: int, holders: Sequence[str], minute: int) -> list[Spending]:
        """A total for each holder, which includes this job's own additions. It takes no lock."""
        stored = {row.holder: row for row in self._tx.spending.totals(tenant, day, holders, minute)}
        totals = []
        for holder in holders:
            total = stored.get(holder) or Spending(tenant=tenant, holder=holder, day=day)
            if added := self._additions.get((tenant, day, holder)):
                for name in _SUMS:
                    setattr(total, name, getattr(total, name) + getattr(added, name))
            totals.append(total)
        return totals

    def addition(self, tenant: str, day: int, holder: str) -> Spending:
        """The amounts that this job adds to a holder's counters. Changes to it are stored."""
        if (found := self._additions.get(key := (tenant, day, holder))) is None:
            found = self._additions[key] = Spending(tenant=tenant, holder=holder, day=day)
        return found

    def hold(self, tenant: str, reservation: Reservation, sign: int) -> None:
        """Set a reservation aside (1), or give it back (-1)."""
        for holder in reservation.holders:
            addition = self.addition(tenant, reservation.day, holder)
            addition.reserved_tokens += sign * reservation.tokens
            addition.reserved_cost += sign * reservation.cost

    def flush(self) -> None:
        if self._additions:
            self._tx.spending.increase(*self._additions.values())
            self._additions = {}
