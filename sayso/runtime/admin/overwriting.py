"""Overwrites deleted text in SQLite's files, soon after it is deleted.

Writes wait while the database file is rewritten, and any member can delete a conversation. So a
large file is rewritten at a quiet time, and a slow rewrite is done less often. The database records
that a rewrite is due, so that a restart does not forget it.
"""

import asyncio
import time

from sayso.runtime.core import clock
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.faults import Faults
from sayso.runtime.core.states import ACTIVE
from sayso.runtime.core.tasks import wait_for_event
from sayso.runtime.core.values import DEFAULT_TENANT, new_id
from sayso.runtime.ports.store import Store, Tx, get_preference, put_preference

NAME = "overwriting deleted text"
RETRY_SECONDS, MAX_PAUSE_SECONDS = 3600, 86_400
QUICK_REWRITE_SECONDS = 0.5
LARGE_BYTES, QUIET_SECONDS = 100 * 2**20, 600
# The next rewrite waits this many times as long as the last one took.
QUICK_PAUSE_FACTOR, SLOW_PAUSE_FACTOR = 20, 10_000


def mark_due(tx: Tx) -> None:
    """Record that text has been deleted. Call `Overwriter.wake` after the commit."""
    put_preference(tx, NAME, new_id())


class Overwriter:
    def __init__(self, store: Store, faults: Faults) -> None:
        self._store, self._faults = store, faults
        self._woken, self._next_rewrite_at = asyncio.Event(), 0.0
        self._due_since: float | None = None

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        while True:
            self._woken.clear()
            mark = await self._store.read(lambda tx: get_preference(tx, NAME))
            try:
                wait = await self._overwrite(mark) if mark else None
            except StoreUnavailable as error:
                self._faults.report(NAME, error, RETRY_SECONDS)
                await asyncio.sleep(RETRY_SECONDS)  # Even a try that fails holds up writes.
                continue
            self._faults.clear(NAME)
            await wait_for_event(self._woken, wait)

    async def _overwrite(self, mark: str) -> float | None:
        """Empty the log and, if it is time, rewrite the file. Returns any wait for a next try."""
        self._due_since = self._due_since or time.monotonic()
        await self._store.purge(rewrite=False)
        began = time.monotonic()
        if began < self._next_rewrite_at:
            return self._next_rewrite_at - began
        may_wait = (
            self._store.file_size > LARGE_BYTES and began < self._due_since + MAX_PAUSE_SECONDS
        )
        if may_wait and await self._store.read(_is_in_use):
            return QUIET_SECONDS
        await self._store.purge(rewrite=True)
        took = time.monotonic() - began
        factor = SLOW_PAUSE_FACTOR if took > QUICK_REWRITE_SECONDS else QUICK_PAUSE_FACTOR
        self._next_rewrite_at = began + min(took * factor, MAX_PAUSE_SECONDS)
        self._due_since = None
        # A deletion that came meanwhile has left another mark, which stays.
        done = {"tenant": DEFAULT_TENANT, "name": NAME, "value": mark}
        await self._store.write(lambda tx: tx.preferences.delete(**done))
        return None


def _is_in_use(tx: Tx) -> bool:
    """Whether a run is under way, or a message has come lately."""
    latest = max(tx.runs.pluck("created_at", order="-id", limit=1), default=0)
    return latest > clock.now() - QUIET_SECONDS or bool(tx.runs.pluck("id", status=ACTIVE, limit=1))
