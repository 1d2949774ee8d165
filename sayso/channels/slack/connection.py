"""One spell of listening: every event is stored first, and acknowledged after."""

import asyncio
import re
from contextlib import suppress
from functools import partial

import aiohttp
from slack_bolt.adapter.socket_mode.aiohttp import AsyncSocketModeHandler
from slack_bolt.async_app import AsyncAck, AsyncApp
from slack_bolt.authorization import AuthorizeResult
from slack_sdk.socket_mode.aiohttp import SocketModeClient
from slack_sdk.socket_mode.request import SocketModeRequest

from sayso.channels import webhook
from sayso.channels.caches import Recent
from sayso.channels.event_order import Relay
from sayso.channels.markup import Part
from sayso.channels.port import ChannelError, Click, Incoming, Receiver
from sayso.channels.proxy import Tunnel, connector
from sayso.channels.slack.api import Api, sdk_log
from sayso.channels.slack.blocks import NO_PREVIEWS, content
from sayso.channels.slack.guest import Guest
from sayso.channels.slack.parser import Reader, is_direct
from sayso.channels.slack.webhook import dispatch
from sayso.runtime.core import clock
from sayso.runtime.core.values import Json

CONNECT_SECONDS = 10
CHECK_SECONDS = 0.25  # The SDK has no callback for a connection that was cut.
ANY = re.compile(".*")


class Connection:
    def __init__(
        self, api: Api, reader: Reader, receiver: Receiver, direct: Recent[str], guest: Guest
    ) -> None:
        self._api = api
        self._guest = guest
        self._reader = reader
        self._relay = Relay(receiver)
        self._direct = direct
        self._began = clock.now()
        self._notices: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        # Asked for here because the SDK would try a wrong token again for ever.
        url = (await self._api.call("apps.connections.open"))["url"]
        bolt = AsyncSocketModeHandler(self._app(), self._api.app_token)
        socket = bolt.client
        socket.socket_mode_request_listeners[:] = [partial(self._on_request, bolt)]
        socket.wss_uri = url
        # The SDK would take a proxy from the environment, whatever NO_PROXY and the settings say.
        socket.proxy, unused = None, socket.aiohttp_client_session
        # Slack does not keep what is said during a gap, so a gap has to end `listen`.
        socket.default_auto_reconnect_enabled = False
        try:
            await unused.close()
            route = connector(self._api.proxy, url)
            socket.aiohttp_client_session = aiohttp.ClientSession(connector=route)
            await self._relay.run(partial(self._hold, socket))
        finally:
            # Cut short, it would leave the socket open, and Slack would go on sending events to it.
            await asyncio.shield(socket.close())  # type: ignore[no-untyped-call]
            await asyncio.gather(*self._notices)

    async def serve(self, hook: webhook.Webhook) -> None:
        check = partial(self._api.call, "auth.test")
        await check()
        try:
            with hook.opened(partial(dispatch, self._app())):
                self._relay.receiver.connected()
                await self._relay.run(partial(webhook.watch, check))
        finally:
            await asyncio.gather(*self._notices)

    async def _hold(self, socket: SocketModeClient) -> None:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                await socket.connect()  # type: ignore[no-untyped-call]
            self._relay.receiver.connected()
            while True:
                await asyncio.sleep(CHECK_SECONDS)
                # The SDK holds this lock while it moves to a fresh socket at Slack's request.
                async with asyncio.timeout(CONNECT_SECONDS), socket.connect_operation_lock:
                    if not await socket.is_connected():
                        raise ChannelError("the connection to Slack was lost")
        except TimeoutError:
            route = socket.aiohttp_client_session.connector
            if isinstance(route, Tunnel) and route.failure:
                raise route.failure from None
            raise ChannelError("Slack's socket could not be opened") from None

    def _app(self) -> AsyncApp:
        async def authorize() -> AuthorizeResult:
            # Bolt would repeat `auth.test` for the first events, and they would lose their order.
            return AuthorizeResult(enterprise_id=None, team_id=self._reader.identity["team_id"])

        async def leave_to_listen() -> None:
            """Bolt withholds the acknowledgement, and the relay reports the error."""

        app = AsyncApp(
            name="slack_bolt.app",  # Bolt sets the level of the logger that has this name.
            client=self._api.client,
            authorize=authorize,
            logger=sdk_log,
            process_before_response=True,  # Acknowledge only when the listener has returned.
            request_verification_enabled=False,  # The hook does it, and a socket needs none.
            ignoring_self_events_enabled=False,  # The reader drops every bot's.
            attaching_conversation_kwargs_enabled=False,
        )
        app.event(ANY)(self._on_event)  # Slack retries an event that has no listener.
        app.command(ANY)(self._on_command)
        app.action(ANY)(self._on_action)
        app.error(leave_to_listen)
        return app

    async def _on_request(
        self, bolt: AsyncSocketModeHandler, _: object, request: SocketModeRequest
    ) -> None:
        """Events skip Bolt, whose routing takes a quarter of the time to acknowledge one."""
        if request.type != "events_api":
            await bolt.handle(bolt.client, request)
            return
        with suppress(Exception):  # The relay ends `listen` with it, and the event comes again.
            await self._on_event(request.payload.get("event", {}))
            await bolt.client.send_socket_mode_response({"envelope_id": request.envelope_id})

    async def _on_event(self, event: Json) -> None:
        if event.get("type") in ("message", "app_mention"):
            await self._relay.message(partial(self._translate, event))

    async def _translate(self, event: Json) -> Incoming | None:
        chat, subtype = event["channel"], event.get("subtype")
        backlog = float(event["ts"]) < self._began
        if subtype == "message_deleted":
            await self._deleted(chat, event["deleted_ts"], event.get("previous_message") or {})
        elif subtype != "message_changed":
            if is_direct(chat) and "user" in event:
                self._direct[event["user"]] = chat
            if not backlog:
                event = await self._reader.previewed(chat, event)
            return await self._reader.message(chat, event, backlog=backlog)
        elif event["message"].get("subtype") == "tombstone":  # A deleted message that has replies.
            await self._deleted(chat, event["message"]["ts"], event.get("previous_message") or {})
        else:
            return await self._reader.change(chat, event, backlog=backlog)
        return None

    async def _deleted(self, chat: str, ts: str, earlier: Json) -> None:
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
            incoming = await self._reader.command(command)
            refusal = await self._guest.admit(incoming, command.get("response_url", ""))
            return None if refusal else incoming

        await self._relay.message(translate)
        await ack(refusal)

    async def _on_action(self, ack: AsyncAck, body: Json, action: Json) -> None:
        user = body["user"]["id"]
        click = Click(user, await self._reader.name(user), action.get("value", ""))
        line = await self._relay.click(click)
        await ack()
        # The acknowledgement of a click cannot carry text, and must not wait for another call.
        notice = asyncio.create_task(self._tell(body, line), name="slack notice")
        self._notices.add(notice)
        notice.add_done_callback(self._notices.discard)

    async def _tell(self, click: Json, line: str) -> None:
        message = click.get("message", {})
        root = message.get("thread_ts")
        with suppress(Exception):  # The click counts, shown or not.
            async with asyncio.timeout(3):
                await self._api.call(
                    "chat.postEphemeral",
                    channel=click["channel"]["id"],
                    user=click["user"]["id"],
                    thread_ts=root if root != message.get("ts") else None,
                    **NO_PREVIEWS,
                    **content(Part(line), (), links=False),
                )
