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
