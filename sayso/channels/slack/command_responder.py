"""Answer slash commands in a private channel or group chat of which the bot is not a member.

The bot cannot post there. A command's `response_url` accepts five messages in 30 minutes, which is
enough for the command's answer, but not for a run with its previews, cards and files.
"""

import asyncio
from contextlib import suppress

import aiohttp

from sayso.channels import commands
from sayso.channels.caches import BoundedCache
from sayso.channels.port import ChannelError, Incoming, Undeliverable
from sayso.channels.proxy import connector
from sayso.channels.slack.api import CALL_SECONDS, Api, SlackRefused
from sayso.channels.slack.files import is_slacks
from sayso.runtime.core.i18n import tr
from sayso.runtime.core.values import Json

NOT_A_MEMBER = ("channel_not_found", "not_in_channel")
RESPONSE = "response"  # A placeholder id, because Slack gives such a message no id.
RUN_COMMANDS = ("plan", "diff", "undo", "apply")  # Their answers may need edits, cards or files.
CHECK_SECONDS = 1  # A command must be acknowledged within three seconds.


class CommandResponder:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._urls: BoundedCache[str] = BoundedCache(256)  # The latest response URL of each chat.

    async def admit(self, command: Incoming, response_url: str) -> str:
        """Remember where to answer a command. Returns why it must not run, or "" if it may run."""
        chat = command.address.chat
        if command.address.private:
            return ""
        if is_slacks(response_url, self._api.client.base_url):
            self._urls[chat] = response_url
        if commands.command_name(command) in RUN_COMMANDS and await self._is_closed(chat):
            return tr("I am not a member of this conversation. Invite me, then try again.")
        return ""

    async def _is_closed(self, chat: str) -> bool:
        with suppress(ChannelError, TimeoutError):  # If Slack does not say, assume that it is open.
            try:
                async with asyncio.timeout(CHECK_SECONDS):
                    await self._api.call("conversations.info", channel=chat)
            except SlackRefused as refusal:
                return refusal.code in NOT_A_MEMBER
        return False

    async def respond(self, chat: str, fields: Json) -> bool:
        """Post a message as the response to the chat's last command.

        Returns False if none is known.
        """
        if (url := self._urls.get(chat)) is None:
            return False
        timeout = aiohttp.ClientTimeout(total=CALL_SECONDS)
        message = fields | {"response_type": "in_channel"}
        try:  # The URL itself grants access, so no token is sent.
            async with (
                connector(self._api.proxy, url) as route,
                aiohttp.request(
                    "POST", url, json=message, timeout=timeout, connector=route
                ) as sent,
            ):
                if sent.status != 200:
                    kind = ChannelError if sent.status >= 500 else Undeliverable
                    raise kind(f"Slack refused the answer to a command: {sent.status}")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ChannelError(f"Slack could not be reached: {type(error).__name__}") from None
        return True
