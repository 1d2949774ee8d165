"""A fake Discord with one guild: the REST API and the gateway. It serves one session at a time."""

import json
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from aiohttp import WSMsgType, web

from tests.fakes.platform import (
    Failure,
    Json,
    OpenForm,
    Platform,
    Post,
    Refusal,
    Upload,
    cut,
    utf16,
)

TOKEN = "fake.discord.secret"
GUILD = "900"
BOT_ROLE = "900000000000000001"  # Made with the invitation, and named after the bot.
EPOCH_MS = 1_420_070_400_000
ANSWER_SECONDS = 10
NO_EMBEDS, HAS_THREAD, EPHEMERAL = 1 << 2, 1 << 5, 1 << 6  # A message's flags.
CONTENT_INTENT, CONTENT_ALLOWED = 1 << 15, 1 << 19
TEXT, DIRECT, THREAD = 0, 1, 11  # Kinds of channel.
MEMBER = {"roles": [], "flags": 0}

Handler = Callable[[web.Request, Any], Awaitable[Any]]


def error(status: int, code: int, message: str, *, fair: bool = False) -> Refusal:
    return Refusal(status, {"code": code, "message": message}, fair=fair)


PRIVATE_THREAD = 12


@dataclass
class Session:
    id: str
    content: bool
    events: list[str] = field(default_factory=list)  # Each stands at its sequence number less 1.


@dataclass
class Interaction:
    at: float = field(default_factory=time.monotonic)
    acknowledged: bool = False
    line: str | None = None
    modal: Json | None = None


def _checked_modal(modal: Json) -> Json:
    labels = [part for part in modal["components"] if part["type"] == 18]
    limited = [(modal["title"], 45), (modal["custom_id"], 100)]
    for label in labels:
        limited += [(label["label"], 45), (label.get("description") or "", 100)]
        limited.append((label["component"].get("value", ""), 4000))
    if not 1 <= len(modal["components"]) <= 5 or any(utf16(t) > most for t, most in limited):
        raise error(400, 50035, "Invalid Form Body: data")
    return modal


class FakeDiscord(Platform):
    kind = "discord"
    bot = "800000000000000001"
    other_bot = "800000000000000002"
    opens_threads = True

    def __init__(self) -> None:
        super().__init__()
        self.content_intent = True  # The switch in the developer portal.
        self.may_open_threads = True
        self.rights: int | None = 309237746688  # In the guild, as listed. None: not invited.
        self.interactions_url: str | None = None
        self.sessions = 0  # How often the bot has identified.
        self.resumes = 0
        self.channels: dict[str, Json] = {}  # The guild's, and its threads.
        self._session: Session | None = None
        self._socket: tuple[web.WebSocketResponse, web.Request] | None = None
        self._nonces: dict[str, Post] = {}
        self._interactions: dict[str, Interaction] = {}
        self.forms: dict[str, OpenForm] = {}  # The one that each person has open.
        self._last_id = 0
        self._signature = 0  # Of the addresses of files that still work.

    @property
    def settings(self) -> dict[str, str]:
        urls = {"api_base": f"{self.url}/api/v10", "gateway_url": self._gateway_url}
        return {"type": "discord", "token": TOKEN, **urls}

    @property
    def _gateway_url(self) -> str:
        return self.url.replace("http", "ws") + "/gateway"

    @property
    def online(self) -> bool:
        return self._socket is not None

    def _user_id(self, number: int) -> str:
        return f"1{number:017}"  # Their direct channel's id starts with a 2 instead.

    def group(self, number: int = 1) -> str:
        """One made while the bot is connected is unknown to it, as if its event had been lost."""
        group = f"3{number:017}"
        channel = {"id": group, "type": TEXT, "name": f"group-{number}", "position": number}
        self.channels[group] = channel | {"guild_id": GUILD}
        return group

    async def say(
        self,
        user: str,
        text: str,
        *,
        group: str | None = None,
        thread: str | None = None,
        mention: bool = False,
        reply_to: Post | None = None,
        files: Sequence[Upload] = (),
        redeliver: bool = False,
    ) -> Post:
        chat, thread = (reply_to.chat, reply_to.thread) if reply_to else (group or user, thread)
        if thread and thread not in self.channels:
            await self._start_thread(self._posts[chat, thread], "A thread")
        post = self._add(self._post(chat, thread, user, f"<@{self.bot}> " * mention + text))
        mentioned = re.findall(r"<@(\d+)>", post.text)
        post.wire["mentions"] = [self._user(one) for one in mentioned if one in self.names]
        self._attach(post, files)
        if reply_to:
            reference = {"message_id": reply_to.id, "channel_id": reply_to.wire["channel_id"]}
            post.wire |= {"type": 19, "message_reference": reference}
            post.wire["referenced_message"] = reply_to.wire
        for _ in range(1 + redeliver):
            await self._announce(post)
        return post

    async def show(self, user: str, fields: Json, *, group: str | None = None) -> Post:
        """Post a message with any fields, such as embeds."""
        post = self._add(self._post(group or user, None, user, ""))
        post.wire |= fields
        await self._announce(post)
        return post

    async def forward(self, user: str, original: Json, *, group: str | None = None) -> Post:
        """A forward has no words of its own. Its comment is a message that follows it."""
        blank = {"type": 0, "content": "", "embeds": [], "attachments": []}
        times = {"timestamp": "2026-01-01T00:00:00+00:00", "edited_timestamp": None}
        fields = {
            "message_reference": {"type": 1, "channel_id": "1", "message_id": "1"},
            "message_snapshots": [{"message": blank | times | original}],
        }
        return await self.show(user, fields, group=group)

    async def edit(self, post: Post, text: str, *, mention: bool = False) -> None:
        post.text = f"<@{self.bot}> " * mention + text
        post.wire |= {"content": post.text, "mentions": [self._user(self.bot)] * mention}
        post.wire["edited_timestamp"] = datetime.now(UTC).isoformat()
        await self._announce(post, "MESSAGE_UPDATE")

    async def delete(self, post: Post) -> None:
        post.deleted = True
        guild = {} if self._is_private(post.chat) else {"guild_id": GUILD}
        gone = {"id": post.id, "channel_id": post.wire["channel_id"]}
        await self._dispatch("MESSAGE_DELETE", gone | guild)

    async def make_private(self, thread: str) -> None:
        self.channels[thread]["type"] = PRIVATE_THREAD
        await self._dispatch("THREAD_DELETE", self.channels[thread])
        await self._dispatch("THREAD_CREATE", self.channels[thread])

    async def open_thread(self, user: str, group: str, text: str) -> str:
        root = await self.say(user, text, group=group)
        await self._start_thread(root, "A thread")
        return root.id

    async def click(self, user: str, post: Post, label: str) -> str | None:
        data = {"component_type": 2, "custom_id": post.data[label]}
        press = {"type": 3, "data": data, "message": post.wire}
        answered = self._answered_in_place(user, post)
        self.forms.pop(user, None)
        line = await self._interact(user, post.thread or post.chat, press, answered)
        if (pressed := self._interactions.get(press.get("id"))) and (modal := pressed.modal):
            labels = [part for part in modal["components"] if part["type"] == 18]
            texts = {label["label"]: label["component"].get("value", "") for label in labels}
            note = " ".join(part["content"] for part in modal["components"] if part["type"] == 10)
            self.forms[user] = OpenForm(user, post, modal, texts, note)
        return line

    async def submit(self, form: OpenForm, **changes: str) -> str | None:
        """Submit a form with these fields changed, which closes it. Returns the line shown."""
        texts, parts = form.texts | changes, []
        assert texts.keys() == form.texts.keys()
        for number, part in enumerate(form.wire["components"]):
            parts.append({"type": part["type"], "id": number})
            if box := part.get("component"):
                value = texts[part["label"]][:4000].strip()
                parts[-1]["component"] = {"type": 4, "custom_id": box["custom_id"], "value": value}
        data = {"custom_id": form.wire["custom_id"], "components": parts}
        self.forms.pop(form.user, None)
        event = {"type": 5, "data": data, "message": form.post.wire}
        return await self._interact(form.user, form.post.thread or form.post.chat, event)

    async def command(self, user: str, line: str, *, group: str | None = None) -> None:
        """`group` may also be a thread."""
        name, _, rest = line.removeprefix("/").partition(" ")
        assert name in self.commands, f"the bot has no slash command {name}"
        options = [{"type": 3, "name": "text", "value": rest}] if rest else []
        data = {"id": "1", "type": 1, "name": name, "options": options}
        await self._interact(user, group or user, {"type": 2, "data": data})

    def archive(self, thread: str) -> None:
        now = datetime.now(UTC).isoformat()
        self.channels[thread]["thread_metadata"] |= {"archived": True, "archive_timestamp": now}

    async def drop_connections(self) -> None:
        """The session can be resumed, unless `expire` comes first."""
        if self._socket is not None:
            cut(self._socket[1])
            self._socket = None

    def expire(self) -> None:
        self._session = None
        self._nonces.clear()
        self._signature += 1

    def _new_id(self) -> str:
        # A millisecond each, so that their times order them, as they do at a human pace.
        now = (time.time_ns() // 1_000_000 - EPOCH_MS) << 22
        self._last_id = max(self._last_id + (1 << 22), now)
        return str(self._last_id)

    def _user(self, user: str) -> Json:
        return {
            "id": user,
            "username": f"u{user}",
            "global_name": self.names[user],
            "discriminator": "0",
            "avatar": None,
            "bot": user in (self.bot, self.other_bot),
        }

    def _channel(self, place: str) -> Json:
        if self._is_private(place):
            channel = {"id": f"2{place[1:]}", "type": DIRECT, "recipients": [self._user(place)]}
        else:
            channel = self.channels[place]
        posts = self._places[
            (channel["parent_id"], place) if "parent_id" in channel else (place, None)
        ]
        return channel | {"last_message_id": posts[-1].id if posts else None}

    def _post(self, chat: str, thread: str | None, author: str | None, text: str) -> Post:
        wire = {
            "id": self._new_id(),
            "type": 0,
            "channel_id": self._channel(thread or chat)["id"],
            "author": self._user(author or self.bot),
            "content": text,
            "mentions": [],
            "mention_roles": [],
            "flags": 0,
        }
        return Post(wire["id"], chat, thread, author, text, wire=wire)

    def _attach(self, post: Post, files: Sequence[Upload]) -> None:
        post.files, post.wire["attachments"], post.wire["sticker_items"] = list(files), [], []
        for file in files:
            wire: Json = {"id": self._store(file)}
            if file.kind == "sticker":
                post.wire["sticker_items"].append(wire | {"name": file.name, "format_type": 1})
                continue
            wire |= {"filename": file.name, "size": file.claimed, "content_type": file.media_type}
            wire |= {"duration_secs": 1.5, "waveform": "AAAA"} if file.kind == "voice" else {}
            post.wire["attachments"].append(wire)
        self._sign(post)

    def _sign(self, post: Post) -> None:
        for file in post.wire.get("attachments", ()):
            file["url"] = file["proxy_url"] = f"{self.url}/cdn/{file['id']}?hm={self._signature}"

    def _as_seen(self, post: Post) -> Json:
        """Without the intent, the text shows only in direct messages and mentions."""
        self._sign(post)
        open_to_bot = post.author is None or self._is_private(post.chat) or self.bot in post.text
        if open_to_bot or (self._session and self._session.content):
            return post.wire
        return post.wire | {"content": "", "attachments": [], "embeds": [], "components": []}

    async def _announce(self, post: Post, event: str = "MESSAGE_CREATE") -> None:
        guild = {} if self._is_private(post.chat) else {"guild_id": GUILD, "member": MEMBER}
        await self._dispatch(event, self._as_seen(post) | guild)

    async def _start_thread(self, root: Post, name: str) -> Json:
        archive = {"auto_archive_duration": 1440, "archive_timestamp": "2026-01-01T00:00:00+00:00"}
        thread = self.channels[root.id] = {
            "id": root.id,
            "type": THREAD,
            "guild_id": GUILD,
            "parent_id": root.chat,
            "owner_id": self.bot,
            "name": name,
            "message_count": 0,
            "member_count": 1,
            "thread_metadata": archive | {"archived": False},
        }
        root.wire |= {"thread": thread, "flags": root.wire["flags"] | HAS_THREAD}
        await self._dispatch("THREAD_CREATE", thread)
        return thread

    async def _interact(
        self, user: str, place: str, event: Json, answered=lambda: False
    ) -> str | None:
        if not self.online:
            return None
        key = self._new_id()
        interaction = self._interactions[key] = Interaction()
        event |= {"id": key, "token": key, "version": 1, "application_id": self.bot}
        event |= {"channel": self._channel(place), "attachment_size_limit": 20 << 20}
        if self._is_private(place):
            event["user"] = self._user(user)
        else:
            event |= {"guild_id": GUILD, "member": MEMBER | {"user": self._user(user)}}
        await self._dispatch("INTERACTION_CREATE", event)

        def line() -> str | None:
            is_answered = interaction.modal or (interaction.acknowledged and answered())
            return interaction.line or ("" if is_answered else None)

        with suppress(TimeoutError):
            await self.until(lambda: line() is not None or not self.online, ANSWER_SECONDS)
        return line()

    # The gateway.

    async def _dispatch(self, name: str, data: Json) -> None:
        if self._session is None:
            return
        events = self._session.events
        events.append(json.dumps({"op": 0, "t": name, "s": len(events) + 1, "d": data}))
        if self._socket is not None:
            with suppress(ConnectionError):
                await self._socket[0].send_str(events[-1])

    async def _gateway(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(compress=False)
        await socket.prepare(request)
        try:
            await socket.send_json({"op": 10, "d": {"heartbeat_interval": 40_000}})
            async for frame in socket:
                if frame.type is WSMsgType.TEXT:
                    await self._obey(socket, request, **frame.json())
                    self._notify()
        except ConnectionError:
            pass  # The bot was killed.
        finally:
            if self._socket == (socket, request):
                self._socket = None
            self._notify()
        return socket

    async def _obey(
        self, socket: web.WebSocketResponse, request: web.Request, op: int, d: Any
    ) -> None:
        if op == 1:
            await socket.send_json({"op": 11})
        elif d["token"] != TOKEN:
            await socket.close(code=4004)
        elif op == 2 and d["intents"] & CONTENT_INTENT and not self.content_intent:
            await socket.close(code=4014)
        elif op == 2:
            self.sessions += 1
            self._session = Session(str(self.sessions), bool(d["intents"] & CONTENT_INTENT))
            self._socket = (socket, request)
            await self._greet(self._session)
        elif op == 6 and self._session and self._session.id == d["session_id"]:
            self.resumes += 1
            events, sent = self._session.events, d["seq"]
            while sent < len(events):  # More may be said meanwhile.
                await socket.send_str(events[sent])
                sent += 1
            self._socket = (socket, request)
            await self._dispatch("RESUMED", {})
        else:
            await socket.send_json({"op": 9, "d": False})

    async def _greet(self, session: Session) -> None:
        ready = {
            "session_id": session.id,
            "resume_gateway_url": self._gateway_url,
            "user": self._user(self.bot),
            "guilds": [{"id": GUILD, "unavailable": True}],
        }
        await self._dispatch("READY", ready)
        channels = [c for c in map(self._channel, self.channels) if c["type"] == TEXT]
        threads = [c for c in map(self._channel, self.channels) if c["type"] == THREAD]
        guild = {"id": GUILD, "name": "Test", "unavailable": False, "channels": channels}
        guild["threads"] = [t for t in threads if not t["thread_metadata"]["archived"]]
        role = {"id": BOT_ROLE, "name": "Sayso", "managed": True, "tags": {"bot_id": self.bot}}
        everyone = {"id": GUILD, "name": "@everyone", "permissions": str(self.rights or 0)}
        guild["roles"] = [everyone, role, *self._roles()]
        for channel in channels:  # An outsider is denied View Channel.
            hidden_from = (user for chat, user in self.outsiders if chat == channel["id"])
            channel["permission_overwrites"] = [
                {"id": user, "type": 1, "allow": "0", "deny": "1024"} for user in hidden_from
            ]
        await self._dispatch("GUILD_CREATE", guild)

    # The REST API.

    def _routes(self) -> list[web.RouteDef]:
        message = "/channels/{channel}/messages/{message}"
        handlers: dict[str, Handler] = {
            "GET /users/@me": self._identify,
            "GET /users/@me/guilds": self._list_guilds,
            "GET /guilds/{guild}/roles": self._list_roles,
            "GET /guilds/{guild}/members/{user}": self._describe_member,
            "GET /oauth2/applications/@me": self._application,
            "GET /gateway/bot": self._locate_gateway,
            "PUT /applications/{application}/commands": self._set_commands,
            "POST /users/@me/channels": self._open_direct,
            "GET /channels/{channel}": self._describe,
            "GET /channels/{channel}/threads/archived/public": self._list_archived,
            "GET /channels/{channel}/users/@me/threads/archived/private": self._list_private,
            "POST /channels/{channel}/typing": self._type,
            "GET /channels/{channel}/messages": self._history,
            "POST /channels/{channel}/messages": self._send,
            f"GET {message}": self._fetch,
            f"PATCH {message}": self._edit,
            f"DELETE {message}": self._delete,
            f"POST {message}/threads": self._create_thread,
            "POST /interactions/{interaction}/{token}/callback": self._acknowledge,
            "POST /webhooks/{application}/{token}": self._follow_up,
            "* /{unknown:.*}": self._unknown,
        }
        files = [web.get(path, self._download) for path in ("/cdn/{id}", "/stickers/{id}.png")]
        return [web.get("/gateway", self._gateway), *files, *map(self._route, handlers.items())]

    async def _download(self, request: web.Request) -> web.Response:
        if "Authorization" in request.headers:
            self.violations.append("the token was sent to the file host")
        if request.path.startswith("/cdn") and request.query.get("hm") != str(self._signature):
            return web.Response(status=404, text="This content is no longer available.")
        return self._serve_file(request.match_info["id"])

    def _route(self, entry: tuple[str, Handler]) -> web.RouteDef:
        name, handler = entry

        async def serve(request: web.Request) -> web.Response:
            if request.content_type == "multipart/form-data":
                form = await request.post()
                with (part := form["files[0]"]).file:
                    file = Upload(part.filename, part.file.read())
                body = json.loads(form["payload_json"]) | {"file": file}
            else:
                body = await request.json() if request.can_read_body else dict(request.query)

            async def handle() -> Any:
                signed = request.headers.get("Authorization") == f"Bot {TOKEN}"
                if not signed and "token" not in request.match_info:
                    raise error(401, 0, "401: Unauthorized", fair=True)
                return await handler(request, body)

            return await self._serve(name, body, handle)

        verb, path = name.split()
        return web.route(verb, f"/api/v10{path}", serve)

    def _respond(self, body: Any, status: int = 200, wait: float = 0) -> web.Response:
        # The library wants this content type with no charset, and `Via` before it trusts a 429.
        headers = {"Content-Type": "application/json", "Via": "1.1 fake"}
        return web.Response(body=json.dumps(body).encode(), status=status, headers=headers)

    def _refusal(self, failure: Failure | Literal["blocked"], wait: float = 0) -> Refusal:
        if failure == "rate_limit":
            body = {"message": "You are being rate limited.", "retry_after": wait, "global": False}
            return Refusal(429, body, fair=True)
        if failure == "blocked":
            return error(403, 50007, "Cannot send messages to this user", fair=True)
        return error(503, 0, "Service Unavailable", fair=True)

    def _place(self, request: web.Request) -> tuple[str, str | None]:
        channel = request.match_info["channel"]
        if channel[0] == "2" and (user := f"1{channel[1:]}") in self.names:
            return user, None
        if channel not in self.channels:
            raise error(404, 10003, "Unknown Channel", fair=True)
        parent = self.channels[channel].get("parent_id")
        return (parent, channel) if parent else (channel, None)

    def _message(self, request: web.Request) -> Post:
        chat, thread = self._place(request)
        post = self._find(chat, request.match_info["message"])
        if post is None or post.thread != thread:
            raise error(404, 10008, "Unknown Message", fair=True)
        return post

    async def _unknown(self, request: web.Request, body: Any) -> None:
        raise error(404, 0, f"no such route: {request.method} {request.path}")

    async def _identify(self, request: web.Request, body: Json) -> Json:
        return self._user(self.bot)

    async def _list_guilds(self, request: web.Request, body: Json) -> list[Json]:
        guild = {"id": GUILD, "name": "The Guild", "permissions": str(self.rights)}
        return [] if self.rights is None else [guild]

    def _roles(self) -> list[Json]:
        return [{"id": role, "name": f"role{role}", "mentionable": True} for role in self.groups]

    async def _list_roles(self, request: web.Request, body: Json) -> list[Json]:
        return self._roles()

    async def _describe_member(self, request: web.Request, body: Json) -> Json:
        if self.groups_fail:
            raise error(503, 0, "upstream connect error", fair=True)
        if (user := request.match_info["user"]) not in self.names:
            raise error(404, 10007, "Unknown Member", fair=True)
        roles = [role for role, users in self.groups.items() if user in users]
        return MEMBER | {"user": self._user(user), "roles": roles}

    async def _application(self, request: web.Request, body: Json) -> Json:
        return {
            "id": self.bot,
            "name": "Sayso",
            "description": "",
            "icon": None,
            "bot_public": False,
            "bot_require_code_grant": False,
            "owner": self._user(self.user(0)),
            "verify_key": "",
            "interactions_endpoint_url": self.interactions_url,
            "flags": CONTENT_ALLOWED * self.content_intent,
        }

    async def _locate_gateway(self, request: web.Request, body: Json) -> Json:
        return {"url": self._gateway_url, "shards": 1, "session_start_limit": {}}

    async def _set_commands(self, request: web.Request, body: list[Json]) -> list[Json]:
        for entry in body:
            if not re.fullmatch(r"[a-z_-]{1,32}", entry["name"]) or len(entry["description"]) > 100:
                raise error(400, 50035, f"Invalid Form Body: {entry['name']}")
        self.commands = [entry["name"] for entry in body]
        return [entry | {"id": "1", "application_id": self.bot} for entry in body]

    async def _open_direct(self, request: web.Request, body: Json) -> Json:
        if str(body["recipient_id"]) not in self.names:
            raise error(400, 50033, "Invalid Recipient(s)", fair=True)
        return self._channel(str(body["recipient_id"]))

    async def _describe(self, request: web.Request, body: Json) -> Json:
        chat, thread = self._place(request)
        return self._channel(thread or chat)

    async def _list_archived(self, request: web.Request, body: Json) -> Json:
        chat, _ = self._place(request)
        threads = [c for c in map(self._channel, self.channels) if c.get("parent_id") == chat]
        archived = [thread for thread in threads if thread["thread_metadata"]["archived"]]
        archived.sort(key=lambda one: one["thread_metadata"]["archive_timestamp"], reverse=True)
        return {"threads": archived, "members": [], "has_more": False}

    async def _list_private(self, request: web.Request, body: Json) -> Json:
        return {"threads": [], "members": [], "has_more": False}

    async def _type(self, request: web.Request, body: Json) -> None:
        self.typing.append(self._place(request))

    async def _history(self, request: web.Request, query: Json) -> list[Json]:
        after, before = int(query.get("after", 0)), int(query.get("before", 1 << 64))
        limit = int(query.get("limit", 50))
        if not 1 <= limit <= 100:
            raise error(400, 50035, "Invalid Form Body: limit")
        posts = [p for p in self._places[self._place(request)] if after < int(p.id) < before]
        posts = [post for post in posts if not post.deleted]
        page = posts[:limit] if "after" in query else posts[-limit:]
        return [self._as_seen(post) for post in reversed(page)]

    async def _fetch(self, request: web.Request, body: Json) -> Json:
        return self._as_seen(self._message(request))

    async def _send(self, request: web.Request, body: Json) -> Json:
        chat, thread = self._place(request)
        self._strike(request, chat, f"send {thread or chat}", markup=False)
        files = [body["file"]] if "file" in body else []
        if any(len(file.data) > 20 << 20 for file in files):
            raise error(413, 40005, "Request entity too large")
        text, buttons = ("", {}) if files else self._content(body, body.get("flags", 0))
        if len(body.get("nonce", "")) > 25:
            raise error(400, 50035, "Invalid Form Body: nonce")
        if body.get("enforce_nonce") and body["nonce"] in self._nonces:
            return self._nonces[body["nonce"]].wire
        post = self._add(self._post(chat, thread, None, text), buttons)
        post.wire |= {"flags": body.get("flags", 0), "components": body.get("components", [])}
        post.rows = [[b["label"] for b in row["components"]] for row in post.wire["components"]]
        allowed = body.get("allowed_mentions") or {}
        for kind, sign in (("users", "@"), ("roles", "@&")):
            post.notified += [str(i) for i in allowed.get(kind, ()) if f"<{sign}{i}>" in text]
        self._attach(post, files)
        self._nonces[body.get("nonce", "")] = post
        if thread:
            self.channels[thread]["thread_metadata"]["archived"] = False
        await self._announce(post)
        return post.wire

    async def _edit(self, request: web.Request, body: Json) -> Json:
        chat, thread = self._place(request)
        self._strike(request, chat, f"edit {thread or chat}", markup=False)
        post = self._message(request)
        if thread and self.channels[thread]["thread_metadata"]["archived"]:
            raise error(400, 50083, "Thread is archived", fair=True)
        if post.author is not None:
            raise error(403, 50005, "Cannot edit a message authored by another user")
        body = {key: post.wire[key] for key in ("content", "components", "flags")} | body
        self._change(post, *self._content(body, body["flags"]))
        post.wire |= {key: body[key] for key in ("content", "components", "flags")}
        return post.wire

    async def _delete(self, request: web.Request, body: Json) -> None:
        self._message(request).deleted = True

    async def _create_thread(self, request: web.Request, body: Json) -> Json:
        root = self._message(request)
        if not self.may_open_threads:
            raise error(403, 50013, "Missing Permissions", fair=True)
        if root.thread or self._is_private(root.chat):
            raise error(400, 50024, "Cannot execute action on this channel type")
        if root.id in self.channels:
            raise error(400, 160004, "A thread has already been created", fair=True)
        if not 1 <= utf16(body["name"]) <= 100:
            raise error(400, 50035, "Invalid Form Body: name")
        return await self._start_thread(root, body["name"])

    async def _acknowledge(self, request: web.Request, body: Json) -> Json:
        interaction = self._interactions[request.match_info["token"]]
        if interaction.acknowledged:
            raise error(400, 40060, "Interaction has already been acknowledged")
        if time.monotonic() - interaction.at > 3:
            raise error(404, 10062, "Unknown interaction")
        if body["type"] == 9:
            interaction.modal = _checked_modal(body["data"])
        interaction.acknowledged = True
        if body["type"] == 4:  # Any other asks for more time.
            await self._follow_up(request, body["data"])
        return {"interaction": {"id": request.match_info["token"]}}

    async def _follow_up(self, request: web.Request, body: Json) -> Json:
        interaction = self._interactions[request.match_info["token"]]
        if not interaction.acknowledged:
            raise error(404, 10015, "Unknown Webhook")
        if not body.get("flags", 0) & EPHEMERAL:
            self.violations.append("an acknowledgement is shown to everyone")
        interaction.line = self._content(body, body.get("flags", 0))[0]
        self.private_lines.append(interaction.line)
        return {"id": self._new_id(), "type": 0, "channel_id": "1", "content": interaction.line}

    def _content(self, body: Json, flags: int) -> tuple[str, dict[str, str]]:
        text, rows = body.get("content") or "", body.get("components", [])
        if not text.strip():
            raise error(400, 50006, "Cannot send an empty message")
        if utf16(text) > 2000:
            raise error(400, 50035, "Invalid Form Body: content")
        if not flags & NO_EMBEDS:
            self.violations.append("link previews are on")
        if (body.get("allowed_mentions") or {}).get("parse") != []:
            self.violations.append("mentions may ping")

        buttons = [button for row in rows for button in row["components"]]
        too_many = len(rows) > 5 or any(len(row["components"]) > 5 for row in rows)
        too_long = any(len(b["custom_id"]) > 100 or len(b["label"]) > 80 for b in buttons)
        if too_many or too_long or len({b["custom_id"] for b in buttons}) < len(buttons):
            raise error(400, 50035, "Invalid Form Body: components")
        return text, {button["label"]: button["custom_id"] for button in buttons}
