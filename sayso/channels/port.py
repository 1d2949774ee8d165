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
from sayso.runtime.findings import Finding
from sayso.runtime.values import Address, Button, File, Json


@dataclass(frozen=True, slots=True)
class Quote:
    """Someone's earlier message, a bot's too."""

    id: str
    author: str
    text: str
    files: tuple[Json, ...] = ()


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
    forwarded_from: str | None = None  # Who wrote `text`, if the sender only passed it on.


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


class Receiver(Protocol):
    """The shared way in. When `message` or `click` returns, the event is stored: acknowledge it
    then, never before. If either raises, do not acknowledge, and let the error end `listen`."""

    def connected(self) -> None:
        """Events now flow, and sending works."""

    async def message(self, incoming: Incoming) -> None:
        """Call this in the platform's order. Calls may overlap; they are stored in the order in
        which they began, so a batch can be passed to `asyncio.gather` and share one commit."""

    async def click(self, click: Click) -> str:
        """Returns a short line to show to the one who clicked."""


class ChannelError(Exception):
    """The platform could not be reached, or failed. It may pass; a send may have arrived."""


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
    ) -> None:
        """Post a file, as a picture if it is one. `key` and `doubtful` are as for `send`."""
        raise Undeliverable("this channel takes no files")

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

        Only asked of one that stands in a thread, and did not open it.
        """
        return []

    def history(self, place: Address, after: str) -> AsyncIterator[Incoming]:
        """People's messages in a chat or thread since the one with this id, oldest first."""
        raise NotImplementedError  # Only asked of a channel that `catches_up`.

    async def check(self, *, alone: bool) -> AsyncIterator[Finding]:
        """For `sayso doctor`, in place of `listen`. It takes no event and changes nothing.

        Unless `alone`, a gateway may be using this bot, and must notice nothing.
        """
        yield Finding("ok", "This type of channel has no checks of its own.")

    @abstractmethod
    async def close(self) -> None: ...
