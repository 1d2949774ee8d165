"""Receive Telegram's updates by webhook."""

import hmac
from functools import partial
from typing import NoReturn
from urllib.parse import unquote

import orjson

from sayso.channels import webhook
from sayso.channels.event_order import EventRelay
from sayso.channels.port import ChannelError, Misconfigured, Receiver
from sayso.channels.telegram.api import Api, BadRequest
from sayso.channels.telegram.parser import MessageParser
from sayso.channels.telegram.updates import KINDS, ClickHandler, pass_on
from sayso.runtime.core import clock
from sayso.runtime.core.values import Json


def is_ours(url: str, channel: str) -> bool:
    return unquote(url).endswith(webhook.path(channel))


def delivery_error(info: Json) -> str | None:
    """The current delivery error. `getWebhookInfo` also reports errors that are over."""
    if info.get("pending_update_count") and "last_error_message" in info:
        return (
            f"Telegram cannot deliver to {info['url']}: {info['last_error_message']} "
            f"({info['pending_update_count']} waiting)"
        )
    return None


class TelegramWebhook(webhook.Webhook):
    def __init__(self, api: Api, token: str, url: str) -> None:
        super().__init__()
        self._api, self._url = api, url
        # Derive the secret from the token, so that it needs no setting and survives a restart.
        self._secret = hmac.digest(token.strip().encode(), b"sayso webhook", "sha256").hex()
        self._gap_ended = self._stored_at = 0.0

    def refusal(self, headers: webhook.Headers, body: bytes) -> str | None:
        given = headers.get("x-telegram-bot-api-secret-token", "").encode(errors="replace")
        if hmac.compare_digest(given, self._secret.encode()):
            return None
        return "The secret token is not the one that Sayso gave to Telegram."

    async def run(
        self, parser: MessageParser, receiver: Receiver, on_click: ClickHandler
    ) -> NoReturn:
        relay, self._gap_ended = EventRelay(receiver), clock.now()
        with self.opened(partial(self._handle_update, parser, relay, on_click)):
            await self._register()
            receiver.connected()
            await relay.run(partial(webhook.watch, self._check))

    async def _register(self) -> None:
        try:  # Use one connection, because Telegram does not keep the order across several.
            await self._api.call(
                "setWebhook",
                url=self._url,
                secret_token=self._secret,
                max_connections=1,
                allowed_updates=KINDS,
            )
        except BadRequest as error:
            raise Misconfigured(
                f"{error}. It needs [server] public_url to be a public https address "
                "on port 443, 80, 88 or 8443"
            ) from None

    async def _check(self) -> None:
        asked_at = clock.now()
        info = await self._api.call("getWebhookInfo")
        if info["url"] != self._url:
            raise ChannelError("another program changed this Telegram bot's webhook: stop it")
        if self._stored_at < min(asked_at, info.get("last_error_date", asked_at)):
            self.report(delivery_error(info))

    async def _handle_update(
        self,
        parser: MessageParser,
        relay: EventRelay,
        on_click: ClickHandler,
        _: webhook.Headers,
        body: bytes,
    ) -> webhook.Reply:
        update = orjson.loads(body)
        if not isinstance(update["update_id"], int):
            raise TypeError("not an update")
        if self.trouble:
            self._gap_ended = clock.now()
        try:
            await pass_on([update], parser, relay.receiver, on_click, before=self._gap_ended)
        except Exception as error:
            relay.fail(error)
            return 503, ""
        self._stored_at = clock.now()
        self.report(None)
        return 200, ""
