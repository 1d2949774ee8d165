"""Translate discord.py's errors into channel errors."""

from collections.abc import Iterator
from contextlib import contextmanager

import aiohttp
import discord

from sayso.channels.port import (
    ChannelError,
    MessageGone,
    Misconfigured,
    RateLimited,
    Undeliverable,
)

UNKNOWN_CHANNEL = 10003
UNKNOWN_MEMBER = 10007
UNKNOWN_MESSAGE = 10008
UNKNOWN_USER = 10013
OPENING_TOO_FAST = 40003  # For opening direct chats. It comes as a 403, and states no wait.
HOLDS_NO_MESSAGES = 50008
THREAD_ARCHIVED = 50083

BAD_TOKEN = (
    "Discord refused the bot token: copy `token` (DISCORD_BOT_TOKEN) "
    "from the Bot page of the developer portal"
)


class DiscordRefused(Undeliverable):
    """Discord refused a call for good. `code` is Discord's error code."""

    def __init__(self, error: discord.HTTPException) -> None:
        super().__init__(f"Discord refused: {error.text} ({error.code})")
        self.code = error.code


class ContentWithheld(ChannelError):
    """The application may not ask for the Message Content intent."""


@contextmanager
def translate_errors() -> Iterator[None]:
    try:
        yield
    except discord.LoginFailure:
        raise Misconfigured(BAD_TOKEN) from None
    except discord.RateLimited as error:
        raise RateLimited(error.retry_after) from None
    except discord.HTTPException as error:
        raise _from_response(error) from None
    except discord.ConnectionClosed as error:
        raise _from_close(error.code) from None
    except (discord.DiscordException, aiohttp.ClientError, OSError, ValueError) as error:
        # Name only the error's type, because some messages quote the request's headers.
        raise ChannelError(f"Discord could not be reached: {type(error).__name__}") from None


def _from_response(error: discord.HTTPException) -> ChannelError:
    if error.status == 401:
        return Misconfigured(BAD_TOKEN)
    if error.status == 429:  # The library gave up waiting, or our IP address is blocked.
        headers = error.response.headers
        return RateLimited(float(headers.get("Retry-After", 5)), everywhere="Via" not in headers)
    if error.status >= 500 or (error.code == 0 and error.status != 403):
        return ChannelError(f"Discord failed with status {error.status}")
    if error.code == OPENING_TOO_FAST:
        return RateLimited(60)
    if error.code == UNKNOWN_MESSAGE:
        return MessageGone("Discord no longer has the message")
    return DiscordRefused(error)


def _from_close(code: int) -> ChannelError:
    if code == 4004:
        return Misconfigured(BAD_TOKEN)
    if code == 4014:
        return ContentWithheld("Discord refused the intents that were asked for")
    return ChannelError(f"Discord closed the connection with code {code}")
