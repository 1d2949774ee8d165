"""The interface of the simulated platform that a channel's author writes for the contract tests."""

from collections.abc import Sequence
from typing import Any, Protocol

from sayso.channels.port import Channel


class Post(Protocol):
    """A message as people see it."""

    @property
    def id(self) -> str: ...

    @property
    def chat(self) -> str:
        """The chat's id. For a direct message, this is the person's id."""

    @property
    def text(self) -> str: ...

    @property
    def buttons(self) -> Sequence[str]:
        """The labels of the message's buttons."""


class Platform(Protocol):
    """A simulated platform, on which a test acts as people would."""

    def channel(self, name: str, /) -> Channel:
        """Return a new instance of the channel under test, set to connect to this platform."""

    def user(self, number: int, /) -> str:
        """Return the id of a person whose display name is `User <number>`."""

    async def say(self, user: str, text: str, /, *, redeliver: bool = False) -> Post:
        """Send the bot a direct message. With `redeliver`, its event comes twice."""

    async def click(self, user: str, post: Any, label: str, /) -> str | None:
        """Press a button on one of `messages`, and return the line that the person is shown."""

    def messages(self) -> Sequence[Post]:
        """Return the bot's messages in their current state, oldest first."""

    def block(self, user: str, /) -> None:
        """From now on, refuse the bot's messages to this person."""

    async def hang_up(self) -> None:
        """End the connection that delivers events, in a way that cannot be resumed."""


class GroupPlatform(Platform, Protocol):
    """A platform with group chats, for `GroupContract`."""

    def group(self) -> str:
        """Return the id of a group that the bot and every user are in."""

    async def say(
        self,
        user: str,
        text: str,
        /,
        *,
        redeliver: bool = False,
        group: str | None = None,
        thread: str | None = None,
        mention: bool = False,
        reply_to: Any = None,
    ) -> Post:
        """Write in a group, perhaps mentioning the bot, or reply to one of `messages`."""

    async def open_thread(self, user: str, group: str, text: str, /) -> str | None:
        """Start a thread without addressing the bot. Return its id, or None if there are none."""

    def messages(self, chat: str | None = None, thread: str | None = None, /) -> Sequence[Post]:
        """Return the bot's messages, or only those in one chat or in one of its threads."""


class FilePlatform(Platform, Protocol):
    """A platform with files, for `FileContract`."""

    async def send_file(self, user: str, name: str, data: bytes, /) -> Post:
        """Send the bot a file in a direct message."""

    def files(self) -> Sequence[tuple[str, bytes]]:
        """Return the name and the bytes of each file that the bot has sent, oldest first."""
