"""Handles a system clock that jumps, or that was wrong for a while.

Retention deletes nothing on the basis of a clock that has just jumped ahead. When the clock is set
back, stored times that now lie in the future are moved to the present.
"""

import asyncio
import time
from dataclasses import dataclass
from functools import partial
from typing import Self

from sayso.runtime.admin import last_restore, pairing
from sayso.runtime.core import clock
from sayso.runtime.core.states import ACTIVE
from sayso.runtime.node.local import LocalNode
from sayso.runtime.ports.store import Above, Store, Tx, get_preference, put_preference
from sayso.runtime.schedules.scheduler import Scheduler, rewind_single_time
from sayso.runtime.unit_of_work import Transactions

DAY = 86_400
MAX_TRUSTED_JUMP = 7 * DAY  # A longer jump is trusted only after it has lasted for a day.
SLACK_SECONDS = 120  # Smaller differences are ordinary drift.
CHECK_SECONDS, SAVE_SECONDS = 5, 3600
EARLIEST = 1_767_225_600  # The start of 2026. A clock that shows less has not been set yet.
_STEP = 1e-5  # The gap between corrected times that must keep their order.


@dataclass(frozen=True, slots=True)
class _ClockState:
    """The last trusted time, as remembered in the store."""

    trusted: float
    doubted: float = 0  # The first time seen after a jump that is not trusted yet.

    @classmethod
    def load(cls, tx: Tx) -> Self | None:
        found = get_preference(tx, "clock")
        return cls(*map(float, found.split())) if found else None

    def save(self, tx: Tx) -> None:
        put_preference(tx, "clock", f"{self.trusted} {self.doubted}")

    def after_seeing(self, now: float) -> "_ClockState":
        """Return the state after the clock has been seen to show `now`."""
        if abs(now - self.trusted) <= MAX_TRUSTED_JUMP:
            return _ClockState(now)
        if not self.doubted or now < self.doubted:
            return _ClockState(self.trusted, now)
        return _ClockState(self.doubted).after_seeing(now) if now - self.doubted >= DAY else self


def trusted_time(tx: Tx) -> float:
    """Return the time for retention: now, unless the clock jumped ahead in the last day."""
    now = clock.now()
    return min(now, (_ClockState.load(tx) or _ClockState(now)).after_seeing(now).trusted)


class ClockWatch:
    """Notices when the clock jumps, and corrects the stored times."""

    def __init__(
        self, store: Store, transactions: Transactions, scheduler: Scheduler, node: LocalNode
    ) -> None:
        self._store = store
        self._transactions = transactions
        self._scheduler = scheduler
        self._node = node

    async def run(self) -> None:
        """Check the clock at start-up, every hour, and whenever it jumps."""
        while True:
            began, offset = time.monotonic(), clock.now() - time.monotonic()
            await self._check_clock()
            while (steady := time.monotonic()) - began < SAVE_SECONDS:
                if abs(clock.now() - steady - offset) > SLACK_SECONDS:
                    break
                await asyncio.sleep(CHECK_SECONDS)

    async def _check_clock(self) -> None:
        last, now = await self._store.read(_ClockState.load), clock.now()
        state = (last or _ClockState(now)).after_seeing(now)
        was_ahead = last is None or max(last.trusted, last.doubted) > now + SLACK_SECONDS
        if was_ahead and now > EARLIEST:
            await self._scheduler.rewind(now + SLACK_SECONDS)
            with self._node.faults.isolate("correcting deadlines"):
                await self._store.write(partial(_rewind_deadlines, now), in_thread=True)
            if not state.doubted:  # If the clock is behind, this would make sessions look idle.
                with self._node.faults.isolate("correcting sessions' times"):
                    await self._store.write(partial(_rewind_sessions, now), in_thread=True)
            await last_restore.load(self._store, self._transactions)
            self._node.deadline_changed.set()
        await self._store.write(state.save)
        self._node.schedule_changed.set()


def _rewind_deadlines(now: float, tx: Tx) -> None:
    """Give each deadline its intended duration, counted from now.

    Every node notices the same jump. Their corrections agree, so they need no common lock.
    """
    future = Above(now + SLACK_SECONDS)
    for decision in tx.decisions.find(status="pending", created_at=future):
        ahead = decision.created_at - now
        tx.decisions.update(
            {"id": decision.id},
            created_at=now,
            remind_at=decision.remind_at and decision.remind_at - ahead,
            escalate_at=decision.escalate_at and decision.escalate_at - ahead,
            expires_at=decision.expires_at - ahead,
        )
    for token in tx.tokens.find(created_at=future):
        expires_at = token.expires_at and token.expires_at - (token.created_at - now)
        unrevoked = {"hash": token.hash, "expires_at": token.expires_at}
        tx.tokens.update(unrevoked, created_at=now, expires_at=expires_at)
    overlong = Above(now + pairing.REFUSED_SECONDS + SLACK_SECONDS)
    tx.pairings.update({"expires_at": overlong}, expires_at=now + pairing.OPEN_SECONDS)
    for rows in (tx.outbox, tx.overheard, tx.unanswered):
        rows.update({"created_at": future}, created_at=now)


def _rewind_sessions(now: float, tx: Tx) -> None:
    """Move sessions and runs to just before now, keeping their order."""
    future = Above(now + SLACK_SECONDS)
    for schedule in tx.schedules.find(status="active", created_at=future):
        rewind_single_time(tx, schedule, now)
    for session_id in tx.sessions.pluck("id", active_at=future):
        tx.sessions.lock(id=session_id)
        for field, where in (("created_at", {}), ("position", {"status": ACTIVE})):
            ids = tx.runs.pluck(
                "id",
                order=f"-{field}",
                limit=None,
                session_id=session_id,
                **where,
                **{field: future},
            )
            for number, run_id in enumerate(ids, 1):
                tx.runs.update({"id": run_id}, **{field: now - number * _STEP})
    ids = tx.sessions.pluck("id", order="-created_at", created_at=future)
    for number, session_id in enumerate(ids, 1):
        tx.sessions.update({"id": session_id}, created_at=now - number * _STEP)
    tx.sessions.update({"active_at": future}, active_at=now)
