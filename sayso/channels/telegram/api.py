"""Call Telegram's Bot API through aiogram, and translate aiogram's errors into channel errors."""

import ssl
from functools import cache, cached_property
from typing import Any

import aiohttp
import certifi
import orjson
from aiogram import Bot, exceptions
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import PRODUCTION, TelegramAPIServer
from aiogram.methods import Response, TelegramMethod
from aiogram.types import InputFile
from aiogram.utils.token import TokenValidationError

from sayso.channels.caches import RateLimits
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
CONNECTIONS = 512  # aiogram's default of 100 would make sends and the next poll queue up.
DNS_CACHE_SECONDS = 3600  # As in aiogram's own session.
BAD_TOKEN = "Telegram refused the bot token: copy `token` (TELEGRAM_BOT_TOKEN) from @BotFather"


class BadRequest(Undeliverable):
    """Telegram refused a request. Only the wording of the message tells the reasons apart."""

    def says(self, *phrases: str) -> bool:
        return any(phrase in str(self).lower() for phrase in phrases)


class PollConflict(ChannelError):
    """Another program is polling the same bot, which ended our poll."""


@cache
def _method(name: str) -> type[TelegramMethod[Any]]:
    """An aiogram method class whose result is plain JSON.

    aiogram's own classes parse each result into models that we would barely read. Those models are
    built on first use, which stalls the event loop, and one unexpected field fails a whole poll.
    """

    class Method(TelegramMethod[Any]):
        __returning__ = Any
        __api_method__ = name
        # Keep a reference, or pydantic would rebuild this class after each garbage collection.
        __answer__ = Response[Any]

    return Method


class _Session(AiohttpSession):
    """An aiogram session whose connections follow the channel's `proxy` setting.

    aiogram's own `proxy` argument ignores NO_PROXY, and checks certificates differently.
    """

    def __init__(self, server: TelegramAPIServer, proxy_setting: str | None) -> None:
        super().__init__(api=server)
        self._proxy_setting = proxy_setting
        self._http: aiohttp.ClientSession | None = None

    async def create_session(self) -> aiohttp.ClientSession:
        if self._http is None or self._http.closed:
            options: dict[str, Any] = {"limit": CONNECTIONS, "ttl_dns_cache": DNS_CACHE_SECONDS}
            if self.api.base.lower().startswith("https"):  # Trust the certificates aiogram trusts.
                options["ssl"] = ssl.create_default_context(cafile=certifi.where())
            route = connector(self._proxy_setting, self.api.base, **options)
            self._http = aiohttp.ClientSession(connector=route)
        return self._http

    async def close(self) -> None:
        if self._http is not None:
            await self._http.close()


class Api:
    """One bot's Bot API client. It remembers rate limits, and connects on the first call."""

    def __init__(self, token: str, base: str | None, proxy: str | None) -> None:
        self.proxy = proxy
        self.token = token.strip()
        self._server = TelegramAPIServer.from_base(base) if base else PRODUCTION
        self._waits = RateLimits()

    @cached_property
    def _bot(self) -> Bot:
        return Bot(self.token, _Session(self._server, self.proxy))

    async def call(self, method: str, *, seconds: int = CALL_SECONDS, **fields: Any) -> Any:
        # aiogram passes strings on unchanged, but walks any other value slowly in Python.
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
                raise self._translate(error) from None  # The cause may quote a URL with the token.

    def file_url(self, path: str) -> str:
        """A file's download URL, which contains the bot token."""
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
                return PollConflict(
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
        if "_bot" in vars(self):  # The cached property has been used.
            await self._bot.session.close()
