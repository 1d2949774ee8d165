"""Updates by webhook."""

import hmac
from functools import partial
from typing import NoReturn
from urllib.parse import unquote

import orjson

from sayso.channels import webhook
from sayso.channels.event_order import Relay
from sayso.channels.port import ChannelError, Misconfigured, Receiver
from sayso.channels.telegram.api import Api, BadRequest
from sayso.channels.telegram.parser import Reader
from sayso.channels.telegram.updates import KINDS, Press, pass_on
from sayso.runtime.core import clock
from sayso.runtime.core.values import Json


def is_ours(url: str, channel: str) -> bool:
    return unquote(url).endswith(webhook.path(channel))


def failure(info: Json) -> str | None:
    """From `getWebhookInfo`, which goes on naming an error after it has passed."""
    if info.get("pending_update_count") and "last_error_message" in info:
        return (
            f"Telegram cannot deliver to {info['url']}: {info['last_error_message']} "
            f"({info['pending_update_count']} waiting)"
        )
    return None


class Hook(webhook.Webhook):
    def __init__(self, api: Api, token: str, url: str) -> None:
        super().__init__()
        self._api, self._url = api, url
        # Made from the token, so that it needs no setting and is the same after a restart.
        self._secret = hmac.digest(token.strip().encode(), b"sayso webhook", "sha256").hex()
        self._gap_ended = self._stored_at = 0.0

    def refusal(self, headers: webhook.Headers, body: bytes) -> str | None:
        given = headers.get("x-telegram-bot-api-secret-token", "").encode(errors="replace")
        if hmac.compare_digest(given, self._secret.encode()):
            return None
        return "The secret token is not the one that Sayso gave to Telegram."

    async def run(self, reader: Reader, receiver: Receiver, press: Press) -> NoReturn:
        relay, self._gap_ended = Relay(receiver), clock.now()
        with self.opened(partial(self._take, reader, relay, press)):
            await self._register()
            receiver.connected()
            await relay.run(partial(webhook.watch, self._check))

    async def _register(self) -> None:
        try:  # Over several connections, Telegram promises no order.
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
            self.report(failure(info))

    async def _take(
        self, reader: Reader, relay: Relay, press: Press, _: webhook.Headers, body: bytes
    ) -> webhook.Reply:
        update = orjson.loads(body)
        if not isinstance(update["update_id"], int):
            raise TypeError("not an update")
        if self.trouble:
            self._gap_ended = clock.now()
        try:
            await pass_on([update], reader, relay.receiver, press, before=self._gap_ended)
        except Exception as error:
            relay.fail(error)
            return 503, ""
        self._stored_at = clock.now()
        self.report(None)
        return 200, ""
