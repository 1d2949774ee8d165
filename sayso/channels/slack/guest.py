"""Slash commands in a private channel or a group chat of which the bot is not a member.

The bot cannot post there. A command's `response_url` takes five messages in 30 minutes, which is
enough for its answer, but not for a run with its previews, cards and files.
"""

import asyncio
from contextlib import suppress

import aiohttp

from sayso.channels import commands
from sayso.channels.caches import Recent
from sayso.channels.port import ChannelError, Incoming, Undeliverable
from sayso.channels.proxy import connector
from sayso.channels.slack.api import CALL_SECONDS, Api, Refused
from sayso.channels.slack.files import is_slacks
from sayso.runtime.core.i18n import tr
from sayso.runtime.core.values import Json

NOT_A_MEMBER = ("channel_not_found", "not_in_channel")
RESPONSE = "response"  # Stands for the id of a message sent this way, which Slack does not give.
CHECK_SECONDS = 1  # Of the three in which a command must be acknowledged.


class Guest:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._urls: Recent[str] = Recent(256)  # Each chat's latest.

    async def admit(self, command: Incoming, response_url: str) -> str:
        """Note where to answer a command. Returns why it must not run, or "" if it may."""
        chat = command.address.chat
        if command.address.private:
            return ""
        if is_slacks(response_url, self._api.client.base_url):
            self._urls[chat] = response_url
        if commands.named(command) == "plan" and await self._is_closed(chat):
            return tr("I am not a member of this conversation. Invite me, then try again.")
        return ""

    async def _is_closed(self, chat: str) -> bool:
        with suppress(ChannelError, TimeoutError):  # If Slack does not say, assume that it is open.
            try:
                async with asyncio.timeout(CHECK_SECONDS):
                    await self._api.call("conversations.info", channel=chat)
            except Refused as refusal:
                return refusal.code in NOT_A_MEMBER
        return False

    async def respond(self, chat: str, fields: Json) -> bool:
        """Post a message as the answer to the chat's last command. False if there was none."""
        if (url := self._urls.get(chat)) is None:
            return False
        timeout = aiohttp.ClientTimeout(total=CALL_SECONDS)
        message = fields | {"response_type": "in_channel"}
        try:  # The address is its own permission, so no token goes with it.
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
