"""The far end of a channel under test, which its author simulates."""

from collections.abc import Sequence
from typing import Any, Protocol

from sayso.channels.port import Channel


class Post(Protocol):
    """Public. A message as people see it."""

    @property
    def id(self) -> str: ...

    @property
    def chat(self) -> str:
        """For a direct message, the person's id."""

    @property
    def text(self) -> str: ...

    @property
    def buttons(self) -> Sequence[str]:
        """Their labels."""


class Platform(Protocol):
    """Public. What people do and see on a simulated platform."""

    def channel(self, name: str, /) -> Channel:
        """A new instance of the channel under test, set to reach this platform."""

    def user(self, number: int, /) -> str:
        """The id of a person whose display name is `User <number>`."""

    async def say(self, user: str, text: str, /, *, redeliver: bool = False) -> Post:
        """Send the bot a direct message. With `redeliver`, its event comes twice."""

    async def click(self, user: str, post: Any, label: str, /) -> str | None:
        """Press a button on one of `messages`, and return the line that the person is shown."""

    def messages(self) -> Sequence[Post]:
        """The bot's messages as they now stand, oldest first."""

    def block(self, user: str, /) -> None:
        """From now on, refuse the bot's messages to this person."""

    async def hang_up(self) -> None:
        """End the connection that events come by, in a way that cannot be resumed."""
