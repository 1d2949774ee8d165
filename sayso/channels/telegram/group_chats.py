"""Look up a Telegram group, and who may write in it."""

import re

from sayso.channels.port import Undeliverable
from sayso.channels.telegram.api import Api, BadRequest
from sayso.runtime.core.values import Json


async def find(api: Api, chat: str) -> Json:
    # Telegram also accepts a person's id, and a group's @name, which no setting or rule matches.
    if not re.fullmatch(r"-[1-9][0-9]*", chat):
        raise Undeliverable("a group's id is a negative number")
    found: Json = await api.call("getChat", chat_id=chat)
    return found


async def may_write(api: Api, chat: str, user: str) -> bool:
    group = await find(api, chat)
    try:
        member = await api.call("getChatMember", chat_id=chat, user_id=user)
    except BadRequest:  # Telegram does not know them there.
        return False
    if member["status"] in ("creator", "administrator"):
        return group["type"] != "channel" or member.get("can_post_messages", True) is True
    if group["type"] == "channel" or not group.get("permissions", {}).get("can_send_messages", 1):
        return False
    if member["status"] == "restricted":
        return bool(member["is_member"] and member["can_send_messages"])
    return bool(member["status"] == "member")
