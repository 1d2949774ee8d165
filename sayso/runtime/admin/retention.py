"""The hourly clean-up.

It deletes old idempotency keys and, if `[limits] retention` is set, idle sessions and their files.
It works in small transactions off the event loop, so chats continue meanwhile.
"""

import asyncio
import contextlib
import math
import time
from functools import partial
from typing import get_args

from sayso.runtime.admin import clock_jumps, overwriting
from sayso.runtime.audit import chain
from sayso.runtime.core import clock, folders
from sayso.runtime.core.errors import RowLocked
from sayso.runtime.core.faults import Faults
from sayso.runtime.core.records import OutboxMessage, Session
from sayso.runtime.core.states import UNFINISHED
from sayso.runtime.core.values import DEFAULT_TENANT, Json
from sayso.runtime.core.workspaces import ATTACHMENTS, COPIES, Discarded, SavedFile
from sayso.runtime.history import saved_files
from sayso.runtime.ports.services import Backups
from sayso.runtime.ports.store import Above, Below, Store, Tx
from sayso.runtime.unit_of_work import Configuration

CLEAN_UP_SECONDS = 3600
SESSIONS_AT_ONCE, ROWS_AT_ONCE = 20, 512
# Platforms redeliver for a day at most. A key holds no text, so keeping it longer is harmless.
IDEMPOTENCY_KEY_SECONDS = 30 * 86_400
OVERHEARD_SECONDS = 86_400
UNANSWERED_SECONDS = 7 * 86_400
DELIVERY_SECONDS = 7 * 86_400
_REASONS = get_args(Discarded)


class CleanUp:
    """Deletes expired data."""

    def __init__(
        self,
        store: Store,
        config: Configuration,
        backups: Backups | None,
        faults: Faults,
    ) -> None:
        self._store = store
        self._config = config
        self._backups = backups
        self._faults = faults
        self.overwriter = overwriting.Overwriter(store, faults)

    async def run(self) -> None:
        store = self._store
        next_search = 0.0
        while True:
            retention = self._config.limits.retention
            now = await store.read(clock_jumps.trusted_time)
            while any(keys := await store.read(partial(_expired_keys, now))):
                await store.write(partial(_delete_keys, keys), in_thread=True)
            await self._expire_personal_secrets(now)
            await self._expire_unanswered(now - min(retention or math.inf, UNANSWERED_SECONDS))
            await self._expire_deliveries(now)
            deleted = False
            if retention:
                deleted |= await self._expire_sessions(now - retention)
                deleted |= await self._expire_audit_text(now - retention)
                if time.monotonic() >= next_search:  # This scans every folder, so it runs daily.
                    next_search = time.monotonic() + 86_400
                    with self._faults.isolate("deleting leftover files", 86_400):
                        await self._delete_leftovers(now - retention)
                if self._backups:
                    with self._faults.isolate("deleting old backups", CLEAN_UP_SECONDS):
                        await asyncio.to_thread(self._backups.expire, now - retention)
            await self.remove_discarded()
            if deleted:
                await store.write(overwriting.mark_due)
                self.overwriter.wake()
            await asyncio.sleep(min(retention or CLEAN_UP_SECONDS, CLEAN_UP_SECONDS))

    async def remove_discarded(self, *, only: Discarded | None = None, folder: str = "") -> int:
        """Delete discarded files from the disk, and return how many there were.

        A file that cannot be deleted shows in the health report, and is tried again next time. With
        `only`, just the files that were discarded for that reason are deleted, perhaps just those
        of one session's `folder`, and a failure raises an error.
        """

        def page(after: str, tx: Tx) -> list[saved_files.Removal]:
            where: Json = {"discarded": only or _REASONS} | ({"folder": folder} if folder else {})
            files = tx.files.find(id=Above(after), order="id", limit=SESSIONS_AT_ONCE, **where)
            return [saved_files.removal(tx, file) for file in files]

        count, after = 0, ""
        while removals := await self._store.read(partial(page, after), in_thread=True):
            done, after = list[SavedFile](), removals[-1].file.id
            for removal in removals:
                if (name := removal.file.workspace) and name not in self._config.workspaces.named:
                    continue  # It is deleted when that workspace is back in the settings.
                report_faults = self._faults.isolate(
                    f"deleting the file {removal.file.id}", CLEAN_UP_SECONDS
                )
                with contextlib.nullcontext() if only else report_faults:
                    count += await asyncio.to_thread(
                        saved_files.remove, self._config.workspaces, removal
                    )
                    # A deleted session's folder is looked at again in the hourly clean-up. Another
                    # node's worker may write to it for a moment, or a schedule may still use it.
                    is_folder = (removal.file.kind, removal.file.discarded) == ("folder", "deleted")
                    if not (is_folder and (only or removal.in_use)):
                        done.append(removal.file)
            await self._store.write(partial(_forget_files, done))
        return count

    async def _expire_personal_secrets(self, now: float) -> None:
        """Delete old private messages, and what is left of sign-ins that nobody finished."""
        if await self._store.read(lambda tx: tx.personal_secrets.count(expires_at=Below(now))):
            await self._store.write(lambda tx: tx.personal_secrets.delete(expires_at=Below(now)))

    async def _expire_unanswered(self, cutoff: float) -> None:
        if await self._store.read(lambda tx: tx.unanswered.count(created_at=Below(cutoff))):
            await self._store.write(lambda tx: tx.unanswered.delete(created_at=Below(cutoff)))

    async def _expire_deliveries(self, now: float) -> None:
        old = Below(now - min(self._config.limits.retention or DELIVERY_SECONDS, DELIVERY_SECONDS))

        def page(tx: Tx) -> list[int]:
            return tx.deliveries.pluck("id", created_at=old, limit=ROWS_AT_ONCE)

        def delete(ids: list[int], tx: Tx) -> None:
            tx.deliveries.delete(id=tuple(ids))

        while ids := await self._store.read(page):
            await self._store.write(partial(delete, ids), in_thread=True)

    async def _expire_sessions(self, cutoff: float) -> bool:
        """Delete the sessions that have been idle since `cutoff`.

        Returns whether there were any.
        """

        def page(after: str, tx: Tx) -> list[str]:
            idle = {"id": Above(after), "active_at": Below(cutoff)}
            return tx.sessions.pluck("id", order="id", limit=SESSIONS_AT_ONCE, **idle)

        def job(session_id: str, tx: Tx) -> bool:
            session = tx.sessions.lock(id=session_id, active_at=Below(cutoff))
            if session is None or tx.runs.count(session_id=session_id, status=UNFINISHED):
                return False
            if self._has_copy(session):  # It may hold work, so its owner is warned first.
                return False
            delete_session(tx, session, "expired")
            return True

        async def expire(session_id: str) -> bool:
            report_faults = self._faults.isolate(
                f"deleting the session {session_id}", CLEAN_UP_SECONDS
            )
            # A locked session is left for the next clean-up.
            with contextlib.suppress(RowLocked), report_faults:
                return await self._store.write(partial(job, session_id), in_thread=True)
            return False

        deleted, after = False, ""
        while ids := await self._store.read(partial(page, after), in_thread=True):
            deleted, after = any(await asyncio.gather(*map(expire, ids))) or deleted, ids[-1]
        return deleted

    def _has_copy(self, session: Session) -> bool:
        if session.workspace is None:
            return False
        copies = self._config.workspaces.root / f"{session.folder}{COPIES}"
        return any(path.name != ATTACHMENTS for path in copies.glob("*/*"))

    async def _delete_leftovers(self, cutoff: float) -> None:
        # A minute's grace lets an upload's message be stored first.
        root, cutoff = self._config.workspaces.root, min(cutoff, clock.now() - 60)
        for parts in await self._store.read(
            partial(saved_files.leftovers, root, cutoff), in_thread=True
        ):
            await asyncio.to_thread(folders.remove, root, parts)

    async def _expire_audit_text(self, cutoff: float) -> bool:
        """Erase audit text from before `cutoff`. Returns whether there was any."""
        erased = False
        while await self._store.write(
            lambda tx: chain.erase_old(tx, DEFAULT_TENANT, cutoff), in_thread=True
        ):
            erased = True
        return erased


def delete_session(tx: Tx, session: Session, why: Discarded) -> None:
    """Delete a session with all its records. The caller must have locked it."""
    saved_files.discard_session(tx, session, why)
    for rows in (tx.entries, tx.events, tx.decisions, tx.runs, tx.grants, tx.deliveries):
        rows.delete(session_id=session.id)
    for message in tx.outbox.find(session_id=session.id):
        delete_post(tx, message)
    tx.sessions.delete(id=session.id)


def delete_post(tx: Tx, message: OutboxMessage) -> None:
    """Delete an outbox message. If it was about to edit a chat message, delete that message too."""
    if message.status == "pending" and message.shown:
        tx.outbox.update({"id": message.id}, text="", buttons=(), lasting=False, error=None)
    else:
        tx.outbox.delete(id=message.id)


def _forget_files(files: list[SavedFile], tx: Tx) -> None:
    tx.files.delete(id=tuple(file.id for file in files), discarded=_REASONS)


def _expired_keys(now: float, tx: Tx) -> list[list[str]]:
    """Return the keys of the inbox rows and overheard messages that are due for deletion."""
    return [
        rows.pluck("key", created_at=Below(now - age), limit=ROWS_AT_ONCE)
        for rows, age in ((tx.inbox, IDEMPOTENCY_KEY_SECONDS), (tx.overheard, OVERHEARD_SECONDS))
    ]


def _delete_keys(due: list[list[str]], tx: Tx) -> None:
    inbox, overheard = due
    tx.inbox.delete(key=tuple(inbox))
    tx.overheard.delete(key=tuple(overheard))
