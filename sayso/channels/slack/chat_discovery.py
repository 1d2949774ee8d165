"""Find the Slack conversations that may have had messages while the gateway was down."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from sayso.channels.slack.api import LARGEST_PAGE, Api, SlackRefused
from sayso.runtime.core.values import Address, Json

log = logging.getLogger(__name__)

# Slack refuses the whole listing if the app lacks the scope for one of the types asked for.
LISTING_SCOPES = {
    "im:read": "im",
    "mpim:read": "mpim",
    "groups:read": "private_channel",
    "channels:read": "public_channel",
}


async def conversations(api: Api) -> tuple[list[Json], set[str]]:
    """Return the bot's conversations, and the conversation types that it may not list."""
    held = LISTING_SCOPES.keys() if api.scopes is None else api.scopes
    types = [kind for scope, kind in LISTING_SCOPES.items() if scope in held]
    query: Json = {"types": ",".join(types), "exclude_archived": True, "limit": LARGEST_PAGE}
    found: list[Json] = []
    try:
        if types:
            found = [
                chat async for chat in api.paginate("users.conversations", "channels", **query)
            ]
    except SlackRefused:
        types = []
    if missing := [scope for scope, kind in LISTING_SCOPES.items() if kind not in types]:
        log.warning(
            "Slack does not list all of the bot's chats, so a first message that was sent while "
            "Sayso was down may go unanswered. Add %s to the app's scopes, and reinstall it.",
            ", ".join(missing),
        )
    return found, set(LISTING_SCOPES.values()) - set(types)


async def activity(
    api: Api, conversation: str, chat: Address, since: float, threads: Sequence[Address]
) -> list[Address]:
    """Return the chat and those of its threads that have had messages since a given time.

    History leaves out replies, but each thread's root gives the time of its latest reply.
    """
    page = await api.call("conversations.history", channel=conversation, limit=LARGEST_PAGE)
    messages = page["messages"]  # Newest first.
    found = [chat] if any(_written_at(message) > since for message in messages) else []
    roots = [m["ts"] for m in messages if float(m.get("latest_reply", 0)) > since]
    found += [replace(chat, thread=root) for root in reversed(roots)]
    if messages and page.get("has_more"):
        found += [
            thread for thread in threads if float(thread.thread or 0) < float(messages[-1]["ts"])
        ]
    return found


def _written_at(message: Json) -> float:
    return 0 if message.get("bot_id") else float(message.get("edited", message).get("ts", 0))
