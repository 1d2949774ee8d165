"""The outbox as a channel's sender uses it: the next messages to send, and what became of them.

Messages enter the outbox through `UnitOfWork.post`.
"""

from collections.abc import Mapping

import orjson

from sayso.runtime.core.activity import BELOW_PROGRESS
from sayso.runtime.core.records import OutboxMessage, Run
from sayso.runtime.core.values import DEFAULT_TENANT, Address, new_id
from sayso.runtime.ports.store import Between, Tx, get_preference, put_preference
from sayso.runtime.unit_of_work import UnitOfWork

MAX_DEAD_LETTERS = 100  # For one chat. A fault that keeps coming back must not fill the disk.


def pending(tx: Tx, address: Address, limit: int) -> list[OutboxMessage]:
    """Return the next messages for a chat or thread, in the order of delivery."""
    return tx.outbox.find(order="id", limit=limit, lane=address.key, status="pending")


def first_pending_per_chat(tx: Tx, channel: str) -> list[OutboxMessage]:
    """Return the next message of each chat or thread that has any on this channel."""
    first: dict[str, OutboxMessage] = {}
    for message in tx.outbox.find(status="pending", order="id"):
        if message.address.channel == channel:
            first.setdefault(message.lane, message)
    return list(first.values())


def preview_message(tx: Tx, run: Run, slot: str) -> OutboxMessage:
    """Return the message in a run's slot, or a new, unstored message for the run's preview."""
    assert run.address
    found = tx.outbox.get(slot=slot)
    if found and found.buttons:  # The progress message has taken the slot since the run began.
        found = tx.outbox.get(slot=(slot := slot + BELOW_PROGRESS))
    return found or OutboxMessage(
        tenant=run.tenant,
        slot=slot,
        session_id=run.session_id,
        lane=run.address.key,
        address=run.address,
        text="",
        status="standing",
        created_at=run.created_at,
    )


def record_sent_parts(message: OutboxMessage, work: UnitOfWork) -> None:
    """Store `message.shown`, the platform's ids for the parts that have been sent.

    The row is found by its slot, since a newer text may have replaced it during the send. If its
    group has moved to a new id meanwhile, the ids mean nothing there and are not stored.
    """
    rows = work.tx.outbox
    while not rows.update({"slot": message.slot, "lane": message.lane}, shown=message.shown):
        address_keys = rows.pluck("lane", slot=message.slot)
        if message.lane in address_keys:
            continue  # The row was replaced while the update waited for its lock.
        if not (message.id or address_keys):  # It is a preview that has no row yet.
            rows.add(message)
        return


def is_sending_card(tx: Tx, address: Address) -> bool:
    """Return whether a chat or one of its threads has a card whose message has no known id yet."""
    chat = Address(address.channel, address.chat).key
    found = tx.outbox.find(status="pending", lane=Between(chat, chat + "\U0010ffff"), limit=50)
    return any(message.buttons and not message.shown for message in found)


def mark_delivered(message: OutboxMessage, work: UnitOfWork) -> None:
    """Delete a delivered message, unless it will be edited later or has just been replaced."""
    if message.buttons or message.lasting:
        work.tx.outbox.update({"id": message.id, "lane": message.lane}, status="standing")
    elif work.tx.outbox.delete(id=message.id):
        return
    record_sent_parts(message, work)


def dead_letter(message: OutboxMessage, reason: str, work: UnitOfWork) -> None:
    """Stop trying to send a message, and list it for an admin."""
    work.tx.outbox.update({"id": message.id}, status="dead", error=work.secrets.mask(reason))


def add_dead_letter(work: UnitOfWork, address: Address, text: str, reason: str) -> None:
    """List a failure among the undeliverable messages, where an admin sees it.

    The chat gets `text` if an admin chooses to send it. That text must quote nobody, because
    erasing a person would not find it.
    """
    if work.tx.outbox.count(status="dead", lane=address.key) >= MAX_DEAD_LETTERS:
        return
    message = OutboxMessage(
        tenant=DEFAULT_TENANT,
        slot=new_id(),
        session_id=None,
        lane=address.key,
        address=address,
        text=text,
        status="dead",
        error=work.secrets.mask(reason),
        created_at=work.now,
    )
    work.tx.outbox.add(message)


def unconfirmed_slots(tx: Tx, channel: str) -> tuple[float, dict[str, bool]] | None:
    """Return when the list of unconfirmed sends was saved, and the list, if one is stored."""
    if (value := get_preference(tx, _unconfirmed_name(channel))) is None:
        return None
    saved_at, slots = orjson.loads(value)
    return saved_at, slots


def save_unconfirmed_slots(work: UnitOfWork, channel: str, slots: Mapping[str, bool]) -> None:
    value = orjson.dumps([work.now, dict(slots)]).decode()
    put_preference(work.tx, _unconfirmed_name(channel), value)


def clear_unconfirmed_slots(work: UnitOfWork, channel: str) -> None:
    put_preference(work.tx, _unconfirmed_name(channel), None)


def _unconfirmed_name(channel: str) -> str:
    return f"channels/{channel}/doubts"
