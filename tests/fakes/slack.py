"""A fake Slack workspace: the Web API and Socket Mode."""

import html
import itertools
import json
import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, Literal

from aiohttp import WSMsgType, web

from tests.fakes.platform import Failure, Json, OpenForm, Platform, Post, Refusal, Upload, cut

BOT_TOKEN = "xoxb-fake-slack-bot-secret"
APP_TOKEN = "xapp-fake-slack-app-secret"
SCOPES = (
    "app_mentions:read channels:history chat:write chat:write.public commands files:read "
    "files:write groups:history im:history im:write mpim:history reactions:write users:read "
    "channels:read groups:read im:read mpim:read usergroups:read"
).split()
LISTING_SCOPES = {
    "public_channel": "channels:read",
    "private_channel": "groups:read",
    "im": "im:read",
    "mpim": "mpim:read",
}
ANSWER_SECONDS = 10
PING = re.compile(r"<[!@][^>]*>")


def error(code: str, *, fair: bool = False, status: int = 200, wait: float = 0) -> Refusal:
    return Refusal(status, {"ok": False, "error": code}, fair=fair, wait=wait)


def _name_of(chat: str) -> str:
    return f"group-{chat[1:].lstrip('0')}"


class FakeSlack(Platform):
    kind = "slack"
    bot = "UBOT"
    other_bot = "UPAGER"
    opens_threads = True

    def __init__(self) -> None:
        super().__init__()
        self.reactions: set[tuple[str, str]] = set()  # The chat and id of each marked message.
        self.slow_users: set[str] = set()  # `users.info` hangs for these.
        self.may_read_files = True  # The scope files:read.
        self.file_host: str | None = None  # Where downloads are redirected.
        self.scopes = set(SCOPES)  # Each answer reports them; only listings need them.
        self.closed: set[str] = set()  # Private channels of which the bot is not a member.
        self.statuses: dict[tuple[str, str], str] = {}  # By chat and thread.
        self.acknowledgements: list[str] = []  # The text that any of them carried.
        self._responses: dict[str, list[str]] = {}  # A command's chat, once for each use left.
        self._sockets: dict[web.WebSocketResponse, web.Request] = {}
        self._pending: dict[str, Json] = {}  # Envelopes that await their acknowledgement.
        self._notices: list[tuple[str, str]] = []  # Who alone was shown what.
        self.forms: dict[str, OpenForm] = {}  # The one that each person has open.
        self._triggers: dict[str, tuple[str, Post, float]] = {}  # Who pressed what, and when.
        self._answers: dict[str, Json] = {}  # What the last form was acknowledged with.
        self._serials = itertools.count(1)
        self._microseconds = 0

    @property
    def settings(self) -> dict[str, str]:
        tokens = {"bot_token": BOT_TOKEN, "app_token": APP_TOKEN}
        return {"type": "slack", "api_base": f"{self.url}/api/", **tokens}

    @property
    def online(self) -> bool:
        return bool(self._sockets)

    @property
    def unacknowledged(self) -> int:
        return len(self._pending)

    def _user_id(self, number: int) -> str:
        return f"U{number:06}"

    def group(self, number: int = 1) -> str:
        return f"C{number:06}"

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
        chat = group or user
        if reply_to:  # A reply is no more than a message in the same thread.
            chat, thread = reply_to.chat, reply_to.thread or reply_to.id
        post = self._add(self._post(chat, thread, user, text))
        post.wire["text"] = f"<@{self.bot}> " * mention + html.escape(text, quote=False)
        if files:
            self._attach(post, [self._store(file) for file in files])
        for _ in range(1 + redeliver):
            await self._announce(post)
            if mention and not self._is_private(chat):
                await self.push(post.wire | {"type": "app_mention", "channel": chat})
        return post

    async def edit(self, post: Post, text: str, *, mention: bool = False) -> None:
        earlier, post.text = post.wire, text
        post.wire = earlier | {"edited": {"user": post.author, "ts": self._ts()}}
        post.wire["text"] = f"<@{self.bot}> " * mention + html.escape(text, quote=False)
        await self._tell(post, "message_changed", message=post.wire, previous_message=earlier)
        if mention and not self._is_private(post.chat):
            await self.push(post.wire | {"type": "app_mention", "channel": post.chat})

    async def delete(self, post: Post) -> None:
        earlier = post.wire
        if self._places[post.chat, post.id]:  # Its replies keep a stand-in for it.
            post.wire = earlier | {"subtype": "tombstone", "user": "USLACKBOT"}
            await self._tell(post, "message_changed", message=post.wire, previous_message=earlier)
        else:
            post.deleted = True
            await self._tell(post, "message_deleted", deleted_ts=post.id, previous_message=earlier)

    async def unfurl(self, post: Post, preview: Json) -> None:
        """A link's preview is added after the message has been delivered."""
        earlier, post.wire = post.wire, post.wire | {"attachments": [preview]}
        await self._tell(post, "message_changed", message=post.wire, previous_message=earlier)

    async def _tell(self, post: Post, subtype: str, **details: Any) -> None:
        event = {"type": "message", "subtype": subtype, "hidden": True, "ts": self._ts()}
        await self.push(event | details | {"channel": self._channel(post.chat)})

    async def open_thread(self, user: str, group: str, text: str) -> str:
        return (await self.say(user, text, group=group)).id

    async def click(self, user: str, post: Post, label: str) -> str | None:
        data, seen = post.data[label], len(self._notices)
        answered = self._answered_in_place(user, post)
        self._triggers[trigger := f"2.{next(self._serials)}"] = user, post, time.monotonic()
        self.forms.pop(user, None)
        press = {
            "trigger_id": trigger,
            "type": "block_actions",
            "team": {"id": "T1"},
            "user": {"id": user, "team_id": "T1"},
            "channel": {"id": self._channel(post.chat)},
            "message": post.wire,
            "actions": [{"type": "button", "block_id": "b", "action_id": data, "value": data}],
        }
        if not await self._interact("interactive", press):
            return None

        def notice() -> str | None:
            lines = (text for to, text in self._notices[seen:] if to == user)
            return next(lines, "" if answered() or user in self.forms else None)

        return await self._shown(notice, ANSWER_SECONDS)

    async def submit(self, form: OpenForm, **changes: str) -> str:
        """Submit a form with these fields changed. Returns what it then shows, if it stays open."""
        texts, view = form.texts | changes, form.wire
        assert texts.keys() == form.texts.keys()
        values = {
            block["block_id"]: {
                block["element"]["action_id"]: {
                    "value": texts[block["label"]["text"]][:3000] or None
                }
            }
            for block in view["blocks"]
            if block["type"] == "input"
        }
        submission = {
            "type": "view_submission",
            "team": {"id": "T1"},
            "user": {"id": form.user, "team_id": "T1"},
            "view": view | {"state": {"values": values}},
        }
        self.forms[form.user] = form
        assert await self._interact("interactive", submission)
        answer = self._answers.pop("view_submission", {})
        if not answer:
            del self.forms[form.user]
            return ""
        if answer["response_action"] == "errors":
            assert answer["errors"].keys() <= values.keys()
            return " ".join(answer["errors"].values())
        if self.forms[form.user] is form:
            self._show_view(form.user, form.post, answer["view"])
        return self.forms[form.user].note

    def _show_view(self, user: str, post: Post, view: Json) -> Json:
        inputs = [block for block in view["blocks"] if block["type"] == "input"]
        texts = {b["label"]["text"]: b["element"].get("initial_value", "") for b in inputs}
        is_too_large = len(view["blocks"]) > 100 or any(len(t) > 3000 for t in texts.values())
        if is_too_large or len(view["title"]["text"]) > 24 or (inputs and "submit" not in view):
            raise error("invalid_arguments")
        note = " ".join(b["text"]["text"] for b in view["blocks"] if b["type"] == "section")
        self.forms[user] = OpenForm(user, post, view | {"id": f"V{user}"}, texts, note)
        return {"view": self.forms[user].wire}

    async def _open_view(self, request: web.Request, fields: Json) -> Json:
        user, post, pressed_at = self._triggers.pop(fields["trigger_id"])
        if time.monotonic() - pressed_at > 3:
            raise error("expired_trigger_id", fair=True)
        return self._show_view(user, post, fields["view"])

    async def _update_view(self, request: web.Request, fields: Json) -> Json:
        if (form := self.forms.get(fields["view_id"][1:])) is None:
            raise error("not_found", fair=True)
        return self._show_view(form.user, form.post, fields["view"])

    async def command(self, user: str, line: str, *, group: str | None = None) -> None:
        """Gives `/stop now` as the manifest has it, `/sayso stop now`."""
        await self.slash(user, "/sayso", line.removeprefix("/"), group=group)

    async def slash(self, user: str, name: str, text: str, *, group: str | None = None) -> None:
        self._responses[key := str(next(self._serials))] = [group or user] * 5
        command = {
            "response_url": f"{self.url}/respond/{key}",
            "command": name,
            "text": html.escape(text, quote=False),
            "team_id": "T1",
            "user_id": user,
            "channel_id": self._channel(group or user),
            "trigger_id": f"1.{next(self._serials)}.trigger",
        }
        await self._interact("slash_commands", command)

    async def push(self, event: Json) -> None:
        """Send any event. One that is not acknowledged comes again on the next connection."""
        callback = {"type": "event_callback", "team_id": "T1", "event": event}
        await self._deliver(self._envelope("events_api", callback))

    async def ask_to_reconnect(self) -> None:
        """Retire the socket, as Slack does every few hours."""
        await self._deliver({"type": "disconnect", "reason": "refresh_requested"})

    async def drop_connections(self) -> None:
        while self._sockets:
            cut(self._sockets.popitem()[1])

    def expire(self) -> None:
        self._pending.clear()

    def _channel(self, chat: str) -> str:
        return f"D{chat[1:]}" if self._is_private(chat) else chat

    def _chat(self, channel: str) -> str:
        chat = f"U{channel[1:]}" if channel.startswith("D") else channel
        unknown = chat in self.closed or (chat[0] == "U" and chat not in self.names)
        if unknown or not channel.startswith(("C", "D")):
            raise error("channel_not_found", fair=True)
        return chat

    def _ts(self) -> str:
        self._microseconds = max(self._microseconds + 1, time.time_ns() // 1000)
        return "{}.{:06}".format(*divmod(self._microseconds, 1_000_000))

    def _post(self, chat: str, thread: str | None, author: str | None, text: str) -> Post:
        ts, user = self._ts(), author or self.bot
        wire: Json = {"type": "message", "ts": ts, "user": user}
        if user in (self.bot, self.other_bot):
            wire |= {"bot_id": f"B{user}", "bot_profile": {"name": self.names[user]}}
        if thread:
            root = self._posts[chat, thread]
            root.wire = root.wire | {"thread_ts": thread, "latest_reply": ts}
            wire |= {"thread_ts": thread, "parent_user_id": root.wire["user"]}
        return Post(ts, chat, thread, author, text, wire=wire)

    def _attach(self, post: Post, ids: list[str]) -> None:
        post.files = [self.uploads[file_id] for file_id in ids]
        post.wire |= {"subtype": "file_share", "files": [self._file(one) for one in ids]}

    def _file(self, file_id: str) -> Json:
        file = self.uploads[file_id]
        wire = {"id": f"F{file_id}", "name": file.name, "size": file.claimed}
        wire |= {"mimetype": file.media_type, "url_private": f"{self.url}/files/{file_id}"}
        return wire | ({"subtype": "slack_audio"} if file.kind == "voice" else {})

    async def _announce(self, post: Post) -> None:
        kind = "im" if self._is_private(post.chat) else "channel"
        await self.push(post.wire | {"channel": self._channel(post.chat), "channel_type": kind})

    def _envelope(self, kind: str, payload: Json) -> Json:
        key = str(next(self._serials))
        self._pending[key] = {"envelope_id": key, "type": kind, "payload": payload}
        return self._pending[key]

    async def _deliver(self, frame: Json) -> None:
        if self._sockets:
            with suppress(ConnectionError):
                await next(reversed(self._sockets)).send_json(frame)

    async def _interact(self, kind: str, payload: Json) -> bool:
        """Whether a click or a command was acknowledged. Neither is ever sent again."""
        envelope = self._envelope(kind, payload)
        key = envelope["envelope_id"]
        await self._deliver(envelope)
        with suppress(TimeoutError):
            await self.until(lambda: key not in self._pending or not self.online, ANSWER_SECONDS)
        return self._pending.pop(key, None) is None

    # The bot's side.

    def _routes(self) -> list[web.RouteDef]:
        return [
            web.get("/socket", self._socket),
            web.route("*", "/api/{method}", self._handle),
            web.get("/files/{id}", self._download),
            web.post("/upload/{id}", self._take_upload),
            web.post("/respond/{id}", self._take_response),
        ]

    async def _take_response(self, request: web.Request) -> web.Response:
        if not (uses := self._responses[request.match_info["id"]]):
            return web.Response(status=404, text="used_url")
        text, buttons = self._content(await request.json())
        self._add(self._post(uses.pop(), None, None, text), buttons)
        self._notify()
        return web.Response(text="ok")

    async def _download(self, request: web.Request) -> web.Response:
        if request.headers.get("Authorization") != f"Bearer {BOT_TOKEN}" or not self.may_read_files:
            return web.Response(
                text="<!DOCTYPE html><title>Sign in</title>", content_type="text/html"
            )
        if self.file_host:
            raise web.HTTPFound(self.file_host)
        return self._serve_file(request.match_info["id"])

    async def _take_upload(self, request: web.Request) -> web.Response:
        file = self.uploads[request.match_info["id"]]
        file.data = await request.read()
        return web.Response(text="OK", status=200 if len(file.data) == file.size else 400)

    def _respond(self, body: Any, status: int = 200, wait: float = 0) -> web.Response:
        headers = {"Retry-After": str(math.ceil(wait))} if wait else {}
        headers["x-oauth-scopes"] = ",".join(self.scopes)
        return web.json_response({"ok": True} | body, status=status, headers=headers)

    def _refusal(self, failure: Failure | Literal["blocked"], wait: float = 0) -> Refusal:
        if failure == "rate_limit":
            return error("ratelimited", fair=True, status=429, wait=wait)
        if failure == "server_error":
            return error("internal_error", fair=True, status=500)
        return error("not_in_channel" if failure == "blocked" else "invalid_blocks", fair=True)

    async def _socket(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(compress=False)
        await socket.prepare(request)
        try:
            await socket.send_json({"type": "hello"})
            self._sockets[socket] = request
            self._notify()
            for envelope in reversed([*self._pending.values()]):  # Retries keep no order.
                if envelope["type"] == "events_api":
                    await socket.send_json(envelope | {"retry_attempt": 1})
            async for frame in socket:
                if frame.type is WSMsgType.TEXT:
                    if text := frame.json().get("payload", {}).get("text"):
                        self.acknowledgements.append(text)
                    if "response_action" in (payload := frame.json().get("payload", {})):
                        self._answers["view_submission"] = payload
                    self._acknowledged(frame.json()["envelope_id"])
        except ConnectionError:
            pass  # The bot was killed.
        finally:
            self._sockets.pop(socket, None)
            self._notify()
        return socket

    def _acknowledged(self, key: str) -> None:
        self._pending.pop(key, None)
        self._notify()

    async def _handle(self, request: web.Request) -> web.Response:
        method = request.match_info["method"]
        is_json = request.content_type == "application/json"
        fields = {**request.query, **(await request.json() if is_json else await request.post())}
        handlers = {
            "apps.connections.open": self._open_socket,
            "auth.test": self._identify,
            "users.info": self._describe,
            "usergroups.users.list": self._list_group,
            "chat.getPermalink": self._permalink,
            "users.conversations": self._list_chats,
            "conversations.open": self._open_direct,
            "conversations.info": self._describe_chat,
            "conversations.members": self._list_members,
            "assistant.threads.setStatus": self._set_status,
            "conversations.history": self._history,
            "conversations.replies": self._replies,
            "chat.postMessage": self._send,
            "chat.postEphemeral": self._whisper,
            "chat.update": self._edit,
            "views.open": self._open_view,
            "views.update": self._update_view,
            "chat.delete": self._delete,
            "files.info": self._describe_file,
            "files.getUploadURLExternal": self._begin_upload,
            "files.completeUploadExternal": self._share,
            "reactions.add": self._react,
            "reactions.remove": self._unreact,
        }

        async def handle() -> Json:
            token = APP_TOKEN if method == "apps.connections.open" else BOT_TOKEN
            if request.headers.get("Authorization") != f"Bearer {token}":
                raise error("invalid_auth", fair=True)
            return await handlers[method](request, fields)

        return await self._serve(method, fields, handle)

    async def _open_socket(self, request: web.Request, fields: Json) -> Json:
        return {"url": self.url.replace("http", "ws") + "/socket"}

    async def _identify(self, request: web.Request, fields: Json) -> Json:
        return {"team_id": "T1", "user": "Sayso", "user_id": self.bot, "bot_id": f"B{self.bot}"}

    async def _describe(self, request: web.Request, fields: Json) -> Json:
        user = fields["user"]
        await self.until(lambda: user not in self.slow_users)
        if user not in self.names:
            raise error("user_not_found", fair=True)
        return {"user": {"id": user, "profile": {"display_name": self.names[user]}}}

    async def _list_group(self, request: web.Request, fields: Json) -> Json:
        if self.groups_fail:
            raise self._refusal("server_error")
        if fields["usergroup"] not in self.groups:
            raise error("no_such_subteam", fair=True)
        return {"users": sorted(self.groups[fields["usergroup"]])}

    async def _permalink(self, request: web.Request, fields: Json) -> Json:
        post = self._message(fields["channel"], fields["message_ts"])
        path = f"archives/{fields['channel']}/p{post.id.replace('.', '')}"
        return {"permalink": f"https://test.slack.com/{path}"}

    async def _open_direct(self, request: web.Request, fields: Json) -> Json:
        if fields["users"] not in self.names:
            raise error("user_not_found", fair=True)
        return {"channel": {"id": self._channel(fields["users"])}}

    async def _describe_chat(self, request: web.Request, fields: Json) -> Json:
        if self._is_private(chat := self._chat(fields["channel"])):
            return {"channel": {"id": fields["channel"], "is_im": True, "user": chat}}
        return {"channel": {"id": chat, "name": _name_of(chat), "is_member": True}}

    async def _list_members(self, request: web.Request, fields: Json) -> Json:
        chat = self._chat(fields["channel"])
        members = [user for user in self.names if (chat, user) not in self.outsiders]
        return {"members": members, "response_metadata": {"next_cursor": ""}}

    async def _set_status(self, request: web.Request, fields: Json) -> Json:
        place = self._chat(fields["channel_id"]), fields["thread_ts"]
        if place not in self._posts:
            raise error("invalid_thread_ts")
        self.statuses[place] = fields["status"]
        return {}

    async def _list_chats(self, request: web.Request, fields: Json) -> Json:
        """The bot is in every chat in which something has been said."""
        types = fields.get("types", "public_channel").split(",")
        if any(LISTING_SCOPES[kind] not in self.scopes for kind in types):
            raise error("missing_scope")
        found = []
        for chat in dict.fromkeys(chat for chat, _ in self._posts):
            if not self._is_private(chat):
                listed = {"id": chat, "name": _name_of(chat), "is_im": False}
                found += [listed] * ("public_channel" in types)
            elif "im" in types:
                found.append({"id": self._channel(chat), "is_im": True, "user": chat})
        return {"channels": found, "response_metadata": {"next_cursor": ""}}

    async def _history(self, request: web.Request, fields: Json) -> Json:
        posts = self._places[self._chat(fields["channel"]), None]
        return _page(_within(posts, fields)[::-1], fields)

    async def _replies(self, request: web.Request, fields: Json) -> Json:
        chat = self._chat(fields["channel"])
        root = self._find(chat, fields["ts"])
        if root is None:
            raise error("thread_not_found", fair=True)
        return _page([root, *_within(self._places[chat, root.id], fields)], fields)

    async def _send(self, request: web.Request, fields: Json) -> Json:
        chat, thread = self._chat(fields["channel"]), fields.get("thread_ts")
        self._strike(request, chat, chat, markup=_has_markup(fields))
        if thread and (chat, thread) not in self._posts:
            raise error("invalid_thread_ts")
        if fields.get("unfurl_links") is not False or fields.get("unfurl_media") is not False:
            self.violations.append("link previews are on")
        text, buttons = self._content(fields)
        post = self._add(self._post(chat, thread, None, text), buttons)
        post.wire |= {key: fields[key] for key in ("text", "blocks", "metadata") if key in fields}
        sections = (s for b in fields["blocks"] if b["type"] == "rich_text" for s in b["elements"])
        post.notified = [who for s in sections for run in s["elements"] if (who := _mentioned(run))]
        rows = (block["elements"] for block in fields["blocks"] if block["type"] == "actions")
        post.rows = [[button["text"]["text"] for button in row] for row in rows]
        await self._announce(post)
        return {"channel": fields["channel"], "ts": post.id}

    async def _describe_file(self, request: web.Request, fields: Json) -> Json:
        if fields["file"][1:] not in self.uploads:
            raise error("file_not_found", fair=True)
        return {"file": self._file(fields["file"][1:])}

    async def _begin_upload(self, request: web.Request, fields: Json) -> Json:
        if not int(fields["length"]):
            raise error("missing_argument")
        file_id = self._store(Upload(fields["filename"], b"", size=int(fields["length"])))
        return {"file_id": f"F{file_id}", "upload_url": f"{self.url}/upload/{file_id}"}

    async def _share(self, request: web.Request, fields: Json) -> Json:
        chat = self._chat(fields["channel_id"])
        self._strike(request, chat, "files.completeUploadExternal", markup=False)
        post = self._post(chat, fields.get("thread_ts"), None, "")
        self._attach(post, [file["id"][1:] for file in json.loads(fields["files"])])
        await self._announce(self._add(post))
        return {"files": post.wire["files"]}

    async def _whisper(self, request: web.Request, fields: Json) -> Json:
        self._chat(fields["channel"])
        self._notices.append((fields["user"], self._content(fields)[0]))
        self.private_lines.append(self._notices[-1][1])
        return {}

    def _message(self, channel: str, ts: str) -> Post:
        post = self._find(self._chat(channel), ts)
        if post is None:
            raise error("message_not_found", fair=True)
        return post

    async def _edit(self, request: web.Request, fields: Json) -> Json:
        channel = fields["channel"]
        self._strike(request, self._chat(channel), "chat.update", markup=_has_markup(fields))
        post = self._message(channel, fields["ts"])
        if post.author is not None:
            raise error("cant_update_message")
        held = {block["type"] for block in post.wire.get("blocks", [])}
        if held == {"rich_text"} and fields.get("blocks") and not _has_markup(fields):
            raise error("block_mismatch", fair=True)
        # `chat.update` has no documented switch for previews. Plain text in a block is not linked.
        if "'type': 'link'" in str(fields.get("blocks")) or "://" in fields["text"]:
            self.violations.append("an edit brings a link, which Slack may preview")
        self._change(post, *self._content(fields))
        post.wire = post.wire | {"text": fields["text"], "blocks": fields.get("blocks", [])}
        change = {"type": "message", "subtype": "message_changed", "message": post.wire}
        await self.push(change | {"channel": channel, "ts": f"{time.time():.6f}"})
        return {"ts": post.id}

    async def _delete(self, request: web.Request, fields: Json) -> Json:
        self._message(fields["channel"], fields["ts"]).deleted = True
        return {}

    async def _react(self, request: web.Request, fields: Json) -> Json:
        post = self._message(fields["channel"], fields["timestamp"])
        if (post.chat, post.id) in self.reactions:
            raise error("already_reacted", fair=True)
        self.reactions.add((post.chat, post.id))
        self.typing.append((post.chat, post.thread))
        return {}

    async def _unreact(self, request: web.Request, fields: Json) -> Json:
        post = self._message(fields["channel"], fields["timestamp"])
        if (post.chat, post.id) not in self.reactions:
            raise error("no_reaction", fair=True)
        self.reactions.remove((post.chat, post.id))
        return {}

    def _content(self, fields: Json) -> tuple[str, dict[str, str]]:
        """The text and the buttons that a message shows."""
        text, blocks = fields.get("text", ""), fields.get("blocks", [])
        if not text and not blocks:
            raise error("no_text")
        if len(text.replace("✅", ":white_check_mark:").encode()) > 4000:  # As it is stored.
            raise error("msg_too_long")
        self.violations += [f"pings {ping}" for ping in PING.findall(text)]
        if not blocks:
            return html.unescape(text), {}

        shown = "\n".join(line for block in blocks for line in self._lines(block))
        if len(blocks) > 50 or len(shown) > 13_000:
            raise error("msg_blocks_too_long")
        buttons = [b for block in blocks if block["type"] == "actions" for b in block["elements"]]
        if len({button["action_id"] for button in buttons}) < len(buttons):
            raise error("invalid_blocks")
        if len(buttons) > 25 or any(len(button["text"]["text"]) > 75 for button in buttons):
            raise error("invalid_blocks")
        return shown, {button["text"]["text"]: button["value"] for button in buttons}

    def _lines(self, block: Json) -> Iterator[str]:
        if block["type"] == "section":
            text = block["text"]["text"]
            if not 1 <= len(text) <= 3000:
                raise error("invalid_blocks")
            self.violations += [f"pings {ping}" for ping in PING.findall(text)]
            yield html.unescape(text)
        elif block["type"] == "rich_text":
            for section in block["elements"]:
                runs = section["elements"]
                if not runs or any(run.get("text") == "" for run in runs):
                    raise error("invalid_blocks")
                pings = [run for run in runs if run["type"] == "broadcast"]
                self.violations += [f"pings {ping}" for ping in pings]
                yield "".join(
                    run.get("text") or run.get("url") or f"@{_mentioned(run)}" for run in runs
                )
        elif block["type"] != "actions":
            raise error(f"this fake cannot show a {block['type']} block")


def _mentioned(run: Json) -> str | None:
    return run[f"{run['type']}_id"] if run["type"] in ("user", "usergroup") else None


def _has_markup(fields: Json) -> bool:
    return any(block["type"] == "rich_text" for block in fields.get("blocks", []))


def _within(posts: list[Post], fields: Json) -> list[Post]:
    oldest, latest = Decimal(fields.get("oldest", 0)), Decimal(fields.get("latest", "inf"))
    edges = (oldest, latest) if fields.get("inclusive") in ("1", "true") else ()
    shown = ((Decimal(post.id), post) for post in posts if not post.deleted)
    return [post for ts, post in shown if oldest < ts < latest or ts in edges]


def _page(posts: list[Post], fields: Json) -> Json:
    start = int(fields.get("cursor", 0))
    end = start + int(fields.get("limit", 100))
    messages = [dict(post.wire) for post in posts[start:end]]
    if fields.get("include_all_metadata") not in ("1", "true"):
        for message in messages:
            message.pop("metadata", None)
    cursor = str(end) if end < len(posts) else ""
    return {
        "messages": messages,
        "has_more": bool(cursor),
        "response_metadata": {"next_cursor": cursor},
    }
