"""What the three fake chat platforms share: the people's side, stored posts and planned failures.

Chats are named as in an `Address`: a direct message's `chat` is the person's id. The fakes enforce
no rate limit of their own; one is stated only after `fail_next("rate_limit")`.
"""

import asyncio
import itertools
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeVar

from aiohttp import web

from sayso.config.channels import ChannelSettings
from sayso.wiring import channels

T = TypeVar("T")
Json = dict[str, Any]
Failure = Literal["rate_limit", "server_error", "lost_reply", "refused_markup"]

PATIENCE = 20.0
IN_FLIGHT = 0.2  # A call this soon after a stated wait may have left before the bot was told.


@dataclass(eq=False)
class Upload:
    """A file in a chat, sent by a person or by the bot."""

    name: str
    data: bytes = b"some words"
    media_type: str = "text/plain"
    kind: str = "document"  # Or any other of Telegram's: photo, voice, sticker…
    size: int | None = None  # What the platform claims, if not the truth.
    failures: list[int] = field(default_factory=list)  # Statuses for the next downloads.
    downloads: int = 0

    @property
    def claimed(self) -> int:
        return len(self.data) if self.size is None else self.size


@dataclass(eq=False)
class Post:
    """A message as people see it. It follows later edits."""

    id: str
    chat: str
    thread: str | None
    author: str | None  # None for the bot under test.
    text: str
    buttons: list[str] = field(default_factory=list)  # The labels now shown.
    rows: list[list[str]] = field(default_factory=list)  # The same, as first laid out.
    files: list[Upload] = field(default_factory=list)
    earlier: list[str] = field(default_factory=list)  # The text before each edit.
    deleted: bool = False
    notified: list[str] = field(default_factory=list)  # Whom it mentioned when it was first sent.
    at: float = field(default_factory=time.monotonic)
    data: dict[str, str] = field(default_factory=dict, repr=False)  # Of every button it has had.
    wire: Json = field(default_factory=dict, repr=False)  # In the platform's own form.

    @property
    def edits(self) -> int:
        return len(self.earlier)

    @property
    def is_progress(self) -> bool:
        """Whether it is a run's progress message, now or in its first form."""
        return (self.earlier or [self.text])[0].startswith("⏳") or list(self.data) == ["Stop"]


@dataclass(frozen=True)
class Call:
    at: float  # By `time.monotonic`.
    method: str
    fields: Any


class Refusal(Exception):
    """An error answer. It is `fair` if a faultless bot could get it too."""

    def __init__(self, status: int, body: Json, *, fair: bool = False, wait: float = 0) -> None:
        super().__init__(body)
        self.status, self.body, self.fair, self.wait = status, body, fair, wait


def utf16(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


class Platform(ABC):
    kind: str
    bot: str  # The bot's own user id.
    other_bot: str  # May `say` things like any user.
    opens_threads: bool  # Whether the answer to a group's top-level message goes in a thread.

    def __init__(self) -> None:
        self.url = ""
        self.calls: list[Call] = []
        self.violations: list[str] = []
        self.peers: set[int] = set()  # The ports from which requests came.
        self.groups: dict[str, set[str]] = {}  # The users of each user group or role, by its id.
        self.groups_fail = False
        self.blocked: set[str] = set()  # Chats that refuse the bot's messages.
        self.outsiders: set[tuple[str, str]] = (
            set()
        )  # Each is a group, and a user who is not in it.
        self.private_lines: list[str] = []  # The messages that only a click's user has seen.
        self.typing: list[tuple[str, str | None]] = []  # The chat and thread of each sign shown.
        self.commands: list[str] = []  # The menu that the bot has set.
        self.names = {self.bot: "Sayso", self.other_bot: "Pager"}
        self.uploads: dict[str, Upload] = {}  # By id. Take one out to delete it.
        self._file_ids = itertools.count(1)
        self._posts: dict[tuple[str, str], Post] = {}
        self._places: dict[tuple[str, str | None], list[Post]] = defaultdict(list)
        self._by_bot: dict[str | None, list[Post]] = defaultdict(list)  # By chat; None has all.
        self._changes: list[Post] = []
        self._failures: deque[tuple[Failure, float]] = deque()
        self._waits: dict[str, tuple[float, float]] = {}
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        @web.middleware
        async def note_peer(request: web.Request, handler: Any) -> Any:
            self.peers.add(request.get_extra_info("peername", (0, 0))[1])
            return await handler(request)

        app = web.Application(client_max_size=2**26, middlewares=[note_peer])
        app.add_routes(self._routes())
        # Cancelling a handler whose client has gone is how a killed bot is noticed.
        self._runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *exc: object) -> None:
        await self.drop_connections()
        await self._runner.cleanup()

    # What people do.

    @property
    @abstractmethod
    def settings(self) -> dict[str, str]:
        """A `[channels.NAME]` table."""

    def channel(self, name: str, **changes: object) -> Any:
        """The real adapter for this platform."""
        return channels.create_channel(
            name, ChannelSettings.model_validate(self.settings | changes)
        )

    def user(self, number: int) -> str:
        """The id of a person whose display name is `User <number>`."""
        user = self._user_id(number)
        self.names[user] = f"User {number}"
        return user

    @abstractmethod
    def group(self, number: int = 1) -> str: ...

    @abstractmethod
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
        """Write to the bot directly, or in a group, whether or not it is connected.

        A reply goes where the post that it answers stands. `redeliver` sends the event twice.
        """

    async def send_file(self, user: str, name: str, data: bytes) -> Post:
        return await self.say(user, "", files=[Upload(name, data, "application/octet-stream")])

    @abstractmethod
    async def edit(self, post: Post, text: str, *, mention: bool = False) -> None:
        """Change a person's message."""

    @abstractmethod
    async def delete(self, post: Post) -> None:
        """Delete a person's message."""

    @abstractmethod
    async def open_thread(self, user: str, group: str, text: str) -> str:
        """Start a thread or topic without addressing the bot, and return its id."""

    @abstractmethod
    async def click(self, user: str, post: Post, label: str) -> str | None:
        """Press a button, one since removed too. Returns the line shown, or None if none came.

        The line is empty if the bot answered only by changing the post.
        """

    @abstractmethod
    async def command(self, user: str, line: str, *, group: str | None = None) -> None:
        """Give a command such as `/stop now` in the platform's own way."""

    # What people see.

    def messages(self, chat: str | None = None, thread: str | None = None) -> list[Post]:
        """The bot's messages, oldest first. A chat includes its threads."""
        posts = self._places[chat, thread] if chat and thread else self._by_bot[chat]
        return [post for post in posts if post.author is None and not post.deleted]

    def files(self) -> list[tuple[str, bytes]]:
        return [(file.name, file.data) for post in self.messages() for file in post.files]

    def answers(self, said: Post) -> list[Post]:
        """The bot's messages since this one, in the place where its answer belongs."""
        opens = self.opens_threads and said.thread is None and not self._is_private(said.chat)
        posts = self._places[said.chat, said.id if opens else said.thread]
        return [p for p in posts if p.author is None and not p.deleted and p.at > said.at]

    async def wait_for(
        self, fits: Callable[[Post], object], chat: str | None = None, timeout: float = PATIENCE
    ) -> Post:
        """The bot's first message that fits, now or after an edit."""
        unseen, position = self.messages(chat), len(self._changes)

        def look() -> Post | None:
            nonlocal unseen, position
            posts = unseen + self._changes[position:]
            unseen, position = [], len(self._changes)
            shown = (post for post in posts if not post.deleted and chat in (None, post.chat))
            return next(filter(fits, shown), None)

        return await self.until(look, timeout)

    async def until(self, condition: Callable[[], T | None], timeout: float = PATIENCE) -> T:
        """The condition's first true value. It is tried again whenever anything happens here."""
        try:
            async with asyncio.timeout(timeout):
                while not (value := condition()):
                    await self._changed.wait()
                return value
        except TimeoutError:
            latest = [post.text[:200] for post in self._by_bot[None][-5:]]
            raise TimeoutError(
                f"{self.kind}: latest messages {latest}, violations {self.violations[-5:]}"
            ) from None

    # What goes wrong.

    @property
    @abstractmethod
    def online(self) -> bool: ...

    async def connected(self, timeout: float = PATIENCE) -> None:
        await self.until(lambda: self.online, timeout)

    @abstractmethod
    async def drop_connections(self) -> None:
        """Cut the connection that events come by, without a goodbye."""

    @abstractmethod
    def expire(self) -> None:
        """Let a long absence pass: forget what is kept for redelivery only for minutes."""

    async def hang_up(self) -> None:
        """End the bot's connection in a way that it cannot resume."""
        await self.connected()
        self.expire()
        await self.drop_connections()

    def block(self, user: str) -> None:
        self.blocked.add(user)

    def fail_next(self, failure: Failure, times: int = 1, *, wait: float = 1) -> None:
        """Fail the next sends or edits.

        `rate_limit` states `wait`. `lost_reply` does the work and then cuts the connection.
        `refused_markup` waits for a message that has markup, so never strikes on Discord.
        """
        self._failures.extend([(failure, wait)] * times)

    # For the platforms.

    @abstractmethod
    def _routes(self) -> list[web.RouteDef]: ...

    @abstractmethod
    def _user_id(self, number: int) -> str: ...

    @abstractmethod
    def _refusal(self, failure: Failure | Literal["blocked"], wait: float = 0) -> Refusal: ...

    @abstractmethod
    def _respond(self, body: Any, status: int = 200, wait: float = 0) -> web.Response: ...

    def _store(self, file: Upload) -> str:
        self.uploads[file_id := str(next(self._file_ids))] = file
        return file_id

    def _serve_file(self, file_id: str) -> web.Response:
        """In chunks, so that only counting them tells its size."""
        if (file := self.uploads.get(file_id)) is None:
            return web.Response(status=404)
        file.downloads += 1
        self._notify()
        if file.failures:
            return web.Response(status=file.failures.pop(0))
        response = web.Response(body=file.data, content_type=file.media_type)
        response.enable_chunked_encoding()
        return response

    def _is_private(self, chat: str) -> bool:
        return chat in self.names

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _serve(
        self, method: str, fields: Any, handle: Callable[[], Awaitable[Any]]
    ) -> web.Response:
        self.calls.append(Call(time.monotonic(), method, fields))
        try:
            return self._respond(await handle())
        except Refusal as refusal:
            if not refusal.fair:
                self.violations.append(f"{method}: {refusal.body}")
            return self._respond(refusal.body, refusal.status, refusal.wait)
        except (KeyError, TypeError, ValueError) as error:
            self.violations.append(f"{method}: malformed request: {error!r}")
            return self._respond({}, 400)
        finally:
            self._notify()

    def _admit(self, chat: str, scope: str) -> None:
        """Refuse a call to a blocked chat, or during a wait stated for this scope."""
        if chat in self.blocked:
            raise self._refusal("blocked")
        stated, over = self._waits.get(scope, (0, 0))
        if (now := time.monotonic()) < over - 0.01:  # Event loops round their timers.
            refusal = self._refusal("rate_limit", over - now)
            refusal.fair = now < stated + IN_FLIGHT
            raise refusal

    def _strike(self, request: web.Request, chat: str, scope: str, *, markup: bool) -> None:
        """Admit a send or an edit, and play the next planned failure on it."""
        self._admit(chat, scope)
        if not self._failures or (self._failures[0][0] == "refused_markup" and not markup):
            return
        failure, wait = self._failures.popleft()
        if failure == "lost_reply":
            # The handler is cancelled only when it next yields, with the message stored.
            cut(request)
            return
        if failure == "rate_limit":
            self._waits[scope] = (time.monotonic(), time.monotonic() + wait)
        raise self._refusal(failure, wait)

    def _add(self, post: Post, buttons: dict[str, str] | None = None) -> Post:
        self._posts[post.chat, post.id] = post
        self._places[post.chat, post.thread].append(post)
        if post.author is None:
            post.buttons, post.data = list(buttons or {}), dict(buttons or {})
            self._by_bot[post.chat].append(post)
            self._by_bot[None].append(post)
            self._changes.append(post)
        return post

    def _change(self, post: Post, text: str, buttons: dict[str, str]) -> None:
        post.earlier.append(post.text)
        post.text, post.buttons = text, list(buttons)
        post.data |= buttons
        self._changes.append(post)

    def _find(self, chat: str, message_id: str) -> Post | None:
        post = self._posts.get((chat, message_id))
        return None if post is None or post.deleted else post

    def _answered_in_place(self, user: str, post: Post) -> Callable[[], bool]:
        """Tells when a post has lost its buttons, after a click that need not get a line."""
        near = (p for (chat, _), posts in self._places.items() if chat == post.chat for p in posts)
        is_own = post.buttons == ["Stop"] or (post.buttons and any(p.author == user for p in near))
        return lambda: bool(is_own) and not post.buttons

    async def _shown(self, line: Callable[[], str | None], seconds: float) -> str | None:
        """What a click or a command was answered with, if that came in time."""
        try:
            await self.until(lambda: line() is not None, seconds)
        except TimeoutError:
            return None
        return line()


@dataclass
class OpenForm:
    """A form on a person's screen."""

    user: str
    post: Post  # The message whose button opened it.
    wire: Json
    texts: dict[str, str]  # By label.
    note: str = ""


def cut(request: web.Request) -> None:
    if request.transport is not None:
        request.transport.abort()
