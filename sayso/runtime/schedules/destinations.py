"""Decides which named chats a person's schedules may deliver to."""

import re

from sayso.runtime.core.errors import Forbidden, Invalid
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.values import DEFAULT_TENANT, WEB, Address, Person
from sayso.runtime.people import identity
from sayso.runtime.ports.store import Between
from sayso.runtime.unit_of_work import UnitOfWork

RECENT_SESSIONS = 500  # How many of a chat's conversations are searched for the person's messages.
_NAME = re.compile(r"([\w-]{1,40}):([^\s/\0]{1,200})")


def resolve(work: UnitOfWork, person: Person, name: str) -> Address:
    """Return the address of `CHANNEL:CHAT_ID`. Raises `Refused` unless the person may post there.

    An admin may name any chat. Anyone else may name their own direct chat, or a chat in which they
    have written to the bot, which shows that the platform lets them post there.
    """
    channels = work.people.rosters if person.tenant == DEFAULT_TENANT else {}
    # The name is not trimmed, because the guard has judged it as it was written.
    if not (match := _NAME.fullmatch(name)) or match[1] not in channels:
        raise Invalid(
            Text(
                "Name a chat as CHANNEL:CHAT_ID, where CHANNEL is one of: {channels}.",
                channels=", ".join(channels) or "-",
            ),
            field="chat",
        )
    accounts = identity.accounts(work.tx, person.tenant, person.id)
    address = Address(match[1], match[2], private=match[0] in accounts)
    is_admin = check_access(work, person, address)
    if not (is_admin or address.private or _has_written_in(work, accounts, address)):
        raise Forbidden(
            Text(
                "{name} has not written to me in {chat}. Mention me there once, or ask an admin.",
                name=person.name,
                chat=match[0],
            ),
            field="chat",
        )
    return address


def check_access(work: UnitOfWork, person: Person, address: Address) -> bool:
    """Raise `Forbidden` if the settings bar the person from the chat. Returns if they are admin."""
    if person.channel == WEB and person.hosts:
        return True
    accounts = (
        each.partition(":") for each in identity.accounts(work.tx, person.tenant, person.id)
    )
    roles = {
        work.people.role(work.tx, channel, user)
        for channel, _, user in accounts
        if channel == address.channel
    }
    if not any(roles):
        raise Forbidden(
            Text(
                "{name} has no account with access to the channel {channel}. /link joins accounts.",
                name=person.name,
                channel=address.channel,
            ),
            field="chat",
        )
    if "admin" not in roles and work.people.chat_profile(address).posts_from == "nobody":
        chat = f"{address.channel}:{address.chat}"
        raise Forbidden(Text("The settings allow no posts to {chat}.", chat=chat), field="chat")
    return "admin" in roles


def _has_written_in(work: UnitOfWork, accounts: tuple[str, ...], address: Address) -> bool:
    in_chat = Between(address.key, address.key + "\U0010ffff")  # Includes its threads.
    ids = work.tx.sessions.pluck(
        "id",
        tenant=DEFAULT_TENANT,
        conversation=in_chat,
        order="-active_at",
        limit=RECENT_SESSIONS,
    )
    own = {"session_id": tuple(ids), "sender_id": accounts, "schedule_id": None}
    return bool(ids and work.tx.runs.count(**own))
