"""A fake Bot API, for a bot with privacy mode off. Every group is a forum, or has comments."""

import io
import itertools
import json
import math
import re
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from aiohttp import web
from PIL import Image

from tests.fakes.platform import Failure, Json, Platform, Post, Refusal, Upload, cut, utf16

TOKEN = "7000:fake-telegram-secret"
USERNAME = "sayso_test_bot"
CLICK_SECONDS = 10
PING = re.compile(r"(?<![\w/])@[A-Za-z]\w{3,}")


def error(status: int, description: str, *, fair: bool = False, **parameters: int) -> Refusal:
    body = {"ok": False, "error_code": status, "description": description}
    return Refusal(status, body | ({"parameters": parameters} if parameters else {}), fair=fair)


def bad(reason: str, *, fair: bool = False, **parameters: int) -> Refusal:
    return error(400, f"Bad Request: {reason}", fair=fair, **parameters)


class FakeTelegram(Platform):
    kind = "telegram"
    bot = "7000"
    other_bot = "7001"
    opens_threads = False

    def __init__(self) -> None:
        super().__init__()
        self.webhook = False
        self.privacy_mode = False  # Only as `getMe` reports it.
        self.migrated: dict[str, str] = {}  # A group -> the supergroup that it became.
        self.closed: set[str] = set()  # Groups that `getChat` does not find.
        self.local: Path | None = None  # The working directory of a server in `--local` mode.
        self._updates: deque[Json] = deque()
        self._update_ids = itertools.count(500)
        self._message_ids: dict[str, Any] = defaultdict(lambda: itertools.count(1))
        self._answers: dict[str, str | None] = {}
        self._poller: web.Request | None = None
        self._wanted: list[str] = []  # The kinds of update that the bot last asked for.

    @property
    def settings(self) -> dict[str, str]:
        return {"type": "telegram", "token": TOKEN, "api_base": self.url}

    @property
    def online(self) -> bool:
        """Whether the connection of the latest poll is still open."""
        return self._poller is not None and self._poller.transport is not None

    @property
    def unacknowledged(self) -> int:
        return len(self._updates)

    def _user_id(self, number: int) -> str:
        return str(100_000 + number)

    def group(self, number: int = 1) -> str:
        return str(-1_002_000_000_000 - number)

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
        album: str | None = None,
    ) -> Post:
        """Several files are an album, with the text on the first. `album` adds to one."""
        if len(files) > 1:
            same = {"group": group, "thread": thread, "reply_to": reply_to}
            same |= {"redeliver": redeliver, "album": album or str(time.time_ns())}
            first = await self.say(user, text, mention=mention, files=files[:1], **same)
            for file in files[1:]:
                await self.say(user, "", files=[file], **same)
            return first
        chat, thread = (reply_to.chat, reply_to.thread) if reply_to else (group or user, thread)
        post = self._add(self._post(chat, thread, user, f"@{USERNAME} {text}" if mention else text))
        if mention:
            post.wire["entities"] = [{"type": "mention", "offset": 0, "length": len(USERNAME) + 1}]
        if files:
            self._attach(post, files[0])
        if album:
            post.wire["media_group_id"] = album
        if reply_to:
            post.wire["reply_to_message"] = reply_to.wire | {"reply_to_message": None}
            if not self._is_private(chat):  # Plain replies carry one too, outside any topic.
                root = reply_to.wire.get("message_thread_id", int(reply_to.id))
                post.wire.setdefault("message_thread_id", root)
        for _ in range(1 + redeliver):
            self.push(message=post.wire)
        return post

    async def forward(self, user: str, text: str, **where: Any) -> Post:
        """A forward has no words of its own. Its comment is a message that precedes it."""
        post = await self.say(user, text, **where)
        post.wire["forward_origin"] = {"type": "hidden_user", "date": 1, "sender_user_name": "Eve"}
        return post

    def publish(self, group: str, text: str) -> Post:
        """A channel's post, as its discussion group shows it. Comments are replies to this."""
        post = self._add(self._post(group, None, self.other_bot, text))
        channel = {"id": -1009, "type": "channel", "title": "News"}
        post.wire["from"] = {"id": 777000, "is_bot": False, "first_name": "Telegram"}
        post.wire |= {"is_automatic_forward": True, "sender_chat": channel}
        self.push(message=post.wire)
        return post

    async def edit(self, post: Post, text: str, *, mention: bool = False) -> None:
        post.text = f"@{USERNAME} {text}" if mention else text
        field = "caption" if post.files else "text"
        post.wire = post.wire | {field: post.text, "edit_date": int(time.time())}
        if "edited_message" in self._wanted:
            self.push(edited_message=post.wire)

    async def delete(self, post: Post) -> None:
        post.deleted = True  # A bot is not told.

    def upgrade(self, user: str, group: str, supergroup: str, *, announce: bool = True) -> None:
        """Turn a group into a supergroup, whose messages are numbered afresh."""
        self.migrated[group] = supergroup
        notices = {group: {"migrate_to_chat_id": int(supergroup)}}
        notices[supergroup] = {"migrate_from_chat_id": int(group)}
        for chat, notice in notices.items() if announce else ():
            wire = self._post(chat, None, user, "").wire
            del wire["text"]
            self.push(message=wire | notice)

    async def open_thread(self, user: str, group: str, text: str) -> str:
        created = self._add(self._post(group, None, user, text))
        created.wire["forum_topic_created"] = {"name": created.wire.pop("text"), "icon_color": 0}
        self.push(message=created.wire)
        return created.id

    async def click(self, user: str, post: Post, label: str) -> str | None:
        query = str(len(self._answers))
        self._answers[query] = None
        press = {"id": query, "from": self._user(user), "chat_instance": post.chat}
        self.push(callback_query=press | {"message": post.wire, "data": post.data[label]})
        return await self._shown(lambda: self._answers[query], CLICK_SECONDS)

    async def command(self, user: str, line: str, *, group: str | None = None) -> None:
        name, space, rest = line.partition(" ")
        await self.say(user, f"{name}@{USERNAME}{space}{rest}" if group else line, group=group)

    def push(self, **update: Json) -> None:
        """Queue any update."""
        self._updates.append({"update_id": next(self._update_ids), **update})
        self._notify()

    async def drop_connections(self) -> None:
        if self._poller is not None:
            cut(self._poller)
            self._poller = None

    async def hang_up(self) -> None:
        """Only a poll in progress can be cut."""
        await self.until(lambda: any(call.fields.get("timeout") == "25" for call in self.calls))
        await super().hang_up()

    def expire(self) -> None:
        self._updates = deque(u for u in self._updates if "callback_query" not in u)

    def _user(self, user: str) -> Json:
        is_bot = user in (self.bot, self.other_bot)
        return {"id": int(user), "is_bot": is_bot, "first_name": self.names[user]}

    def _attach(self, post: Post, file: Upload) -> None:
        post.files = [file]
        if caption := post.wire.pop("text"):
            post.wire["caption"] = caption
        wire: Any = {"file_id": self._store(file), "file_size": file.claimed}
        if file.kind == "photo":
            wire = [{"file_id": "thumbnail", "width": 90}, wire | {"width": 1280}]
        elif file.kind == "sticker":
            wire = {"file_id": "moving", "is_animated": True, "emoji": "👍", "thumbnail": wire}
        else:
            wire["mime_type"] = file.media_type
            wire |= {} if file.kind in ("voice", "video_note") else {"file_name": file.name}
        post.wire[file.kind] = wire

    def _post(self, chat: str, thread: str | None, author: str | None, text: str) -> Post:
        number = next(self._message_ids[chat])
        wire = {
            "message_id": number,
            "date": int(time.time()),
            "chat": {"id": int(chat), "type": "supergroup" if chat[0] == "-" else "private"},
            "from": self._user(author or self.bot),
            "text": text,
        }
        if thread:
            wire |= {"message_thread_id": int(thread), "is_topic_message": True}
            wire["reply_to_message"] = self._posts[chat, thread].wire
        return Post(str(number), chat, thread, author, text, wire=wire)

    # The bot's side.

    def _routes(self) -> list[web.RouteDef]:
        return [
            web.post("/bot{token}/{method}", self._handle),
            web.get(f"/file/bot{TOKEN}/files/{{id}}", self._download),
        ]

    async def _download(self, request: web.Request) -> web.Response:
        if self.local:
            return web.Response(status=404)
        return self._serve_file(request.match_info["id"])

    def _respond(self, body: Any, status: int = 200, wait: float = 0) -> web.Response:
        answer = {"ok": True, "result": body} if status == 200 else body
        return web.json_response(answer, status=status)

    def _refusal(self, failure: Failure | Literal["blocked"], wait: float = 0) -> Refusal:
        if failure == "rate_limit":
            return error(429, "Too Many Requests", fair=True, retry_after=math.ceil(wait))
        if failure == "blocked":
            return error(403, "Forbidden: bot was blocked by the user", fair=True)
        if failure == "refused_markup":
            return bad("can't parse entities", fair=True)
        return error(502, "Bad Gateway", fair=True)

    async def _handle(self, request: web.Request) -> web.Response:
        method, form = request.match_info["method"], dict(await request.post())
        handlers = {
            "getMe": self._get_me,
            "getWebhookInfo": self._describe_webhook,
            "setMyCommands": self._set_commands,
            "sendMessage": self._send,
            "sendDocument": self._send_file,
            "sendPhoto": self._send_file,
            "getFile": self._locate_file,
            "getChat": self._describe_chat,
            "getChatMember": self._describe_member,
            "editMessageText": self._edit,
            "deleteMessage": self._delete,
            "sendChatAction": self._act,
            "answerCallbackQuery": self._answer,
            **self._more_methods(),
        }

        async def handle() -> Any:
            if request.match_info["token"] != TOKEN:
                raise error(401, "Unauthorized", fair=True)
            if method == "getUpdates":
                return await self._poll(request, form)
            return handlers[method](request, form)

        return await self._serve(method, form, handle)

    def _more_methods(self) -> Json:
        return {}

    async def _poll(self, request: web.Request, form: Json) -> list[Json]:
        if self.webhook:
            raise error(409, "Conflict: can't use getUpdates while webhook is active", fair=True)
        if "allowed_updates" in form:
            self._wanted = json.loads(form["allowed_updates"])
        while self._updates and self._updates[0]["update_id"] < int(form.get("offset", 0)):
            self._updates.popleft()
        if self._poller is None or self._poller.task is not request.task:
            request.task.add_done_callback(lambda _: self._notify())  # It ends with the connection.
        self._poller = request
        self._notify()
        with suppress(TimeoutError):
            wait = int(form.get("timeout", 0))
            await self.until(lambda: self._updates or self._poller is not request, wait)
        if self._poller is not request:
            raise error(409, "Conflict: terminated by other getUpdates request", fair=True)
        return list(itertools.islice(self._updates, int(form.get("limit", 100))))

    def _get_me(self, request: web.Request, form: Json) -> Json:
        reads = {"can_read_all_group_messages": not self.privacy_mode}
        return self._user(self.bot) | {"username": USERNAME} | reads

    def _describe_webhook(self, request: web.Request, form: Json) -> Json:
        url = "https://other.example/secret-path" if self.webhook else ""
        return {"url": url, "pending_update_count": len(self._updates)}

    def _set_commands(self, request: web.Request, form: Json) -> bool:
        commands = json.loads(form["commands"])
        for entry in commands:
            if not re.fullmatch(r"[a-z0-9_]{1,32}", entry["command"]):
                raise bad("BOT_COMMAND_INVALID")
            if not 1 <= len(entry["description"]) <= 256:
                raise bad("BOT_COMMAND_DESCRIPTION_INVALID")
        self.commands = [entry["command"] for entry in commands]
        return True

    def _describe_chat(self, request: web.Request, form: Json) -> Json:
        chat, _ = self._place(form)
        if chat in self.closed:
            raise bad("chat not found", fair=True)
        if self._is_private(chat):
            return {"id": int(chat), "type": "private"}
        return {"id": int(chat), "type": "supergroup", "title": f"group-{chat[-3:].lstrip('0')}"}

    def _describe_member(self, request: web.Request, form: Json) -> Json:
        chat, user = self._place(form)[0], form["user_id"]
        status = "left" if (chat, user) in self.outsiders else "member"
        return {"status": status, "user": {"id": int(user), "is_bot": False, "first_name": "User"}}

    def _place(self, form: Json) -> tuple[str, str | None]:
        chat, thread = form["chat_id"], form.get("message_thread_id")
        if chat in self.migrated:
            moved = int(self.migrated[chat])
            raise bad("group chat was upgraded", fair=True, migrate_to_chat_id=moved)
        if chat[0] != "-" and chat not in self.names:
            raise bad("chat not found", fair=True)
        topic = self._find(chat, thread) if thread else None
        if thread and (topic is None or "forum_topic_created" not in topic.wire):
            raise bad("message thread not found")
        return chat, thread

    def _send(self, request: web.Request, form: Json) -> Json:
        chat, thread = self._place(form)
        self._strike(request, chat, chat, markup="entities" in form)
        text, entities, buttons = self._content(form)
        post = self._add(self._post(chat, thread, None, text), buttons)
        post.wire["entities"] = entities
        links = (entity.get("url", "").partition("tg://user?id=") for entity in entities)
        post.notified = [user for _, _, user in links if user]
        if reply := json.loads(form.get("reply_parameters", "null")):
            post.wire["message_thread_id"] = reply["message_id"]
        rows = json.loads(form.get("reply_markup", "{}")).get("inline_keyboard", [])
        post.rows = [[button["text"] for button in row] for row in rows]
        return post.wire

    def _send_file(self, request: web.Request, form: Json) -> Json:
        chat, thread = self._place(form)
        self._strike(request, chat, chat, markup=False)
        kind = "photo" if "photo" in form else "document"
        part = form[form[kind].removeprefix("attach://")]
        with part.file:
            file = Upload(part.filename, part.file.read(), kind=kind)
        if not file.data:
            raise bad("file must be non-empty")
        if len(file.data) > (10 if kind == "photo" else 50) << 20:
            raise error(413, "Request Entity Too Large")
        if kind == "photo":
            width, height = Image.open(io.BytesIO(file.data)).size
            if width + height > 10_000 or max(width, height) > 20 * min(width, height):
                raise bad("PHOTO_INVALID_DIMENSIONS", fair=True)
        post = self._post(chat, thread, None, "")
        self._attach(post, file)
        return self._add(post).wire

    def _locate_file(self, request: web.Request, form: Json) -> Json:
        if (file := self.uploads.get(form["file_id"])) is None:
            raise bad("invalid file_id", fair=True)
        if self.local:
            path = self.local / TOKEN / "documents" / f"file_{form['file_id']}"
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.write_bytes(file.data)
            return {"file_id": form["file_id"], "file_path": str(path)}
        if file.claimed > 20 << 20:
            raise bad("file is too big", fair=True)
        return {"file_id": form["file_id"], "file_path": f"files/{form['file_id']}"}

    def _edit(self, request: web.Request, form: Json) -> Json:
        chat, _ = self._place(form)
        self._strike(request, chat, chat, markup="entities" in form)
        post = self._find(chat, form["message_id"])
        if post is None:
            raise bad("message to edit not found", fair=True)
        if post.author is not None:
            raise bad("message can't be edited")
        text, entities, buttons = self._content(form)
        shown = {label: post.data[label] for label in post.buttons}
        if (text, entities, buttons) == (post.text, post.wire["entities"], shown):
            raise bad("message is not modified", fair=True)
        self._change(post, text, buttons)
        post.wire |= {"text": text, "entities": entities}
        return post.wire

    def _delete(self, request: web.Request, form: Json) -> bool:
        post = self._find(self._place(form)[0], form["message_id"])
        if post is None:
            raise bad("message to delete not found", fair=True)
        post.deleted = True
        return True

    def _act(self, request: web.Request, form: Json) -> bool:
        chat, thread = self._place(form)
        self._admit(chat, chat)
        self.typing.append((chat, thread))
        return True

    def _answer(self, request: web.Request, form: Json) -> bool:
        if utf16(form.get("text", "")) > 200:
            raise bad("MESSAGE_TOO_LONG")
        if self._answers[form["callback_query_id"]] is not None:
            raise bad("query is too old", fair=True)
        self._answers[form["callback_query_id"]] = form.get("text", "")
        return True

    def _content(self, form: Json) -> tuple[str, list[Json], dict[str, str]]:
        text, entities = form.get("text", ""), json.loads(form.get("entities", "[]"))
        if not text.strip():
            raise bad("message text is empty")
        if utf16(text) > 4096:
            raise bad("message is too long")
        if "parse_mode" in form:
            raise bad("this fake takes entities, and parses no markup")
        spans = [range(e["offset"], e["offset"] + e["length"]) for e in entities]
        if any(not span or span.start < 0 or span.stop > utf16(text) for span in spans):
            raise bad("can't parse entities: one lies outside the text")

        if not json.loads(form.get("link_preview_options", "{}")).get("is_disabled"):
            self.violations.append("link previews are on")
        inert = [s for s, e in zip(spans, entities, strict=True) if e["type"] in ("code", "pre")]
        for ping in PING.finditer(text):
            if not any(utf16(text[: ping.start()]) in span for span in inert):
                self.violations.append(f"pings {ping[0]}")

        rows = json.loads(form.get("reply_markup", "{}")).get("inline_keyboard", [])
        buttons = {button["text"]: button["callback_data"] for row in rows for button in row}
        if any(not 1 <= len(data.encode()) <= 64 for data in buttons.values()):
            raise bad("BUTTON_DATA_INVALID")
        return text.strip(), entities, buttons
