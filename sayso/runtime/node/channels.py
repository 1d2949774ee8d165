"""The interfaces through which a node manages a chat channel and passes work to it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from sayso.runtime.core.records import Run
from sayso.runtime.core.values import Address, Json
from sayso.runtime.node.hub import Draft

# An HTTP status with a JSON or empty body. For an error, the body is the reason.
Reply = tuple[int, str]


@dataclass(frozen=True, slots=True)
class ChatLine:
    """One message of a chat's history, as a model may see it."""

    author: str
    text: str
    sent_at: float


class ChatDirectory(Protocol):
    """What a platform can tell about a channel's chats. Each request may raise `Conflict`."""

    @property
    def reads_history(self) -> bool: ...

    @property
    def problems(self) -> Mapping[str, str]:
        """For each chat in the settings that cannot be used, by its id, the reason."""

    def known_name(self, chat: str) -> str | None:
        """Return the name that a group chat had when it was last looked up."""

    async def look_up(self, chat: str) -> None:
        """Check that this is a group chat that the bot is in."""

    async def ids_named(self, name: str) -> list[str]:
        """Return the ids of the bot's group chats that have this name."""

    async def may_write(self, chat: str, user: str) -> bool:
        """Whether the platform confirms that this user can write in the group chat."""

    async def recent(self, place: Address, limit: int) -> list[ChatLine]:
        """Return the latest messages of a chat or thread, oldest first."""


class ManagedChannel(Protocol):
    """A channel as its node manages it. One node holds it at a time, and it can be restarted."""

    @property
    def directory(self) -> ChatDirectory: ...

    @property
    def problem(self) -> str | None:
        """Why the channel is not working, or None if it is."""

    @property
    def sending_problem(self) -> str | None:
        """Why the platform has lately refused a message, as for a rate limit, if it has."""

    @property
    def has_webhook(self) -> bool: ...

    @property
    def can_mention(self) -> bool:
        """Whether a message in a group chat can notify a person."""

    @property
    def group_problems(self) -> Mapping[str, str]:
        """Why each of the platform's groups that cannot be looked up cannot be, by its name."""

    async def link_to(self, address: Address) -> str | None:
        """Return a web address that opens a chat or thread, if one can be had just now."""

    async def start(self) -> None:
        """Register as this channel's `ChannelSender` on the node."""

    async def run(self) -> None:
        """Stay connected to the platform, until cancelled."""

    async def wind_down(self) -> None:
        """Accept no more work and finish sending, before a planned move to another node."""

    async def stop(self) -> None:
        """Stop at once, because another node may be about to take over."""

    def refusal(self, headers: Mapping[str, str], body: bytes) -> str | None:
        """Return why a webhook request is not authentic, or None if it is.

        Any node can check this.
        """

    async def posted(self, headers: Mapping[str, str], body: bytes) -> Reply:
        """Handle a request to the channel's webhook."""


class ChannelSender(Protocol):
    """The part of a connected channel that the runtime calls."""

    def deliver(self, address: Address) -> None:
        """Send the new messages that the outbox has for this address."""

    def follow(self, run: Run, draft: Draft) -> None:
        """Show that the run is working, and preview its text, until the draft closes."""

    async def download(self, attachment: Json, limit: int) -> bytes:
        """Download an attachment of at most `limit` bytes. Raises `Unfetchable`."""

    async def is_open_thread(self, address: Address) -> bool:
        """Whether everyone in a chat can read this thread of it. False if that is not known."""

    def behind(self, address: Address, sent_at: float) -> bool:
        """Whether the channel may still fetch missed messages that were sent before this time."""

    def when_caught_up(self, address: Address, callback: Callable[[], None]) -> None:
        """Call back once the channel has fetched this chat's missed messages."""
