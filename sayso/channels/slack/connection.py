"""Receive Slack's events, commands and clicks, by Socket Mode or by webhook.

Each is stored first and acknowledged afterwards.
"""

import asyncio
import re
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

import orjson
from slack_bolt.async_app import AsyncAck, AsyncApp, AsyncBoltRequest
from slack_bolt.authorization import AuthorizeResult
from slack_sdk.signature import Clock, SignatureVerifier
from slack_sdk.socket_mode.async_client import AsyncBaseSocketModeClient
from slack_sdk.socket_mode.request import SocketModeRequest
from slack_sdk.socket_mode.response import SocketModeResponse

from sayso.channels import webhook
from sayso.channels.caches import BoundedCache
from sayso.channels.event_order import EventRelay
from sayso.channels.markup import Part
from sayso.channels.port import ChannelError, Click, FilledForm, FormResult, Incoming, Receiver
from sayso.channels.slack import forms
from sayso.channels.slack.api import Api, sdk_log
from sayso.channels.slack.blocks import NO_PREVIEWS, content
from sayso.channels.slack.command_responder import CommandResponder
from sayso.channels.slack.parser import MessageParser, is_direct
from sayso.channels.slack.socket_client import SocketClient
from sayso.runtime.core import clock
from sayso.runtime.core.values import Json

CONNECT_SECONDS = 10
CHECK_SECONDS = 0.25  # How often to check the socket. The SDK has no callback for a lost one.
FORM_SECONDS = 2  # A submitted form must be acknowledged within three seconds.
ANY = re.compile(".*")


class _Clock(Clock):
    def now(self) -> float:
        return clock.now()


class SlackWebhook(webhook.Webhook):
    def __init__(self, signing_secret: str) -> None:
        super().__init__()
        self._verifier = SignatureVerifier(signing_secret, _Clock())

    def refusal(self, headers: webhook.Headers, body: bytes) -> str | None:
        stamp = headers.get("x-slack-request-timestamp", "")[:20]
        if self._verifier.is_valid(body, stamp, headers.get("x-slack-signature")):
            return None
        return "The signature does not fit `signing_secret`, or its time is over 5 minutes off."


async def _dispatch_http(app: AsyncApp, headers: webhook.Headers, body: bytes) -> webhook.Reply:
    request = AsyncBoltRequest(body=body.decode(), headers=dict(headers))
    # Slack hangs up after three seconds. The shield keeps the event's place in the order.
    response = await asyncio.shield(app.async_dispatch(request))
    if response.status == 404:  # No listener matches, and an error would make Slack send it again.
        return 200, ""
    return response.status, response.body


class SlackConnection:
    """One call of the channel's `listen`. It ends as soon as an event may have been missed."""

    def __init__(
        self,
        api: Api,
        parser: MessageParser,
        receiver: Receiver,
        direct: BoundedCache[str],
        responder: CommandResponder,
    ) -> None:
        self._api = api
        self._responder = responder
        self._parser = parser
        self._relay = EventRelay(receiver)
        self._direct = direct
        self._started_at = clock.now()
        self._notices: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """Receive events by Socket Mode."""
        # Get the first URL here, because the SDK would retry a wrong token for ever.
        url = (await self._api.call("apps.connections.open"))["url"]
        app, socket = self._app(), SocketClient(self._api, url)
        socket.socket_mode_request_listeners.append(partial(self._on_request, app))
        try:
            await socket.use_proxy(self._api.proxy)
            await self._relay.run(partial(self._hold, socket))
        finally:
            # If this were cancelled, the socket would stay open and Slack would keep using it.
            await asyncio.shield(socket.close())  # type: ignore[no-untyped-call]
            await asyncio.gather(*self._notices)

    async def serve(self, hook: webhook.Webhook) -> None:
        """Receive events by webhook."""
        check = partial(self._api.call, "auth.test")
        await check()
        try:
            with hook.opened(partial(_dispatch_http, self._app())):
                self._relay.receiver.connected()
                await self._relay.run(partial(webhook.watch, check))
        finally:
            await asyncio.gather(*self._notices)

    async def _hold(self, socket: SocketClient) -> None:
        """Open the socket, and raise `ChannelError` when it is lost."""
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                await socket.connect()  # type: ignore[no-untyped-call]
            self._relay.receiver.connected()
            while True:
                await asyncio.sleep(CHECK_SECONDS)
                async with asyncio.timeout(CONNECT_SECONDS), socket.switching:
                    if not await socket.is_connected():
                        raise ChannelError("the connection to Slack was lost")
        except TimeoutError:
            failure = socket.proxy_failure or ChannelError("Slack's socket could not be opened")
            raise failure from None

    def _app(self) -> AsyncApp:
        async def authorize() -> AuthorizeResult:
            # Bolt would repeat `auth.test` for the first events, and they would lose their order.
            return AuthorizeResult(enterprise_id=None, team_id=self._parser.identity["team_id"])

        async def leave_to_listen() -> None:
            """Bolt withholds the acknowledgement, and the relay reports the error."""

        app = AsyncApp(
            name="slack_bolt.app",  # Bolt sets the level of the logger that has this name.
            client=self._api.client,
            authorize=authorize,
            logger=sdk_log,
            process_before_response=True,  # Acknowledge only when the listener has returned.
            request_verification_enabled=False,  # `SlackWebhook` verifies. A socket needs no check.
            ignoring_self_events_enabled=False,  # The parser drops the messages of every bot.
            attaching_conversation_kwargs_enabled=False,
        )
        app.event(ANY)(self._on_event)  # Slack retries an event that has no listener.
        app.command(ANY)(self._on_command)
        app.action(ANY)(self._on_action)
        app.view_submission(ANY)(self._on_form)
        app.error(leave_to_listen)
        return app

    async def _on_request(
        self, app: AsyncApp, socket: AsyncBaseSocketModeClient, request: SocketModeRequest
    ) -> None:
        if request.type == "events_api":
            # Events bypass Bolt, whose routing takes a quarter of the time to acknowledge one.
            with suppress(Exception):  # The relay ends `listen` with it, and Slack retries.
                await self._on_event(request.payload.get("event", {}))
                await socket.send_socket_mode_response({"envelope_id": request.envelope_id})
            return
        response = await app.async_dispatch(
            AsyncBoltRequest(mode="socket_mode", body=request.payload)
        )
        if response.status == 200:
            payload = {"text": response.body} if response.body else None
            if response.body and request.payload.get("type") == "view_submission":
                payload = orjson.loads(response.body)
            await socket.send_socket_mode_response(SocketModeResponse(request.envelope_id, payload))

    async def _on_event(self, event: Json) -> None:
        if event.get("type") in ("message", "app_mention"):
            await self._relay.message(partial(self._translate, event))

    async def _translate(self, event: Json) -> Incoming | None:
        chat, subtype = event["channel"], event.get("subtype")
        backlog = float(event["ts"]) < self._started_at
        if subtype == "message_deleted":
            await self._on_deleted(chat, event["deleted_ts"], event.get("previous_message") or {})
        elif subtype != "message_changed":
            if is_direct(chat) and "user" in event:
                self._direct[event["user"]] = chat
            if not backlog:
                event = await self._parser.add_preview(chat, event)
            return await self._parser.message(chat, event, backlog=backlog)
        elif event["message"].get("subtype") == "tombstone":  # A deleted message that has replies.
            await self._on_deleted(
                chat, event["message"]["ts"], event.get("previous_message") or {}
            )
        else:
            return await self._parser.change(chat, event, backlog=backlog)
        return None

    async def _on_deleted(self, chat: str, ts: str, earlier: Json) -> None:
        if earlier.get("bot_id"):
            return
        if is_direct(chat):
            people = (user for user, direct in self._direct.items() if direct == chat)
            chat = earlier.get("user") or next(people, chat)
        await self._relay.receiver.deleted(chat, ts)

    async def _on_command(self, ack: AsyncAck, command: Json) -> None:
        refusal = ""

        async def translate() -> Incoming | None:
            nonlocal refusal
            incoming = await self._parser.command(command)
            refusal = await self._responder.admit(incoming, command.get("response_url", ""))
            return None if refusal else incoming

        await self._relay.message(translate)
        await ack(refusal)

    async def _on_action(self, ack: AsyncAck, body: Json, action: Json) -> None:
        user = body["user"]["id"]
        open_form = partial(forms.show, self._api, body.get("trigger_id", ""))
        click = Click(user, await self._parser.name(user), action.get("value", ""), open_form)
        line = await self._relay.click(click)
        await ack()
        if not line:
            return
        # The acknowledgement of a click cannot carry text, and must not wait for another call.
        self._after_acknowledging(self._show_to_clicker(body, line))

    async def _on_form(self, ack: AsyncAck, body: Json, view: Json) -> None:
        """Acknowledge a form with its result. If that is slow, keep the form open for it."""

        async def submit() -> FormResult:
            user = body["user"]["id"]
            name = await self._parser.name(user)
            filled = FilledForm(user, name, view["private_metadata"], forms.texts_in(view))
            return await self._relay.submit(filled)

        submitted = asyncio.create_task(submit(), name="slack form")
        await asyncio.wait([submitted], timeout=FORM_SECONDS)
        if submitted.done():
            await ack(**forms.acknowledgement(view, submitted.result()))
        else:
            await ack(response_action="update", view=forms.waiting(view))
            self._after_acknowledging(forms.show_late_result(self._api, view, submitted))

    def _after_acknowledging(self, call: Coroutine[Any, Any, None]) -> None:
        notice = asyncio.create_task(call, name="slack notice")
        self._notices.add(notice)
        notice.add_done_callback(self._notices.discard)

    async def _show_to_clicker(self, click: Json, line: str) -> None:
        message = click.get("message", {})
        root = message.get("thread_ts")
        with suppress(Exception):  # The click counts even if this line is not shown.
            async with asyncio.timeout(3):
                await self._api.call(
                    "chat.postEphemeral",
                    channel=click["channel"]["id"],
                    user=click["user"]["id"],
                    thread_ts=root if root != message.get("ts") else None,
                    **NO_PREVIEWS,
                    **content(Part(line), (), links=False),
                )
