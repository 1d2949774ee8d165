"""Deletes private copies that have not been used for long.

A copy that holds unapplied work is deleted only some time after its conversation has been warned.
"""

import asyncio
from functools import partial

from sayso.runtime.admin import clock_jumps
from sayso.runtime.admin.retention import CLEAN_UP_SECONDS
from sayso.runtime.approvals import cards
from sayso.runtime.core.faults import Faults
from sayso.runtime.core.i18n import Text, translate
from sayso.runtime.core.records import Run
from sayso.runtime.core.states import UNFINISHED
from sayso.runtime.core.values import iso_time
from sayso.runtime.core.workspaces import WorkArea
from sayso.runtime.ports.snapshots import StoredCopy
from sayso.runtime.ports.store import Store, Tx
from sayso.runtime.unit_of_work import Configuration, Transactions, UnitOfWork


class IdleCopies:
    def __init__(
        self, store: Store, transactions: Transactions, config: Configuration, faults: Faults
    ) -> None:
        self._store, self._transactions, self._faults = store, transactions, faults
        self._config = config

    @property
    def _retention(self) -> float | None:
        return self._config.limits.retention

    async def run(self) -> None:
        with self._faults.isolate("rolling back an interrupted change", CLEAN_UP_SECONDS):
            await self._config.snapshots.recover()
        while True:
            await self.clean_up()
            limits = [named.keep_idle for named in self._config.workspaces.named.values()]
            await asyncio.sleep(min(CLEAN_UP_SECONDS, self._retention or CLEAN_UP_SECONDS, *limits))

    async def clean_up(self) -> None:
        now = await self._store.read(clock_jumps.trusted_time)
        for copy in await self._config.snapshots.copies():
            with self._faults.isolate(f"deleting the copy {copy.area.key}", CLEAN_UP_SECONDS):
                await self._clean_up(copy, now)
        await self._config.snapshots.sweep()

    async def _clean_up(self, copy: StoredCopy, now: float) -> None:
        area = copy.area
        assert area.named
        limit = min(area.named.keep_idle, self._retention or area.named.keep_idle)
        if now - copy.used_at < limit or await self._store.read(partial(_is_in_use, area)):
            return
        if copy.warned_at is not None:
            if now - copy.warned_at < limit:
                return
            # Under retention the whole conversation is due, so any warning is enough.
            is_due = self._retention is not None and now - copy.used_at > self._retention
            if is_due or await self._store.read(partial(_was_warned_in_chat, area)):
                await self._config.snapshots.delete_copy(copy)
        elif await self._config.snapshots.has_work(area):
            await self._transactions.write(partial(_warn, area, now + limit))
            await self._config.snapshots.note_warning(area)
        else:
            await self._config.snapshots.delete_copy(copy)


def _is_in_use(area: WorkArea, tx: Tx) -> bool:
    sessions = tuple(tx.sessions.pluck("id", folder=area.conversation))
    return bool(sessions and tx.runs.count(session_id=sessions, status=UNFINISHED))


def _last_run(tx: Tx, area: WorkArea) -> Run | None:
    where = {"folder": area.conversation, "workspace": area.name, "parent_id": None}
    for session_id in tx.sessions.pluck("id", order="-active_at", limit=None, **where):
        if runs := tx.runs.find(session_id=session_id, order="-created_at", limit=1):
            return runs[0]
    return None


def _warn(area: WorkArea, deadline: float, work: UnitOfWork) -> None:
    """Warn the chat, and add the warning to the last run, where the console and the API show it."""
    if (found := _last_run(work.tx, area)) is None:
        return
    run = work.lock_run(found.id, found.session_id)
    text = Text(
        "This conversation's copy of {name} has work that was never applied. It may be deleted "
        "after {time}. To keep the work, ask me to apply it.",
        name=area.name,
        time=iso_time(deadline),
    )
    work.tx.runs.update({"id": run.id}, notices=(*run.notices, text))
    with work.language_of(run.address):
        message = f"⚠️ {cards.escape(translate(text))}"
    work.post(run.address, message, slot=_slot(area), session_id=run.session_id)


def _was_warned_in_chat(area: WorkArea, tx: Tx) -> bool:
    """Whether the warning reached a chat. A message leaves the outbox when it is delivered."""
    run = _last_run(tx, area)
    return bool(run and run.address and not tx.outbox.count(slot=_slot(area)))


def _slot(area: WorkArea) -> str:
    return f"idle-copy.{area.key}"
