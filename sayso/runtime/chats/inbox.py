"""The inbox: which chat messages have been handled, and which chat events still wait.

Each handled message has an idempotency key, which makes a redelivery harmless and names the run
that the message started, if any. A message can have two more keys. The key that ends in `/edited`
holds the time of its latest handled edit. The key that ends in `/piece` says that the message was
one of several that were joined into one turn, and names that turn's run.
"""

from collections.abc import Sequence
from dataclasses import replace

from sayso.runtime.core.records import DeferredEvent, IdempotencyKey, Run
from sayso.runtime.core.values import DEFAULT_TENANT, Address
from sayso.runtime.ports.store import Tx
from sayso.runtime.runs import edits
from sayso.runtime.runs.submissions import chat_message_key
from sayso.runtime.unit_of_work import UnitOfWork


def has_seen(tx: Tx, address: Address, message_id: str) -> bool:
    return bool(tx.inbox.count(key=chat_message_key(address, message_id)))


def mark_seen(work: UnitOfWork, address: Address, message_id: str) -> bool:
    """Record a message that starts no run. Return False if the message was seen before."""
    return work.record_first_delivery(chat_message_key(address, message_id))


def has_run(tx: Tx, address: Address, message_id: str) -> bool:
    """Return whether the message, alone or joined with others, became part of a run."""
    keys = (chat_message_key(address, message_id), _piece_key(address, message_id))
    return any(row.run_id for row in tx.inbox.find(key=keys))


def unanswered_run(work: UnitOfWork, address: Address, message_id: str) -> Run | None:
    """Return the run that depends on a message, unless that run has completed."""
    row = work.tx.inbox.get(key=_piece_key(address, message_id))
    row = row or work.tx.inbox.get(key=chat_message_key(address, message_id))
    return edits.unanswered_run(work, address, message_id, row.run_id) if row else None


def run_of_comment(work: UnitOfWork, address: Address, comment_id: str) -> Run | None:
    """Return the unanswered run that a comment started, if a forward may still be added to it."""
    row = work.tx.inbox.get(key=chat_message_key(address, comment_id))
    if row is None or not row.run_id:
        return None
    run = edits.unanswered_run(work, address, comment_id, row.run_id)
    # A run that already shows a card is left unchanged for its approvers to decide.
    return run if run and run.client_message_id == comment_id and not run.decision_id else None


def delete_message(work: UnitOfWork, address: Address, message_id: str) -> None:
    """Stop the run of a message that was deleted in its chat, and forget any overheard copy."""
    if run := unanswered_run(work, address, message_id):
        edits.withdraw(work, run, edits.DELETED)
    mark_seen(work, address, message_id)  # The platform may still redeliver the message itself.
    work.tx.overheard.delete(key=chat_message_key(address, message_id))


def last_edit_time(tx: Tx, address: Address, message_id: str) -> float | None:
    row = tx.inbox.get(key=_edit_key(address, message_id))
    return row.created_at if row else None


def record_edit(tx: Tx, address: Address, message_id: str, edited_at: float) -> None:
    key = _edit_key(address, message_id)
    tx.inbox.put(IdempotencyKey(key=key, tenant=DEFAULT_TENANT, run_id=None, created_at=edited_at))


def _edit_key(address: Address, message_id: str) -> str:
    return f"{chat_message_key(address, message_id)}/edited"


def is_piece(tx: Tx, address: Address, message_id: str) -> bool:
    """Return whether the message was joined with others, and so cannot be edited by itself."""
    return tx.inbox.get(key=_piece_key(address, message_id)) is not None


def record_pieces(
    work: UnitOfWork,
    address: Address,
    message_id: str,
    piece_ids: Sequence[str],
    *,
    editable_id: str | None,
) -> None:
    """Mark the pieces of a joined message as seen, and point them at that message's run.

    The piece with `editable_id` is only marked as seen, so it can be edited like any message.
    """
    joined = work.tx.inbox.get(key=chat_message_key(address, message_id))
    for piece_id in piece_ids:
        mark_seen(work, address, piece_id)
        key = _piece_key(address, piece_id)
        if joined and piece_id != editable_id and not work.tx.inbox.count(key=key):
            work.tx.inbox.add(replace(joined, key=key))


def _piece_key(address: Address, message_id: str) -> str:
    return f"{chat_message_key(address, message_id)}/piece"


def defer_event(tx: Tx, channel: str, chat: str, *, user: str | None, event: str) -> None:
    """Store an event to be handled later. Erasing `user`, the event's author, deletes it."""
    person_id = user and f"{channel}:{user}"
    row = DeferredEvent(
        tenant=DEFAULT_TENANT, channel=channel, chat=chat, person_id=person_id, event=event
    )
    tx.deferred_events.add(row)


def chats_with_deferred_events(tx: Tx, channel: str) -> list[str]:
    return tx.deferred_events.distinct("chat", channel=channel)


def oldest_deferred_event(tx: Tx, channel: str, chat: str) -> DeferredEvent | None:
    rows = tx.deferred_events.find(channel=channel, chat=chat, order="id", limit=1)
    return rows[0] if rows else None


def lock_deferred_event(tx: Tx, event: DeferredEvent) -> bool:
    """Return False if the event is gone, which happens when its author is erased."""
    return tx.deferred_events.lock(id=event.id) is not None


def delete_deferred_event(tx: Tx, event: DeferredEvent) -> None:
    tx.deferred_events.delete(id=event.id)
