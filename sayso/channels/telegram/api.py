"""Calls to the Bot API through aiogram, with its errors turned into the port's."""

from functools import cache, cached_property, partial
from typing import Any

import aiohttp
import orjson
from aiogram import Bot, exceptions
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import PRODUCTION, TelegramAPIServer
from aiogram.methods import Response, TelegramMethod
from aiogram.types import InputFile
from aiogram.utils.token import TokenValidationError

from sayso.channels.caches import Waits
from sayso.channels.port import (
    ChannelError,
    Misconfigured,
    Moved,
    RateLimited,
    Undeliverable,
    Unreachable,
)
from sayso.channels.proxy import connector

CALL_SECONDS = 20
CONNECTIONS = 512  # aiogram's 100 would queue sends, and the next poll, behind each other.
BAD_TOKEN = "Telegram refused the bot token: copy `token` (TELEGRAM_BOT_TOKEN) from @BotFather"


class BadRequest(Undeliverable):
    """Telegram tells its refusals apart only by their wording, which the caller must read."""

    def says(self, *phrases: str) -> bool:
        return any(phrase in str(self).lower() for phrase in phrases)


class Contested(ChannelError):
    """Another poller ended our poll."""


@cache
def _method(name: str) -> type[TelegramMethod[Any]]:
    """An aiogram method that answers in plain JSON.

    The stock ones parse each answer into models that we would barely read. Those are built on
    first use, which stalls the loop, and one field of an unexpected shape fails a whole poll.
    """

    class Method(TelegramMethod[Any]):
        __returning__ = Any
        __api_method__ = name
        # pydantic would forget this class at each collection, and build it anew for the next call.
        __answer__ = Response[Any]

    return Method


class Api:
    def __init__(self, token: str, base: str | None, proxy: str | None) -> None:
        self.proxy = proxy
        self.token = token.strip()
        self._server = TelegramAPIServer.from_base(base) if base else PRODUCTION
        self._waits = Waits()

    @cached_property
    def _bot(self) -> Bot:
        session = AiohttpSession(api=self._server, limit=CONNECTIONS)
        # aiogram's own `proxy` knows no NO_PROXY, and would check certificates differently.
        vars(session)["_connector_type"] = partial(connector, self.proxy, self._server.base)
        return Bot(self.token, session)

    async def call(self, method: str, *, seconds: int = CALL_SECONDS, **fields: Any) -> Any:
        # aiogram passes strings on untouched, and walks anything else in Python.
        form: dict[str, Any] = {
            key: value if isinstance(value, str | InputFile) else orjson.dumps(value).decode()
            for key, value in fields.items()
            if value is not None
        }
        with self._waits.obeyed(form.get("chat_id", method)):  # A forum's topics share one limit.
            try:
                return await self._bot(_method(method)(**form), seconds)
            except TokenValidationError:
                raise Misconfigured(BAD_TOKEN) from None
            except (exceptions.AiogramError, UnicodeDecodeError) as error:
                raise self._translate(error) from None  # The cause may quote the token's URL.

    def file_url(self, path: str) -> str:
        """It holds the token."""
        return self._server.file_url(self.token, path)

    def _translate(self, error: Exception) -> ChannelError:
        if not isinstance(error, exceptions.TelegramAPIError):
            return ChannelError("Telegram's answer could not be read")
        text = "Telegram: " + error.message.replace(self.token.partition(":")[2], "***")
        match error:
            case exceptions.TelegramRetryAfter():
                return RateLimited(error.retry_after)
            case exceptions.TelegramMigrateToChat():
                return Moved(str(error.migrate_to_chat_id))
            case exceptions.TelegramUnauthorizedError() | exceptions.TelegramNotFound():
                return Misconfigured(BAD_TOKEN)
            case exceptions.TelegramConflictError() if "webhook" in text.lower():
                return Misconfigured(
                    "this Telegram bot has a webhook, so it cannot be polled: "
                    "remove it with the Bot API's deleteWebhook, or use another bot"
                )
            case exceptions.TelegramConflictError():
                return Contested(
                    "another program is polling this Telegram bot: stop it, or use another bot"
                )
            case exceptions.TelegramBadRequest():
                return BadRequest(text)
            case exceptions.TelegramForbiddenError() | exceptions.TelegramEntityTooLarge():
                return Undeliverable(text)
        if isinstance(error.__cause__, aiohttp.ClientConnectorError):
            return Unreachable(text)
        return ChannelError(text)

    async def close(self) -> None:
        if "_bot" in vars(self):
            await self._bot.session.close()
