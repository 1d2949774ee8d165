"""Cursors: how far each chat and thread has been read, on platforms that must be caught up."""

from sayso.runtime.core.records import ChatCursor
from sayso.runtime.core.values import DEFAULT_TENANT, Address
from sayso.runtime.ports.store import Below, Tx, get_preference, put_preference


def new(address: Address, message_id: str, sent_at: float, *, own: bool) -> ChatCursor:
    """Return a cursor at a message, without storing it."""
    return ChatCursor(
        key=address.key,
        tenant=DEFAULT_TENANT,
        channel=address.channel,
        address=address,
        cursor=message_id,
        cursor_at=sent_at,
        own=own,
    )


def get(tx: Tx, address: Address) -> ChatCursor | None:
    return tx.places.get(key=address.key)


def of_channel(tx: Tx, channel: str) -> list[ChatCursor]:
    """Return a channel's cursors, with the most recently active first."""
    return tx.places.find(channel=channel, order="-cursor_at")


def is_own_thread(tx: Tx, address: Address) -> bool:
    """Return whether a message to the bot opened this thread. Such a thread needs no mentions."""
    cursor = get(tx, address)
    return cursor is not None and cursor.own


def add(tx: Tx, cursor: ChatCursor) -> None:
    tx.places.add(cursor)


def advance(tx: Tx, address: Address, message_id: str, sent_at: float) -> None:
    """Move a cursor to a message, unless the cursor is already at that time or later."""
    earlier = {"key": address.key, "cursor_at": Below(sent_at)}
    tx.places.update(earlier, cursor=message_id, cursor_at=sent_at)


def delete(tx: Tx, address: Address) -> None:
    tx.places.delete(key=address.key)


def received_until(tx: Tx, channel: str) -> float | None:
    """Return the time up to which the channel has received every message, in all of its chats."""
    value = get_preference(tx, _received_until_name(channel))
    return float(value) if value else None


def set_received_until(tx: Tx, channel: str, time: float) -> None:
    put_preference(tx, _received_until_name(channel), str(time))


def _received_until_name(channel: str) -> str:
    return f"channels/{channel}/heard"
