"""Erases a person from the database, the workspaces, the knowledge index and the backups."""

import asyncio
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import orjson

from sayso.runtime.admin import pairing, retention
from sayso.runtime.admin.retention import CleanUp
from sayso.runtime.approvals import cards
from sayso.runtime.audit import chain
from sayso.runtime.core import folders
from sayso.runtime.core.errors import Conflict, Invalid, StoreUnavailable
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Edit, OutboxMessage, Run, Vote
from sayso.runtime.core.states import ENDED, UNFINISHED, Status
from sayso.runtime.core.values import Address, Json, Person
from sayso.runtime.core.workspaces import Workspaces
from sayso.runtime.history import saved_files
from sayso.runtime.people import groups, identity
from sayso.runtime.ports.knowledge import KnowledgeBases
from sayso.runtime.ports.services import Backups
from sayso.runtime.ports.store import Above, Between, Containing, Store, Tx
from sayso.runtime.runs import connections, decisions, deliveries, lifecycle, sessions, titles
from sayso.runtime.schedules import operations
from sayso.runtime.unit_of_work import Transactions, UnitOfWork, UsageCounters

BATCH = 20  # Sessions or runs per transaction, so that chats are not held up.


class Eraser:
    """Erases a person from a running gateway."""

    def __init__(
        self,
        store: Store,
        transactions: Transactions,
        clean_up: CleanUp,
        workspaces: Workspaces,
        knowledge: KnowledgeBases | None,
        backups: Backups | None,
    ) -> None:
        self._store = store
        self._transactions = transactions
        self._clean_up = clean_up
        self._workspaces = workspaces
        self._knowledge = knowledge
        self._backups = backups

    async def erase(self, by: Person, person_id: str) -> Counter[str]:
        """Remove an account's own sessions, its turns and votes elsewhere, and its audited text.

        It works in steps. If one fails, erasing the person again finishes the work.
        """
        channel, _, user = person_id.partition(":")
        if not (channel and user):
            raise Invalid("A person is CHANNEL:ID, as /whoami shows it.")
        tenant, counts = by.tenant, Counter[str]()
        while True:  # The person may keep sending messages meanwhile.
            stopped = await self._transactions.write(partial(_stop, tenant, person_id))
            deleted = await self._store.write(
                partial(_delete_turns, tenant, person_id), in_thread=True
            )
            counts += stopped + (deleted or Counter())
            if deleted is None:
                break
        counts += await self._store.write(
            partial(_delete_rest, tenant, person_id, by.id), in_thread=True
        )
        await self._transactions.write(
            lambda work: decisions.recount(work, tenant, erased=person_id)
        )
        try:
            root = self._workspaces.root
            counts["folders"] = await asyncio.to_thread(_remove_folders, root, tenant, person_id)
            counts["files"] = await self._clean_up.remove_discarded(only="erased")
            if self._knowledge:
                await self._knowledge.forget_deleted_files()
            await self._store.purge(rewrite=True)
            if self._backups:
                counts["backups"] = await asyncio.to_thread(self._backups.erase, by, person_id)
        except OSError as error:
            why = f"{error.filename or 'A file'}: {error.strerror}."
            raise Conflict(
                Text(
                    "The erasure is not complete. {why} Put that right, then erase again.", why=why
                )
            ) from None
        except StoreUnavailable as error:
            raise StoreUnavailable(f"The erasure is not complete. {error} Erase again.") from None
        return +counts


def erase_from_copy(tx: Tx, root: Path, tenant: str, person_id: str, by: str) -> None:
    """Erase a person from a backup, on which no engine runs. `root` holds its sessions' folders.

    The caller then deletes the knowledge documents that this marks as not `current`.
    """
    own: Json = {"tenant": tenant, "sender_id": person_id, "status": UNFINISHED}
    for run in tx.runs.find(**own):
        if run.reserved:
            counters = UsageCounters(tx)
            counters.change_reserved(tenant, run.reserved, -1)
            counters.flush()
    tx.runs.update(own, status=Status.CANCELLED)
    tx.pairings.delete(tenant=tenant, person_id=person_id)
    for schedule_id in tx.schedules.pluck("id", tenant=tenant, creator_id=person_id):
        tx.occurrences.delete(schedule_id=schedule_id)
        tx.schedules.delete(id=schedule_id)
    while _delete_turns(tenant, person_id, tx):
        pass
    for decision in tx.decisions.find(status="pending", votes=Containing(f'"{person_id}"')):
        kept = tuple(vote for vote in decision.votes if vote.person_id != person_id)
        tx.decisions.update({"id": decision.id}, votes=kept)
    _delete_rest(tenant, person_id, by, tx)
    _remove_folders(root, tenant, person_id)
    for file in tx.files.find(discarded="erased"):
        if file.workspace is None:  # A backup does not include named workspaces.
            saved_files.remove(Workspaces(root), saved_files.removal(tx, file))
        # If the file still exists, the knowledge base indexes it again.
        if file.kind == "attachment":
            indexed = {"name": Containing("/".join(file.path.split("/")[-2:])), "folder": Above("")}
            tx.documents.update(indexed, current=False)
            tx.documents.update({"digest": file.digest or None, "folder": Above("")}, current=False)
        tx.files.delete(id=file.id)


def _stop(tenant: str, person_id: str, work: UnitOfWork) -> Counter[str]:
    """Cancel the person's unfinished runs, and delete their pairing, connections and schedules."""
    pairing.withdraw(work, tenant, person_id)
    for run in work.tx.runs.find(tenant=tenant, sender_id=person_id, status=UNFINISHED):
        if (run := work.lock_run(run.id, run.session_id)).status in UNFINISHED:
            work.tx.deliveries.delete(run_id=run.id)  # Or the chat would be shown them now.
            lifecycle.cancel(work, run, "Stopped, as its data was erased.")
    connections.remove_all_of(work, tenant, person_id)
    return Counter(schedules=operations.remove_all_of(work, tenant, person_id))


def _delete_turns(tenant: str, person_id: str, tx: Tx) -> Counter[str] | None:
    """Delete a batch of the person's sessions, or else of their runs in shared sessions.

    Returns None when nothing is left.
    """
    counts = Counter[str]()
    tx.deferred_events.delete(tenant=tenant, person_id=person_id)
    ids = tx.sessions.pluck("id", tenant=tenant, owner=person_id, limit=BATCH)
    own = [session for session_id in ids if (session := tx.sessions.lock(id=session_id))]
    if tx.runs.count(tenant=tenant, sender_id=person_id, status=UNFINISHED):
        return counts  # A new run has just arrived, and must be stopped first.
    for session in own:
        counts.update(turns=tx.runs.count(session_id=session.id), sessions=1)
        retention.delete_session(tx, session, "erased")
    if not ids:
        for run in tx.runs.find(tenant=tenant, sender_id=person_id, status=ENDED, limit=BATCH):
            _delete_run(tx, run)
            counts["turns"] += 1
    return counts if counts or ids else None  # Retention may have deleted all of this batch.


def _delete_run(tx: Tx, run: Run) -> None:
    own = {"session_id": run.session_id, "run_id": run.id}
    if session := tx.sessions.lock(id=run.session_id):
        saved_files.discard_copies(tx, session, "erased", run.id)
        saved_files.discard_homes(tx, session, "erased")
        if session.created_at == run.created_at or titles.comes_from_run(session.title, run):
            tx.sessions.update({"id": session.id}, title="", named=False)
    requests = [request[: cards.SHORT_ID] for request in tx.decisions.distinct("id", **own)]
    for message in tx.outbox.find(session_id=run.session_id):
        if _is_about(message, run, requests):
            retention.delete_post(tx, message)
    # A branch marker holds no text, and other people's turns depend on it.
    tx.entries.delete(kind=("message", "aside", "summary", "note"), **own)
    # A summary may repeat their words.
    tx.entries.delete(session_id=run.session_id, kind="compaction")
    tx.events.delete(seq=Above(run.after_event), **own)
    tx.decisions.delete(**own)
    tx.runs.delete(id=run.id)


def _is_about(message: OutboxMessage, run: Run, requests: list[str]) -> bool:
    """Whether a message is the run's answer, card or file, or a notice that may quote one."""
    if message.file:
        return message.file in run.files
    if message.slot.startswith((run.id, *requests)):
        return True
    if run.schedule_id and message.text.startswith(deliveries.MARKS):
        return True
    about_a_file = bool(run.attachments) and message.text.startswith("⚠️")
    return "." not in message.slot and (
        about_a_file or any(request in message.text for request in requests)
    )


def _delete_rest(tenant: str, person_id: str, by: str, tx: Tx) -> Counter[str]:
    counts, (channel, _, user) = Counter[str](), person_id.partition(":")
    identity.lock_membership(tx, tenant)
    identity.lock_as_subject(tx, tenant, person_id)
    for decision in tx.decisions.find(tenant=tenant, votes=Containing(f'"{person_id}"')):
        if own := [vote for vote in decision.votes if vote.person_id == person_id]:
            counts["votes"] += 1
            if decision.status != "pending":
                kept = [vote for vote in decision.votes if vote not in own]
                kept.append(Vote("erased", "someone erased", decision.votes[-1].choice))
                tx.decisions.update({"id": decision.id}, votes=tuple(kept))
                # A card shows the reason.
                for message in tx.outbox.find(slot=cards.slots(decision)):
                    retention.delete_post(tx, message)
    _remove_editors_name(tx, tenant, person_id)
    direct = Address(channel, user, private=True)
    in_direct = Between(direct.key, direct.key + "\U0010ffff")  # Includes its threads.
    for cursor in tx.places.find(tenant=tenant, key=in_direct):
        if replace(cursor.address, thread=None) == direct:
            tx.places.delete(key=cursor.key)
    for message in tx.outbox.find(tenant=tenant, lane=in_direct, session_id=None):
        retention.delete_post(tx, message)
    tx.members.delete(tenant=tenant, channel=channel, user=user, role=("member", "admin"))
    tx.members.update({"tenant": tenant, "channel": channel, "user": user}, erased=True)
    groups.forget_person(tx, tenant, person_id)
    tx.spending.delete(tenant=tenant, holder=person_id)
    tx.grants.delete(tenant=tenant, given_by=person_id)
    for rows in (tx.tokens, tx.accounts, tx.grants, tx.overheard, tx.personal_secrets):
        rows.delete(tenant=tenant, person_id=person_id)
    tx.deliveries.delete(tenant=tenant, person_id=person_id)
    tx.channel_state.delete(tenant=tenant, person_id=person_id)
    tx.files.update({"tenant": tenant, "person_id": person_id}, discarded="erased")
    counts["facts"] = tx.facts.delete(tenant=tenant, person_id=person_id)
    counts["facts"] += tx.facts.delete(tenant=tenant, added_by=person_id)
    tx.unanswered.delete(tenant=tenant, person_id=person_id)
    tx.sessions.update({"tenant": tenant, "owner": None, "started_by": person_id}, started_by=None)
    identity.record_erasure(tx, tenant)
    chain.erase_person(tx, tenant, person_id, by)
    return counts


def _remove_editors_name(tx: Tx, tenant: str, person_id: str) -> None:
    """Remove the person's name from the calls that they edited.

    Their id stays, as it does in the audit log, so that they still cannot approve their own edit.
    """

    def unnamed(edit: Edit | None) -> Edit | None:
        if edit is None:
            return None
        editors = (
            replace(p, name="someone erased") if p.id == person_id else p for p in edit.editors
        )
        return replace(edit, editors=tuple(editors))

    user = Containing(f'"user":{orjson.dumps(person_id.partition(":")[2]).decode()}')
    for found in tx.decisions.find(tenant=tenant, edit=user):
        if unnamed(found.edit) == found.edit:
            continue
        waiting = found.child or found
        for session_id in (found.session_id, waiting.session_id):
            tx.sessions.lock(id=session_id)
        tx.decisions.update({"id": found.id}, edit=unnamed(found.edit))
        if (run := tx.runs.get(id=waiting.run_id)) and (checkpoint := run.checkpoint):
            journal = tuple(replace(step, edit=unnamed(step.edit)) for step in checkpoint.journal)
            tx.runs.update({"id": run.id}, checkpoint=replace(checkpoint, journal=journal))
        if found.status != "pending":  # An open card is written again when it is settled.
            for message in tx.outbox.find(slot=cards.slots(found)):
                retention.delete_post(tx, message)


def _remove_folders(root: Path, tenant: str, person_id: str) -> int:
    """Delete the person's folders, and count them. A folder and its siblings count as one."""
    own = list(root.glob(sessions.folder_prefix(tenant, person_id) + "*"))
    return len({path.stem for path in own if folders.remove(root, (path.name,))})
