"""What a chat platform's adapter gives, and what it is given. Public, as `sayso` exports it.

An adapter only translates and declares its limits. Access, commands, deduplication, ordering,
previews and retries are written once, in `inbound` and `outbound`. SDK exceptions end in the
adapter, which raises the errors below in their place.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from sayso.channels.markup import Part
from sayso.runtime.core.diagnostics import Finding
from sayso.runtime.core.values import Address, Button, File, Json


@dataclass(frozen=True, slots=True)
class Quote:
    """Words that the sender did not write: an earlier message, a forward or a link's preview."""

    id: str
    author: str
    text: str
    files: tuple[Json, ...] = ()
    # These two tell which of a thread's messages are new to a conversation that is under way.
    sent_at: float = 0
    ours: bool = False  # The bot itself wrote it.


@dataclass(frozen=True, slots=True)
class Incoming:
    """A person's message. Adapters pass on every one, addressed to us or not, and no bot's."""

    id: str  # The platform's own, unique within the chat, and the same on a redelivery.
    address: Address  # Where the answer belongs.
    user: str
    name: str
    text: str  # As typed, without the platform's escapes, our mention or a command's `@bot`.
    sent_at: float  # Seconds since the epoch, by the platform's clock.
    addressed: bool  # A direct message, a mention, a reply to us, or a native command.
    opens_thread: bool = False  # Posted in a channel; `address` is the thread that it would start.
    reply_to: Quote | None = None
    files: tuple[Json, ...] = ()  # Made by `files.attachment`. Nothing is fetched yet.
    backlog: bool = False  # Sent while we were not connected.
    in_history: bool = True  # False for a native command, which `history` can never return.
    pieces: tuple["Incoming", ...] = ()  # If it arrived as several messages: see `pieces.join`.
    # What it shows that its sender did not write. None of that belongs in `text` or `files`.
    shared: tuple[Quote, ...] = ()
    forwards: bool = False  # `shared` holds a message that the sender passed on.
    comment_id: str | None = None  # For a forward: the sender's message that came just ahead of it.
    edited_at: float | None = None  # When its sender last changed it. `sent_at` stays the same.
    # Why the message could not be read in full. It is then set aside, and nothing acts on it.
    fault: Exception | None = None


@dataclass(frozen=True, slots=True)
class Click:
    user: str
    name: str
    data: str  # The button's.


@dataclass(frozen=True, slots=True)
class Abilities:
    typing_seconds: float  # How long one typing sign lasts; `math.inf` if until it is taken down.
    preview_seconds: float  # The least time between edits of a preview in a direct message,
    group_preview_seconds: float  # and anywhere else.
    courtesies_per_minute: float  # Previews and typing signs, over all chats together.
    upload_bytes: int  # The largest file that it can send.
    # What is said while we are away must be fetched with `history`. Such a platform may also
    # deliver out of order, so `sent_at` must be exact enough to order a chat's messages.
    catches_up: bool = False
    # How many requests may go to looking for messages in chats that we do not know yet. Leave
    # room for live chats. Above 0, the channel must have `chats`, `activity` and `cursor_at`.
    searches_per_minute: float = 0
    # How many threads may be read back, where that has a rate limit of its own. 0 is no limit.
    thread_reads_per_minute: float = 0


class Receiver(Protocol):
    """The shared way in. When a call returns, the event is stored: acknowledge it then, never
    before. If a call raises, do not acknowledge, and let the error end `listen`."""

    def connected(self) -> None:
        """Events now flow, and sending works."""

    async def message(self, incoming: Incoming) -> None:
        """Call this in the platform's order. Calls may overlap; they are stored in the order in
        which they began, so a batch can be passed to `asyncio.gather` and share one commit.

        Pass an edited message again, with its own id, its new text and `edited_at`.
        """

    async def deleted(self, chat: str, message_id: str) -> None:
        """A message was deleted. `chat` is as in its `Address`."""

    async def moved(self, chat: str, new_chat: str) -> None:
        """A group has a new id, under which its messages are numbered afresh."""

    async def unreadable(self, error: Exception) -> None:
        """An event could not be translated at all. It is set aside for an admin."""

    async def click(self, click: Click) -> str:
        """Returns a short line to show to the one who clicked."""


class ChannelError(Exception):
    """The platform could not be reached, or failed. It may pass; a send may have arrived."""


class Unreachable(ChannelError):
    """No connection could be made, so the request certainly did not arrive."""


class Misconfigured(ChannelError):
    """A wrong token or a missing right. The text is one line that names the fix."""


class RateLimited(ChannelError):
    def __init__(self, wait: float, *, everywhere: bool = False) -> None:
        super().__init__(f"rate limited for {wait:g} s")
        self.wait = wait
        self.everywhere = everywhere  # The wait holds for every chat, not for this one alone.


class MarkupRefused(ChannelError):
    """The same text may be accepted without its markup."""


class MessageGone(ChannelError):
    """The message to edit or delete no longer exists, or can no longer be changed."""


class Undeliverable(ChannelError):
    """This will never work: the bot is blocked, the chat is gone, a right is missing."""


class Moved(Undeliverable):
    """The group has a new id. The caller moves everything there, and sends again."""

    def __init__(self, chat: str) -> None:
        super().__init__(f"the group has moved to {chat}")
        self.chat = chat


class Channel(ABC):
    """One bot on one platform. Every call to the platform has a time limit of its own.

    One from another package names its `Options`, and is made as `TheChannel(name, options)`.
    """

    name: str
    abilities: Abilities

    @abstractmethod
    async def listen(self, receiver: Receiver) -> None:
        """Connect and pass events on, until cancelled or the connection stops making progress.

        It raises `ChannelError` then, and is called again after a backoff. It may reconnect by
        itself only where the platform replays what was missed.
        """

    @abstractmethod
    def render(self, markdown: str) -> list[Part]:
        """The messages that show this text, each within the platform's limit; none if blank."""

    @abstractmethod
    async def send(
        self, address: Address, part: Part, buttons: Sequence[Button], *, key: str, doubtful: bool
    ) -> str:
        """Post a message that pings nobody and previews no link, and return its id.

        `key` is the same for each try at the same message. `doubtful` says that an earlier try
        may have arrived, perhaps with other content: where the platform lets us find it, bring
        that message up to date and return its id instead of posting again.
        """

    async def send_file(
        self, address: Address, file: File, data: bytes, *, key: str, doubtful: bool
    ) -> str | None:
        """Post a file, as a picture if it is one. `key` and `doubtful` are as for `send`.

        A channel that can list `copies` returns the file's id as that method would give it.
        """
        raise Undeliverable("this channel takes no files")

    async def copies(self, address: Address, content: Part | File) -> list[str] | None:
        """Before a doubtful send: the ids of our latest messages that it could duplicate.

        The list is empty if `send` is sure to find an earlier try, and None if the platform gives
        no way to look. Unless a repeat can be ruled out, people are told that it may be one.
        """
        return None

    def can_edit_in(self, part: Part) -> bool:
        """False if `edit` would show less than `send`. An answer then replaces its preview."""
        return True

    async def download(self, attachment: Json, limit: int) -> bytes:
        """The bytes of an attachment that this channel made. May also raise `Unfetchable`."""
        raise Undeliverable("this channel fetches no files")

    @abstractmethod
    async def edit(
        self, address: Address, message_id: str, part: Part, buttons: Sequence[Button]
    ) -> None:
        """Replace a message's text and buttons. An edit that changes nothing succeeds."""

    @abstractmethod
    async def delete(self, address: Address, message_id: str) -> None: ...

    async def typing(self, address: Address, message_id: str, *, on: bool) -> None:
        """Show, or take down, a sign that we are working on the person's message."""
        return

    async def thread(self, incoming: Incoming, limit: int) -> list[Quote]:
        """What came before a message in its thread, oldest first: the root and the latest rest.

        Only asked of one that stands in a thread, and did not open it. A channel that `catches_up`
        is asked again at later mentions, so its quotes should have `sent_at` and `ours`.
        """
        return []

    def history(self, place: Address, after: str) -> AsyncIterator[Incoming]:
        """People's messages in a chat or thread since the one with this id, oldest first."""
        raise NotImplementedError  # Only asked of a channel that `catches_up`.

    async def reread(self, address: Address, message_id: str) -> Incoming | None:
        """A message as it now stands, or None if there is no telling. `address` is its answer's.

        Raises `MessageGone` only if it has been deleted. Only asked of a channel that `catches_up`.
        """
        return None

    async def chats(
        self, since: float, people: Sequence[str], known: Sequence[Address]
    ) -> list[Address]:
        """The chats in which, or in whose threads, someone may have written since this time.

        For what the platform will not list, `known` are the chats that we read anyway, and
        `people` are those who may use the bot and whose direct chat is not among them.
        """
        raise NotImplementedError

    async def activity(
        self, chat: Address, since: float, threads: Sequence[Address]
    ) -> list[Address]:
        """Which of a chat and its threads are worth reading from this time on. It should cost
        about one request. `threads` are those that we know: return any that you cannot rule out."""
        raise NotImplementedError

    def cursor_at(self, moment: float) -> str:
        """The id that a message sent at this time would have, for `history` to start after."""
        raise NotImplementedError

    async def check(self, *, alone: bool) -> AsyncIterator[Finding]:
        """For `sayso doctor`, in place of `listen`. It takes no event and changes nothing.

        Unless `alone`, a gateway may be using this bot, and must notice nothing.
        """
        yield Finding("ok", "This type of channel has no checks of its own.")

    @abstractmethod
    async def close(self) -> None: ...
