"""An admin's view of the outbox: list unsent messages, and retry or discard them."""

from sayso.runtime.core.errors import Forbidden, NotFound
from sayso.runtime.core.records import OutboxMessage
from sayso.runtime.core.values import Json, Person
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.unit_of_work import UnitOfWork


def unsent(tx: Tx, by: Person, after: int, limit: int) -> list[OutboxMessage]:
    """List the pending and dead-lettered messages whose id is above `after`."""
    where = _scope(by) | {"status": ("pending", "dead"), "id": Above(after)}
    return tx.outbox.find(order="id", limit=limit, **where)


def dead_letters(tx: Tx, by: Person, after: int, limit: int) -> list[OutboxMessage]:
    """List the dead-lettered messages whose id is above `after`."""
    return tx.outbox.find(status="dead", id=Above(after), order="id", limit=limit, **_scope(by))


def count_pending(tx: Tx, by: Person) -> int:
    return tx.outbox.count(status="pending", **_scope(by))


def retry(work: UnitOfWork, by: Person, message_id: int) -> None:
    """Queue a dead-lettered message again. The new message replaces it, since they share a slot."""
    if (message := work.tx.outbox.lock(id=message_id, status="dead", **_scope(by))) is None:
        raise NotFound("No such message is set aside.")
    work.post(
        message.address,
        message.text,
        slot=message.slot,
        buttons=message.buttons,
        file=message.file,
        session_id=message.session_id,
        card=True,  # Any text that imitated a card was already made safe when it was first queued.
    )


def discard(work: UnitOfWork, by: Person, message_id: int) -> None:
    if not work.tx.outbox.delete(id=message_id, **_scope(by)):
        raise NotFound("There is no such message.")


def _scope(by: Person) -> Json:
    """Check that the person is an admin, and return the condition for their tenant's messages."""
    if by.role != "admin":
        raise Forbidden("Only an admin can see the outbox.")
    return {"tenant": by.tenant}
