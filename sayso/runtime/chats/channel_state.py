"""What an adapter stores for itself, such as its position or its keys. All of it is encrypted."""

from collections.abc import Iterable

from sayso.runtime.core.encryption import Cipher
from sayso.runtime.core.records import ChannelState
from sayso.runtime.core.values import DEFAULT_TENANT
from sayso.runtime.ports.store import Tx


def rows_of(tx: Tx, channel: str) -> list[ChannelState]:
    return tx.channel_state.find(channel=channel)


def decrypt(rows: Iterable[ChannelState], cipher: Cipher) -> dict[str, str]:
    return {row.name: cipher.decrypt(row.value) for row in rows}


def put(tx: Tx, cipher: Cipher, channel: str, name: str, value: str, user: str | None) -> None:
    row = ChannelState(
        tenant=DEFAULT_TENANT,
        channel=channel,
        name=name,
        value=cipher.encrypt(value),
        person_id=user and f"{channel}:{user}",
    )
    tx.channel_state.put(row)


def delete(tx: Tx, channel: str, name: str) -> None:
    tx.channel_state.delete(channel=channel, name=name)
