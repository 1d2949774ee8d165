"""Overwrites deleted text in SQLite's files, soon after it is deleted.

Writes wait while the database file is rewritten, so a slow rewrite is done less often. That one is
due is stored, so that a restart does not forget it.
"""

import asyncio
import time

from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.faults import Faults
from sayso.runtime.core.tasks import wait_for_event
from sayso.runtime.core.values import DEFAULT_TENANT, new_id
from sayso.runtime.ports.store import Store, Tx, get_preference, put_preference

NAME = "overwriting deleted text"
RETRY_SECONDS, MAX_PAUSE_SECONDS = 3600, 86_400
QUICK_REWRITE_SECONDS = 0.5
# The next rewrite waits this many times as long as the last one took.
QUICK_PAUSE_FACTOR, SLOW_PAUSE_FACTOR = 20, 10_000


def mark_due(tx: Tx) -> None:
    """Record that text has been deleted. Call `Overwriter.wake` after the commit."""
    put_preference(tx, NAME, new_id())


class Overwriter:
    def __init__(self, store: Store, faults: Faults) -> None:
        self._store, self._faults = store, faults
        self._woken, self._next_rewrite_at = asyncio.Event(), 0.0

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        while True:
            self._woken.clear()
            mark = await self._store.read(lambda tx: get_preference(tx, NAME))
            await wait_for_event(self._woken, await self._overwrite(mark) if mark else None)

    async def _overwrite(self, mark: str) -> float | None:
        """Empty the log and, if it is time, rewrite the file. Returns any wait for a next try."""
        began = time.monotonic()
        rewrite = began >= self._next_rewrite_at
        try:
            await self._store.purge(rewrite=rewrite)
        except StoreUnavailable as error:
            self._faults.report(NAME, error, RETRY_SECONDS)
            return RETRY_SECONDS
        self._faults.clear(NAME)
        if not rewrite:
            return self._next_rewrite_at - began
        took = time.monotonic() - began
        factor = SLOW_PAUSE_FACTOR if took > QUICK_REWRITE_SECONDS else QUICK_PAUSE_FACTOR
        self._next_rewrite_at = began + min(took * factor, MAX_PAUSE_SECONDS)
        # A deletion that came meanwhile has left another mark, which stays.
        done = {"tenant": DEFAULT_TENANT, "name": NAME, "value": mark}
        await self._store.write(lambda tx: tx.preferences.delete(**done))
        return None
