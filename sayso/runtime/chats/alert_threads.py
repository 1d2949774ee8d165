"""Moves an alert's conversation into its thread, once the platform has posted the alert."""

from sayso.runtime.chats import cursors, outbox
from sayso.runtime.core.records import OutboxMessage
from sayso.runtime.core.values import Address
from sayso.runtime.runs import deliveries, sessions
from sayso.runtime.unit_of_work import UnitOfWork


def is_opening(message: OutboxMessage) -> bool:
    return message.slot.startswith(deliveries.OPENING_SLOT)


def mark_opened(
    message: OutboxMessage, thread: Address | None, work: UnitOfWork, *, needs_cursor: bool
) -> None:
    """Record that an opening message was delivered, and let its run begin.

    `thread` is None if the chat has no threads. The run then answers in the chat itself.
    """
    session = work.lock_session_if_exists(message.session_id or "")
    outbox.mark_delivered(message, work)
    if session is None:
        return
    if thread:
        work.tx.runs.update({"session_id": session.id}, address=thread)
        # With the thread's key, people's replies there continue this conversation.
        if sessions.of_conversation(work, session.tenant, thread.key) is None:
            session.conversation = thread.key
        if needs_cursor and cursors.get(work.tx, thread) is None:
            root = message.shown[0].message_id
            cursors.add(work.tx, cursors.new(thread, root, message.created_at, own=True))
    work.wake(session.id)
