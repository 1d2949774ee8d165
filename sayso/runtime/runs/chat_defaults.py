"""What an admin has chosen for the new threads of a group chat, with a command such as `/agent`.

In Slack and Discord each mention opens a thread with a session of its own. A choice that was made
outside any thread therefore cannot be kept in a session.
"""

from dataclasses import dataclass

import orjson

from sayso.runtime.core.values import Address
from sayso.runtime.ports.store import Tx, get_preference, put_preference


@dataclass(frozen=True, slots=True)
class ChatDefaults:
    """None means that nothing was chosen, so the settings or the agent decide."""

    agent_id: int | None = None
    model: str | None = None
    workspace: str | None = None


def get(tx: Tx, address: Address) -> ChatDefaults:
    stored = None if address.private else get_preference(tx, _name(address))
    return ChatDefaults(**orjson.loads(stored)) if stored else ChatDefaults()


def lock(tx: Tx, address: Address) -> ChatDefaults:
    """Like `get`, for a job that goes on to change them."""
    tx.lock(_name(address))
    return get(tx, address)


def put(tx: Tx, address: Address, defaults: ChatDefaults) -> None:
    is_empty = defaults == ChatDefaults()
    put_preference(tx, _name(address), None if is_empty else orjson.dumps(defaults).decode())


def _name(address: Address) -> str:
    return f"channels/{address.channel}/chats/{address.chat}"
