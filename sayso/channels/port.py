"""The public interface between Sayso and the adapter of a chat platform.

An adapter only translates, and declares its platform's limits. Access control, commands,
deduplication, ordering, previews and retries are shared, in `inbound` and `outbound`. An adapter
catches its SDK's exceptions, and raises the errors below instead.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from sayso.channels.markup import Part
from sayso.runtime.approvals.cards import escape
from sayso.runtime.core.diagnostics import Finding
from sayso.runtime.core.values import Address, Button, File, Json, Mention


@dataclass(frozen=True, slots=True)
class Quote:
    """Text that the sender did not write: an earlier message, a forward or a link's preview."""

    id: str
    author: str
    text: str
    files: tuple[Json, ...] = ()
    # The next two fields tell which of a thread's messages the agent has not seen yet.
    sent_at: float = 0
    ours: bool = False  # The bot itself wrote it.


@dataclass(frozen=True, slots=True)
class Incoming:
    """A person's message.

    An adapter passes on every person's message, whether or not it is addressed to the bot. It
    passes on no message that a bot wrote, except those that `Channel.heard_bots` names.
    """

    id: str  # The platform's id. It is unique within the chat, and the same on a redelivery.
    address: Address  # Where the answer belongs.
    user: str
    name: str
    text: str  # As typed, without the platform's escapes, our mention or a command's `@bot`.
    sent_at: float  # Seconds since the epoch, by the platform's clock.
    addressed: bool  # A direct message, a mention, a reply to us, or a native command.
    # It was posted outside any thread, and `address` is the thread that it would start.
    opens_thread: bool = False
    reply_to: Quote | None = None
    files: tuple[Json, ...] = ()  # Made by `files.attachment`. Nothing is fetched yet.
    backlog: bool = False  # It was sent while the bot was not connected.
    in_history: bool = True  # False for a native command, which `history` can never return.
    # The messages that it arrived as, if there were several. See `multipart.join`.
    pieces: tuple["Incoming", ...] = ()
    # Content that the sender did not write. None of it belongs in `text` or `files`.
    shared: tuple[Quote, ...] = ()
    forwards: bool = False  # `shared` holds a message that the sender passed on.
    comment_id: str | None = None  # For a forward: the sender's message that came just ahead of it.
    edited_at: float | None = None  # When its sender last changed it. `sent_at` stays the same.
    # Why the message could not be read in full. It is then dead-lettered, and nothing acts on it.
    fault: Exception | None = None
    # It is `addressed` only as a reply to the bot, or because it is under one of the bot's posts.
    unmentioned: bool = False
    for_others: bool = False  # It speaks to, or replies to, someone other than the bot.
    from_bot: bool = False  # Another bot wrote it. It is then never `addressed`.


@dataclass(frozen=True, slots=True)
class FormField:
    """A text field of a form, which may hold several lines and may be left empty."""

    key: str  # At most 32 letters and digits.
    label: str
    text: str
    hint: str = ""


@dataclass(frozen=True, slots=True)
class Form:
    """A form that fits the channel's `FormLimits`. An adapter may shorten labels, but no text."""

    data: str  # To be returned in the `FilledForm`.
    title: str
    submit: str  # The label of its button.
    fields: tuple[FormField, ...]
    note: str = ""  # Plain text to show with the fields. It counts as one of them.


@dataclass(frozen=True, slots=True)
class FormLimits:
    fields: int
    characters: int  # In one field, counted in UTF-16.


@dataclass(frozen=True, slots=True)
class FilledForm:
    """A form that a person has submitted."""

    user: str
    name: str
    data: str
    texts: Mapping[str, str]  # By the key of each field.


@dataclass(frozen=True, slots=True)
class FormResult:
    """What became of a submitted form. If it was refused, try to keep what the person typed."""

    ok: bool
    line: str = ""  # Plain text to show to that person. It may be empty if the form was accepted.
    key: str | None = None  # The field that is at fault, if one is.


@dataclass(frozen=True, slots=True)
class Click:
    """A click on one of the bot's buttons."""

    user: str
    name: str
    data: str  # The `data` of the button that was clicked.
    # Shows a form to the person who clicked, on a channel that has `forms`. If this raises
    # `ChannelError`, they are asked to type their answer instead.
    open_form: Callable[[Form], Awaitable[None]] | None = field(default=None, compare=False)
    # For a click that is an event in a chat, as a reaction is. Sayso then ignores a redelivery, and
    # posts the line that answers the click to `address` itself.
    id: str = field(default="", compare=False)
    address: Address | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Invitation:
    """A person's request that the bot join a chat, on a platform where it can refuse."""

    id: str  # The same each time that the same invitation is passed on.
    user: str
    name: str
    private: bool  # It is for a direct chat.


@dataclass(frozen=True, slots=True)
class StateEntry:
    """A value that an adapter stores."""

    value: str
    user: str | None = None  # Erasing this person deletes the entry.


@dataclass(frozen=True, slots=True)
class Abilities:
    """A platform's limits, and the optional features that its adapter supports."""

    # How long a typing indicator lasts, or `math.inf` if it lasts until it is removed.
    typing_seconds: float
    preview_seconds: float  # The least time between edits of a preview in a direct message.
    group_preview_seconds: float  # The same, in any other chat.
    # The most previews and typing indicators, over all chats together.
    courtesies_per_minute: float
    upload_bytes: int  # The largest file that the bot can send.
    # Messages that the bot missed must be fetched with `history`. Such a platform may also
    # deliver out of order, so `sent_at` must be exact enough to order a chat's messages.
    catches_up: bool = False
    # How many requests may be spent on finding missed messages in unknown chats. Leave
    # room for live chats. Above 0, the channel must have `chats`, `activity` and `cursor_at`.
    searches_per_minute: float = 0
    # How many threads may be read, if that has its own rate limit. 0 means no limit.
    thread_reads_per_minute: float = 0
    # The line that answers a click is shown as a message, and not as a notice that fades. It is
    # then left out where the chat already shows the outcome.
    answers_clicks_with_messages: bool = False
    # Set if a click can open a form. Without forms, people edit a call by replying to a message,
    # which needs `Incoming.reply_to` with its `text` and `ours`, or by typing a command.
    forms: FormLimits | None = None
    reads_history: bool = False  # The channel has `recent`.
    # `render_with_mentions` notifies people. Otherwise approvers get a direct message.
    mentions: bool = False
    # Messages have `opens_thread`, and `thread` can read any thread. `catches_up` implies this.
    opens_threads: bool = False

    @property
    def has_threads(self) -> bool:
        return self.opens_threads or self.catches_up


class Receiver(Protocol):
    """Takes the events of a channel.

    When a call returns, the event is stored. Acknowledge the event to the platform then, and never
    before. If a call raises, do not acknowledge the event, and let the error end `listen`.
    """

    def connected(self) -> None:
        """Report that events now arrive and that sending works."""

    async def message(self, incoming: Incoming) -> None:
        """Store a message. Call this in the platform's order.

        Calls may overlap. Messages are stored in the order in which the calls began, so a batch can
        be passed to `asyncio.gather` and share one commit.

        Pass an edited message again, with its original id, its new text and `edited_at`.
        """

    async def deleted(self, chat: str, message_id: str) -> None:
        """Report that a message was deleted. `chat` is the chat of the message's `Address`."""

    async def moved(self, chat: str, new_chat: str) -> None:
        """Report that a group has a new id, under which its messages are numbered afresh."""

    async def unreadable(self, error: Exception) -> None:
        """Report an event that could not be translated at all. It is listed for an admin."""

    async def click(self, click: Click) -> str:
        """Store a click, and return a short line to show to the person who clicked.

        For a channel that `answers_clicks_with_messages`, the line may be empty. Show nothing then.
        """

    async def submit(self, form: FilledForm) -> FormResult:
        """Act on a form that `Click.open_form` showed. This can take longer than a click."""

    async def invited(self, invitation: Invitation) -> bool:
        """Return whether to join. Ask again later about a direct chat that was not joined.

        A stranger's invitation to a direct chat asks the admins to let that person in.
        """

    async def notify(self, address: Address, user: str, text: str, *, key: str) -> None:
        """Post plain text that concerns a user, once for each key, if that user has access."""

    async def load_state(self) -> dict[str, str]:
        """Return what `save_state` has stored for this channel, on any node."""

    async def save_state(self, changes: Mapping[str, StateEntry | None]) -> None:
        """Store entries by name in one transaction, encrypted. None deletes an entry.

        Names are not encrypted. Store a position only after the events before it.
        """


class ChannelError(Exception):
    """The platform failed or could not be reached.

    The failure may be temporary. If a send raises this error, the message may still have arrived.
    """


class Unreachable(ChannelError):
    """No connection could be made, so the request certainly did not arrive."""


class Misconfigured(ChannelError):
    """A token is wrong or a permission is missing. The text is one line that names the fix."""


class RateLimited(ChannelError):
    """The platform refused the request, and asks the bot to wait for `wait` seconds."""

    def __init__(self, wait: float, *, everywhere: bool = False, edits_only: bool = False) -> None:
        super().__init__(f"rate limited for {wait:g} s")
        self.wait = wait
        self.everywhere = everywhere  # The limit applies to every chat, not only to this one.
        self.edits_only = edits_only  # New messages may still be sent meanwhile.


class MarkupRefused(ChannelError):
    """The platform refused a message's markup. It may accept the same text without markup."""


class MessageGone(ChannelError):
    """The message to edit or delete no longer exists, or can no longer be changed."""


class Undeliverable(ChannelError):
    """Retrying cannot help: the bot is blocked, the chat is gone or a permission is missing."""


class Moved(Undeliverable):
    """The group has a new id. Sayso moves the group's records to that id, and sends again."""

    def __init__(self, chat: str) -> None:
        super().__init__(f"the group has moved to {chat}")
        self.chat = chat


class Channel(ABC):
    """One bot's connection to one platform. Every call to the platform must have a timeout.

    A channel from another package names its `Options` class, and is created as `TheChannel(name,
    options)`.
    """

    name: str
    abilities: Abilities
    # The other bots whose messages triggers want, as pairs of a chat's id and a bot's id.
    heard_bots: frozenset[tuple[str, str]] = frozenset()

    @abstractmethod
    async def listen(self, receiver: Receiver) -> None:
        """Connect, and pass events to the receiver until cancelled.

        Raise `ChannelError` if the connection stops making progress. The method is then called
        again after a backoff. Reconnect within the method only if the platform replays the events
        that were missed.
        """

    @abstractmethod
    def render(self, markdown: str) -> list[Part]:
        """Split Markdown into messages that fit the platform's limit. Blank text gives none."""

    def render_with_mentions(self, markdown: str, mentions: Sequence[Mention]) -> list[Part]:
        """Like `render`, but turn the texts of these mentions into real ones."""
        for mention in mentions:
            markdown = markdown.replace(mention.text, escape(mention.label))
        return self.render(markdown)

    @abstractmethod
    async def send(
        self, address: Address, part: Part, buttons: Sequence[Button], *, key: str, doubtful: bool
    ) -> str:
        """Post a message that pings only `part.mentions` and previews no link. Return its id.

        `key` is the same for each try at the same message. `doubtful` says that an earlier try may
        have arrived, perhaps with other content. If the platform can find that earlier message,
        update it and return its id instead of posting again.
        """

    async def send_file(
        self, address: Address, file: File, data: bytes, *, key: str, doubtful: bool
    ) -> str | None:
        """Post a file, as a picture if it is one. `key` and `doubtful` are as for `send`.

        A channel that implements `copies` returns the file's id as that method would give it.
        """
        raise Undeliverable("this channel takes no files")

    async def copies(self, address: Address, content: Part | File) -> list[str] | None:
        """Return the ids of the bot's latest messages that a doubtful send could duplicate.

        Return an empty list if `send` is sure to find an earlier try, and None if the platform has
        no way to look. Unless a duplicate can be ruled out, the message carries a warning.
        """
        return None

    def can_edit_in(self, part: Part) -> bool:
        """Return False if `edit` would show less of this part than `send` would.

        An answer's preview is then deleted, and the answer is sent as a new message.
        """
        return True

    async def is_open_thread(self, address: Address) -> bool:
        """Return whether everyone in a chat can read this thread of it, and so may search it."""
        return False

    async def download(self, attachment: Json, limit: int) -> bytes:
        """Return the bytes of an attachment that this channel made. May raise `Unfetchable`."""
        raise Undeliverable("this channel fetches no files")

    @abstractmethod
    async def edit(
        self, address: Address, message_id: str, part: Part, buttons: Sequence[Button]
    ) -> None:
        """Replace a message's text and buttons. An edit that changes nothing succeeds."""

    @abstractmethod
    async def delete(self, address: Address, message_id: str) -> None: ...

    async def link_to(self, address: Address) -> str | None:
        """Return a web address that opens a group chat or a thread, if the platform has one."""
        return None

    async def group_members(self, group: str) -> Collection[str] | None:
        """Return the ids of the users in one of the platform's groups.

        Return None if the group exists but cannot be listed. `is_in_group` is then asked about each
        person. Raise `Undeliverable` if there is no such group, or if the bot may not read it.
        """
        raise Undeliverable("this channel has no groups")

    async def is_in_group(self, group: str, user: str) -> bool:
        return user in (await self.group_members(group) or ())

    async def typing(self, address: Address, message_id: str, *, on: bool) -> None:
        """Show or remove a typing indicator for the person's message with this id."""
        return

    async def thread(self, incoming: Incoming, limit: int) -> list[Quote]:
        """Return the root of a message's thread and the latest earlier replies, oldest first.

        This is called only for a message that is in a thread and did not open it. A channel that
        `opens_threads` is asked again at later mentions, so its quotes should have `sent_at` and
        `ours`.
        """
        return []

    def thread_under(self, address: Address, message_id: str) -> Address | None:
        """Return the thread that a message at this address starts, or None if it can start none."""
        return None

    async def outside_thread(self, address: Address) -> Address:
        """Return where to post so that the same people see a message that can start a thread."""
        return address

    def history(self, place: Address, after: str) -> AsyncIterator[Incoming]:
        """Yield people's messages in a chat or thread after the one with this id, oldest first.

        This is called only on a channel that `catches_up`.
        """
        raise NotImplementedError

    async def reread(self, address: Address, message_id: str) -> Incoming | None:
        """Return the current version of a message, or None if the platform cannot tell.

        `address` is where the message's answer belongs. Raise `MessageGone` only if the message has
        been deleted. This is called only on a channel that `catches_up`.
        """
        return None

    async def chats(
        self, since: float, people: Sequence[str], known: Sequence[Address]
    ) -> list[Address]:
        """Return the chats in which, or in whose threads, someone may have written since then.

        The other arguments help with chats that the platform will not list. `known` are the chats
        that have cursors. `people` are the users with access whose direct chat is not in `known`.
        """
        raise NotImplementedError

    async def activity(
        self, chat: Address, since: float, threads: Sequence[Address]
    ) -> list[Address]:
        """Return which of a chat and its threads may have messages since this time.

        This should cost about one request. `threads` are the threads that have cursors. Return any
        of them that cannot be ruled out.
        """
        raise NotImplementedError

    async def recent(self, place: Address, limit: int) -> list[Quote]:
        """Return the latest messages of a chat or thread, oldest first, with those of bots.

        This is called only on a channel that `reads_history`.
        """
        raise NotImplementedError

    async def group_name(self, chat: str) -> str | None:
        """Return a group chat's name, or None if the platform cannot tell.

        Raise `Undeliverable` if there is no such group, or the bot is not in it.
        """
        return None

    async def group_names(self) -> dict[str, str]:
        """Return the names of the bot's group chats by their ids, if the platform lists them."""
        return {}

    async def may_write(self, chat: str, user: str) -> bool:
        """Return True only if the platform confirms that this user can write in this group."""
        return False

    def cursor_at(self, moment: float) -> str:
        """Return the id that a message sent at this time would have, for `history`."""
        raise NotImplementedError

    async def check(self, *, alone: bool) -> AsyncIterator[Finding]:
        """Check the bot's set-up for `sayso doctor`, without taking an event or changing anything.

        Unless `alone` is true, a gateway may be using this bot, and must not be disturbed.
        """
        yield Finding("ok", "This type of channel has no checks of its own.")

    async def check_group(self, group: str) -> Finding:
        """Check for `sayso doctor` that one of the platform's groups can be looked up."""
        try:
            count = len(await self.group_members(group) or ())
        except Undeliverable as error:
            return Finding("problem", f"The group {group} cannot be looked up: {error}.")
        return Finding("ok" if count else "warning", f"People in the group {group}: {count}.")

    @abstractmethod
    async def close(self) -> None: ...
