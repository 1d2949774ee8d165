"""Look up the names and members of Slack channels."""

from sayso.channels.port import Undeliverable
from sayso.channels.slack import chat_discovery
from sayso.channels.slack.api import LARGEST_PAGE, Api


async def name(api: Api, chat: str) -> str | None:
    found = (await api.call("conversations.info", channel=chat))["channel"]
    if found.get("is_im") or found["id"] != chat:
        raise Undeliverable("that is not a channel's id")
    if found.get("is_archived"):
        raise Undeliverable("the channel is archived")
    if not found.get("is_member", True):
        raise Undeliverable("the bot is not in the channel")
    return f"#{found['name']}" if "name" in found else None


async def names(api: Api) -> dict[str, str]:
    listed, _ = await chat_discovery.conversations(api)
    return {chat["id"]: f"#{chat['name']}" for chat in listed if "name" in chat}


async def has_member(api: Api, chat: str, user: str) -> bool:
    listing = api.paginate("conversations.members", "members", channel=chat, limit=LARGEST_PAGE)
    return user in [str(member) async for member in listing]
