"""The background task that expires decisions and pairing codes, reminds and escalates.

Each deadline is handled in its own transaction.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from sayso.runtime.admin import pairing
from sayso.runtime.approvals import notices
from sayso.runtime.core import clock
from sayso.runtime.core.errors import RowLocked
from sayso.runtime.core.faults import Faults
from sayso.runtime.core.tasks import wait_for_event
from sayso.runtime.core.values import Json
from sayso.runtime.ports.store import Above, Below, Store, Tx
from sayso.runtime.runs import decisions
from sayso.runtime.unit_of_work import Transactions, UnitOfWork

BATCH = 100
MAX_SLEEP_SECONDS = 60  # The event loop's clock stops while a laptop sleeps, so never wait longer.
LOCKED_RETRY_SECONDS = 1
RETRY_SECONDS = 60  # For a row whose deadline could not be handled.


@dataclass(frozen=True, slots=True, eq=False)
class _Deadline:
    """One kind of deadline: where its rows are, and what to do when one is due."""

    label: str
    table: str
    key: str
    due: str  # The field that holds the time.
    act: Callable[[UnitOfWork, str], None]
    where: Json = field(default_factory=dict)


_PENDING = {"status": "pending"}
_DEADLINES = (
    _Deadline("expiring the request", "decisions", "id", "expires_at", decisions.expire, _PENDING),
    _Deadline("the reminder of", "decisions", "id", "remind_at", notices.send_reminder, _PENDING),
    _Deadline("escalating", "decisions", "id", "escalate_at", notices.escalate, _PENDING),
    _Deadline("expiring the pairing code", "pairings", "code", "expires_at", pairing.expire),
)
_Row = tuple[_Deadline, str]


class Deadlines:
    """Handles each deadline when it is due."""

    def __init__(
        self, store: Store, transactions: Transactions, changed: asyncio.Event, faults: Faults
    ) -> None:
        self._store = store
        self._transactions = transactions
        self._changed = changed
        self._faults = faults

    async def run(self) -> None:
        """Sleep until the next deadline and handle it, until cancelled."""
        postponed: dict[_Row, float] = {}
        while True:
            self._changed.clear()
            postponed = {row: until for row, until in postponed.items() if until > time.monotonic()}
            overdue, next_at = await self._store.read(partial(_due, BATCH + len(postponed)))
            if due := [row for row in overdue if row not in postponed]:
                pauses = await asyncio.gather(*(self._handle(*row) for row in due))
                for row, pause in zip(due, pauses, strict=True):
                    if pause:
                        postponed[row] = time.monotonic() + pause
            else:
                waits = [until - time.monotonic() for until in postponed.values()]
                waits += [] if next_at is None else [next_at - clock.now(), MAX_SLEEP_SECONDS]
                await wait_for_event(self._changed, max(min(waits), 0.01) if waits else None)

    async def _handle(self, deadline: _Deadline, key: str) -> float:
        """Handle one deadline.

        Returns 0 on success, and otherwise the seconds until the next try.
        """
        try:
            with self._faults.isolate(f"{deadline.label} {key}", RETRY_SECONDS):
                await self._transactions.write_with_retry(
                    lambda work: deadline.act(work, key), wait_for_locks=False
                )
                return 0
        except RowLocked:
            return LOCKED_RETRY_SECONDS
        return RETRY_SECONDS


def _due(limit: int, tx: Tx) -> tuple[list[_Row], float | None]:
    """Return the due rows and the next deadline. No row is decoded, since one may be damaged."""
    now, overdue, later = clock.now(), list[_Row](), list[float]()
    for deadline in _DEADLINES:
        pluck = partial(getattr(tx, deadline.table).pluck, order=deadline.due, **deadline.where)
        keys = pluck(deadline.key, limit=limit, **{deadline.due: Below(now)})
        overdue += [(deadline, key) for key in keys]
        later += pluck(deadline.due, limit=1, **{deadline.due: Above(now - 0.001)})
    return overdue, min(later, default=None)
