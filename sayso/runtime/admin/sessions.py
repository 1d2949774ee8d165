"""Renames, archives and deletes sessions, for their owners and for admins."""

import asyncio
import contextlib
from functools import partial

from sayso.runtime.admin import overwriting, retention
from sayso.runtime.admin.retention import CleanUp
from sayso.runtime.audit import chain
from sayso.runtime.core.errors import Conflict, Invalid, NotFound
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Session
from sayso.runtime.core.states import UNFINISHED
from sayso.runtime.core.values import Person
from sayso.runtime.node import processes as local_processes
from sayso.runtime.node.local import LocalNode
from sayso.runtime.people.identity import can_see_session
from sayso.runtime.ports.knowledge import KnowledgeBases
from sayso.runtime.ports.search import index_title_again
from sayso.runtime.ports.store import Store, Tx
from sayso.runtime.runs import lifecycle, processes, titles
from sayso.runtime.unit_of_work import Transactions, UnitOfWork

WORKER_SECONDS = 10  # How long a deletion waits for a stopped run to leave its folder.


def lock(work: UnitOfWork, by: Person, session_id: str) -> Session:
    """Lock a session that this person can see, and so may change."""
    if not can_see_session(by, session := work.lock_session(session_id)):
        raise NotFound("There is no such session.")
    return session


def update(
    work: UnitOfWork,
    by: Person,
    session_id: str,
    *,
    title: str | None = None,
    archived: bool | None = None,
) -> Session:
    """Set a session's title, or whether it is archived. None leaves that value as it is."""
    session = lock(work, by, session_id)
    if title is not None:
        title = titles.cleaned(title)
        if not 0 < len(title) <= titles.MAX_LENGTH:
            raise Invalid(
                Text("A title has 1 to {limit} characters.", limit=titles.MAX_LENGTH), field="title"
            )
        session.title, session.named = work.secrets.mask(title), True
        index_title_again(work.tx, session)
    if archived is not None:
        session.archived = archived
    return session


class Deleter:
    """Deletes a session from a running gateway, with its sub-agents' sessions and its files."""

    def __init__(
        self,
        store: Store,
        transactions: Transactions,
        node: LocalNode,
        clean_up: CleanUp,
        knowledge: KnowledgeBases | None,
    ) -> None:
        self._store, self._transactions, self._node = store, transactions, node
        self._clean_up, self._knowledge = clean_up, knowledge
        self._under_way: set[asyncio.Task[None]] = set()

    async def delete(self, by: Person, session_id: str) -> None:
        """Stop the session's work, and delete it. This finishes even if the caller leaves."""
        self._under_way.add(task := asyncio.create_task(self._delete(by, session_id)))
        task.add_done_callback(self._under_way.discard)
        await asyncio.shield(task)

    async def _delete(self, by: Person, session_id: str) -> None:
        while True:  # A message may arrive between the two transactions.
            family = await self._transactions.write(partial(_stop, by, session_id))
            await self._wait_until_stopped({session.id for session in family})
            if await self._store.write(partial(_delete_rows, by, session_id), in_thread=True):
                break
        self._clean_up.overwriter.wake()
        for session in family:
            self._node.hub.close_session(session.id)
        try:
            await self._clean_up.remove_discarded(only="deleted", folder=family[0].folder)
        except OSError as error:
            raise Conflict(
                Text(
                    "The conversation is deleted, but not all of its files: {why}. "
                    "Sayso tries again every hour.",
                    why=error.strerror,
                )
            ) from None
        if self._knowledge and family[0].workspace:  # It may have indexed an attachment.
            await self._knowledge.forget_deleted_files()

    async def _wait_until_stopped(self, ids: set[str]) -> None:
        """Wait for this node's workers and commands, which could otherwise write files again."""
        running = [p for p in self._node.processes.running.values() if p.session_id in ids]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(WORKER_SECONDS):
                await local_processes.stop(running, processes.STOPPED)
                await self._node.dispatcher.wait_for_workers(ids)


def _stop(by: Person, session_id: str, work: UnitOfWork) -> list[Session]:
    """Cancel the unfinished runs, which withdraws their cards. Returns the sessions to delete."""
    if (session := lock(work, by, session_id)).parent_id:
        raise Conflict("This is a sub-agent's session. Delete the conversation that it belongs to.")
    family = _family(work.tx, session)
    for session in map(work.lock_session, (member.id for member in family)):
        for record in session.processes:
            processes.close(work, session, record.id, None)
        for run_id in work.tx.runs.pluck("id", session_id=session.id, status=UNFINISHED):
            if (run := work.lock_run(run_id, session.id)).status in UNFINISHED:
                work.tx.deliveries.delete(run_id=run.id)  # Or the chat would be shown them now.
                lifecycle.cancel(work, run, "Stopped, as its conversation was deleted.")
    return family


def _delete_rows(by: Person, session_id: str, tx: Tx) -> bool:
    """Delete the sessions, unless a new run must be stopped first."""
    if (session := tx.sessions.lock(id=session_id)) is None:
        raise NotFound("There is no such session.")
    ids = tuple(member.id for member in _family(tx, session))
    family = [member for member_id in ids if (member := tx.sessions.lock(id=member_id))]
    if tx.runs.count(session_id=ids, status=UNFINISHED):
        return False
    for member in family:
        retention.delete_session(tx, member, "deleted")
    facts = {"session": session.id, "owner": session.owner, "turns": session.turns}
    chain.append(tx, session.tenant, "session_deleted", by.id, facts)
    overwriting.mark_due(tx)
    return True


def _family(tx: Tx, session: Session) -> list[Session]:
    """Return the session, and those of its sub-agents at any depth. They all share its folder."""
    family, candidates = [session], tx.sessions.find(folder=session.folder)
    for member in family:  # The list grows on the way.
        family += [other for other in candidates if other.parent_id == member.id]
    return family
