"""People on a real Synapse. Each uses matrix-nio in the ordinary way, without Sayso's code.

Their clients run in a thread of their own, because the contract asks what people see without
awaiting. The bot reaches Synapse through a proxy that can cut or repeat an answer.
"""

import asyncio
import io
import itertools
import json
import re
import threading
import time
from contextlib import suppress

import aiohttp
import nio
from aiohttp import web
from nio.crypto import decrypt_attachment
from nio.store import SqliteMemoryStore

from sayso.config.channels import ChannelSettings
from sayso.wiring import channels
from tests.fakes.platform import PATIENCE, Post, Upload, cut

ENCRYPTION = nio.EnableEncryptionBuilder().as_dict()
LEGEND = re.compile(r"\n\nReact to choose: (.*)(?:\nOr reply.*)?\Z")
SYNC = {"room": {"timeline": {"limit": 200}, "ephemeral": {"not_types": ["*"]}}}
LOOK_SECONDS = 1  # While nobody changes anything, people's clients sync no more often.
_numbers = itertools.count(1)


class Proxy:
    def __init__(self, target):
        self.target, self.requests = target, []
        self.lose_answer_to = None  # A part of a path. That request arrives, and its answer is cut.
        self.repeat = None  # A user, whose next event a sync reports twice.
        self.hold_keys, self.held_keys = False, []
        self.syncs_flow = asyncio.Event()  # While it is clear, the bot hears nothing new.
        self.syncs_flow.set()
        self.changes = 0  # Counts the bot's requests that may have changed what people see.
        self._polls = {}

    async def start(self):
        self._http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        server = web.Server(self._forward, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def close(self):
        await self._runner.cleanup()
        await self._http.close()

    async def hang_up(self):
        while not self._polls:
            await asyncio.sleep(0.01)
        for request in list(self._polls.values()):
            cut(request)
        self.lose_answer_to = "/sync"  # aiohttp repeats a GET once, on a new connection.

    async def _forward(self, request):
        data, is_sync = await request.content.read(), request.path.endswith("/sync")
        self.requests.append((request.method, request.path))
        if request.path.endswith("/whoami") and self.lose_answer_to == "/sync":
            self.lose_answer_to = None
        if is_sync and self.lose_answer_to == "/sync":
            cut(request)
            return web.Response()
        kept = {k: v for k, v in request.headers.items() if k in ("Authorization", "Content-Type")}
        url = aiohttp.client.URL(self.target + request.raw_path, encoded=True)
        self._polls |= {id(request): request} if is_sync else {}
        try:
            async with self._http.request(request.method, url, data=data, headers=kept) as answer:
                body = await answer.read()
            if is_sync:
                await self.syncs_flow.wait()
        finally:
            self.changes += request.method != "GET" and "/typing/" not in request.path
            self._polls.pop(id(request), None)
        if self.lose_answer_to and self.lose_answer_to in request.path:
            cut(request)
        if is_sync and answer.status == 200:
            body = json.dumps(self._change(json.loads(body))).encode()
        return web.Response(status=answer.status, body=body, content_type=answer.content_type)

    def _change(self, sync):
        for room in sync.get("rooms", {}).get("join", {}).values():
            events = room["timeline"]["events"]
            if repeated := [
                e for e in events if e["sender"] == self.repeat and "state_key" not in e
            ]:
                events.append(repeated[-1])
                self.repeat = None
        self.held_keys += sync.pop("to_device", {}).get("events", [])
        if self.held_keys and not self.hold_keys:
            sync["to_device"], self.held_keys = {"events": self.held_keys}, []
        return sync


class Matrix:
    kind = "matrix"

    def __init__(self, synapse, *, encrypted=True):
        self.synapse, self.encrypted, self.proxy = synapse, encrypted, Proxy(synapse.url)
        self.violations = []  # What the bot sent to an encrypted room without encrypting it.
        self.undecrypted = set()  # The events of the bot's that a person could not read.
        self.reactions = {}  # The target and the symbol of each of the bot's reactions, by its id.
        self._prefix = f"t{next(_numbers)}"
        self._clients, self._direct, self._group = {}, {}, None
        self._posts, self._seen, self._pressed = {}, set(), {}
        self._is_waiting, self._actions, self._last_look = False, 0, (None, 0)
        self._loop, self._lock = asyncio.new_event_loop(), asyncio.Lock()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    async def __aenter__(self):
        self._thread.start()
        await self.proxy.start()
        login = self.synapse.register(f"{self._prefix}-sayso", "Sayso")
        self.bot, self.token = login["user_id"], login["access_token"]
        return self

    async def __aexit__(self, *_):
        await self.proxy.close()
        for client in self._clients.values():
            await self.run(client.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _start(self, coroutine, *, acts=True):
        async def in_turn():
            async with self._lock:
                self._actions += acts
                result = await coroutine
            assert not isinstance(result, nio.ErrorResponse), result
            return result

        return asyncio.run_coroutine_threadsafe(in_turn(), self._loop)

    def run(self, coroutine):
        """Await a call of one of the people's clients."""
        return asyncio.wrap_future(self._start(coroutine))

    # The bot

    @property
    def settings(self):
        return {"type": "matrix", "homeserver": self.proxy.url, "token": self.token}

    def channel(self, name, **changes):
        settings = ChannelSettings.model_validate(self.settings | changes)
        return channels.create_channel(name, settings)

    def rooms_of_bot(self):
        path = "/_matrix/client/v3/joined_rooms"
        return self.synapse.call("GET", path, token=self.token)["joined_rooms"]

    async def hang_up(self):
        await self.proxy.hang_up()

    # What people do

    def user(self, number):
        name = f"{self._prefix}-user{number}"
        if not (user := next((u for u in self._clients if u.startswith(f"@{name}:")), None)):
            login = self.synapse.register(name, f"User {number}")
            self._start(self._add_client(login)).result()
        return user or login["user_id"]

    def client(self, user):
        return self._clients[user]

    async def new_device(self, user):
        """Move a person to a new device, which has none of the old one's keys."""
        await self.run(self._clients[user].logout())
        await self.run(self._clients[user].close())
        await self.run(self._add_client(self.synapse.log_in(user)))

    async def _add_client(self, login):
        config = nio.AsyncClientConfig(store=SqliteMemoryStore, max_timeouts=0)
        client = nio.AsyncClient(self.synapse.url, config=config)
        client.restore_login(login["user_id"], login["device_id"], login["access_token"])
        await client.keys_upload()
        self._clients[client.user_id] = client

    async def invite_bot(self, user, *, direct=True, **options):
        """Create a room and invite the bot, as a client does. It does not wait for the bot."""
        return await self.run(self._create(user, direct, **options))

    async def _create(self, user, direct, invites=True, **options):
        made = await self._clients[user].room_create(
            is_direct=direct,
            invite=[self.bot] if invites else [],
            initial_state=[ENCRYPTION] if self.encrypted else [],
            **options,
        )
        if direct:
            self._direct[user] = made.room_id
        return made.room_id

    def group(self):
        if self._group is None:
            options = {"name": "Ops", "preset": nio.RoomPreset.public_chat}
            self._group = self._start(self._create(self.user(1), False, **options)).result()
        return self._group

    async def joined(self, room):
        def has_joined():
            asked = ("POST", f"/_matrix/client/v3/rooms/{room}/join") in self.proxy.requests
            return asked and room in self.rooms_of_bot()

        await self.until(has_joined)
        return room

    def direct_room(self, user):
        return self._direct[user]

    async def say(
        self, user, text, *, group=None, thread=None, mention=False, reply_to=None, redeliver=False
    ):
        content = {"msgtype": "m.text", "body": text, "m.mentions": {}}
        if mention:  # As Element writes it.
            pill = f'<a href="https://matrix.to/#/{self.bot}">Sayso</a>: {text}'
            content |= {"body": f"Sayso: {text}", "m.mentions": {"user_ids": [self.bot]}}
            content |= {"format": "org.matrix.custom.html", "formatted_body": pill}
        relation = {}
        if reply_to:
            group, thread = reply_to.wire["room"], reply_to.thread
            relation = {"m.in_reply_to": {"event_id": reply_to.id}}
            content["m.mentions"] = {"user_ids": [reply_to.author or self.bot]}
        if thread:
            fallback = {"is_falling_back": True, "m.in_reply_to": {"event_id": thread}}
            relation = (relation or fallback) | {"rel_type": "m.thread", "event_id": thread}
        if redeliver:
            self.proxy.repeat = user
        post = await self.send(
            user, content | ({"m.relates_to": relation} if relation else {}), group
        )
        post.thread = thread
        return post

    async def send(self, user, content, room=None, kind="m.room.message"):
        return await self.run(self._send(user, content, room, kind))

    async def _send(self, user, content, room, kind):
        client = self._clients[user]
        room = room or self._direct.get(user) or await self._create(user, True)
        if room not in client.rooms:
            await client.join(room)
        await self._sync(client)
        sent = await client.room_send(room, kind, content, ignore_unverified_devices=True)
        assert isinstance(sent, nio.RoomSendResponse), sent
        chat = user if room == self._direct.get(user) else room
        return Post(sent.event_id, chat, None, user, content.get("body", ""), wire={"room": room})

    async def open_thread(self, user, group, text):
        return (await self.say(user, text, group=group)).id

    async def edit(self, post, text, *, by=None):
        new = {"msgtype": "m.text", "body": text}
        relation = {"rel_type": "m.replace", "event_id": post.id}
        content = new | {"body": f"* {text}", "m.new_content": new, "m.relates_to": relation}
        await self.send(by or post.author, content, post.wire["room"])

    async def delete(self, post):
        await self.run(self._clients[post.author].room_redact(post.wire["room"], post.id))

    async def send_file(self, user, name, data, media_type="application/octet-stream", **more):
        upload = self._clients[user].upload(
            io.BytesIO(data), media_type, name, encrypt=self.encrypted, filesize=len(data)
        )
        stored, keys = await self.run(upload)
        url = {"url": stored.content_uri}
        content = {"msgtype": "m.file", "body": name, "info": {"mimetype": media_type}}
        return await self.send(user, content | ({"file": keys | url} if keys else url) | more)

    async def react(self, user, post, symbol):
        relation = {"rel_type": "m.annotation", "event_id": post.id, "key": symbol}
        return await self.send(user, {"m.relates_to": relation}, post.wire["room"], "m.reaction")

    async def press(self, user, post, label):
        """React as the message says to. A reaction stays, so nobody has to add it twice."""
        if (key := (user, post.id, label)) not in self._pressed:
            self._pressed[key] = asyncio.ensure_future(self.react(user, post, post.data[label]))
        return await asyncio.shield(self._pressed[key])

    async def click(self, user, post, label):
        """Press a button, and take the line that answers it out of `messages`."""
        before = self.messages()
        await self.press(user, post, label)
        line = await self.wait_for(lambda new: new not in before)
        line.deleted = True
        return line.text

    def block(self, user):
        """Take away the bot's right to write in this person's direct chat."""
        self._start(self._mute(self._clients[user], self._direct[user])).result()

    async def _mute(self, client, room):
        levels = (await client.room_get_state_event(room, "m.room.power_levels")).content
        levels |= {"events_default": 50, "users": levels["users"] | {self.bot: 0}}
        return await client.room_put_state(room, "m.room.power_levels", levels)

    # What people see

    def messages(self, chat=None, thread=None):
        if not self._is_waiting:
            self._start(self._look(), acts=False).result()
        posts = [post for post in list(self._posts.values()) if not post.deleted]
        return [p for p in posts if chat in (None, p.chat) and thread in (None, p.thread)]

    def files(self):
        return [(file.name, file.data) for post in self.messages() for file in post.files]

    async def until(self, condition):
        try:
            async with asyncio.timeout(PATIENCE):
                while True:
                    await asyncio.wrap_future(self._start(self._look(), acts=False))
                    self._is_waiting = True  # A look that blocks would hold up the gateway.
                    try:
                        if value := condition():
                            return value
                    finally:
                        self._is_waiting = False
                    await asyncio.sleep(0.05)
        except TimeoutError:
            raise TimeoutError([post.text[:200] for post in self.messages()[-5:]]) from None

    async def wait_for(self, fits, chat=None):
        return await self.until(lambda: next(filter(fits, self.messages(chat)), None))

    async def _look(self):
        """Sync each person's client, unless nothing has happened. A sync is costly for Synapse."""
        changes, (seen, when) = (self.proxy.changes, self._actions), self._last_look
        if changes != seen or time.monotonic() - when > LOOK_SECONDS:
            for client in self._clients.values():
                await self._sync(client)
            self._last_look = changes, time.monotonic()

    async def _sync(self, client):
        response = await client.sync(sync_filter=SYNC)
        assert isinstance(response, nio.SyncResponse), response
        for room, news in response.rooms.join.items():
            for event in news.timeline.events:
                if getattr(event, "sender", None) == self.bot and event.event_id not in self._seen:
                    await self._see(client, client.rooms[room], event)
        for room in response.rooms.invite:
            if client.invited_rooms[room].inviter == self.bot:
                self._direct[client.user_id] = room
            await client.join(room)
            await self._sync(client)
        if client.should_upload_keys:
            await client.keys_upload()
        if client.should_query_keys:
            await client.keys_query()

    async def _see(self, client, room, event):
        if isinstance(event, nio.MegolmEvent):
            self.undecrypted.add(event.event_id)
            return
        self._seen.add(event.event_id)
        self.undecrypted.discard(event.event_id)
        content = event.source["content"]
        relation = content.get("m.relates_to", {})
        if isinstance(event, nio.RedactionEvent):
            self.reactions.pop(event.redacts, None)
            with suppress(KeyError):
                self._posts[event.redacts].deleted = True
        elif isinstance(event, nio.ReactionEvent):
            self.reactions[event.event_id] = event.reacts_to, event.key
        elif event.source["type"] == "m.room.message" and content:
            if room.encrypted and not event.decrypted:
                self.violations.append(content)
            if relation.get("rel_type") == "m.replace":
                if post := self._posts.get(relation["event_id"]):
                    post.earlier.append(post.text)
                    _show(post, content["m.new_content"])
                return
            is_direct = len(room.users) == 2 and not room.name
            chat = client.user_id if is_direct else room.room_id
            post = Post(event.event_id, chat, relation.get("event_id"), None, "")
            post.wire["room"], post.notified = (
                room.room_id,
                content["m.mentions"].get("user_ids", []),
            )
            _show(post, content)
            if "filename" in content:
                post.files.append(Upload(content["filename"], await _download(client, content)))
            self._posts[post.id] = post


def _show(post, content):
    legend = LEGEND.search(content["body"])
    choices = (choice.split(" ", 1) for choice in legend[1].split(" · ")) if legend else ()
    symbols = {label: symbol for symbol, label in choices}
    post.text, post.buttons = LEGEND.sub("", content["body"]), list(symbols)
    post.data |= symbols
    post.wire["content"] = content


async def _download(client, content):
    file = content.get("file")
    data = (await client.download((file or content)["url"])).body
    if file:
        return decrypt_attachment(data, file["key"]["k"], file["hashes"]["sha256"], file["iv"])
    return data
