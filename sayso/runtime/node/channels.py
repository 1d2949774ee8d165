"""The ports of a chat channel: how a node holds it, and how it then hears of work for it."""

from collections.abc import Callable, Mapping
from typing import Protocol

from sayso.runtime.core.records import Run
from sayso.runtime.core.values import Address, Json
from sayso.runtime.node.hub import Draft

Reply = tuple[int, str]  # A status, and JSON or nothing; with an error, the reason.


class ManagedChannel(Protocol):
    """A channel, which one node at a time holds. It can be started again after it has stopped."""

    @property
    def problem(self) -> str | None:
        """Why it does not work."""

    async def start(self) -> None:
        """Become the engine's `Outlet` for it."""

    async def run(self) -> None: ...

    async def wind_down(self) -> None:
        """Before a planned move to another node: take on no more work, and finish sending."""

    async def stop(self) -> None:
        """At once: another node may be about to take over."""

    def refusal(self, headers: Mapping[str, str], body: bytes) -> str | None:
        """Why a request to its webhook is not the platform's. Any node can tell."""

    async def posted(self, headers: Mapping[str, str], body: bytes) -> Reply:
        """Take a request to its webhook."""


class ChannelSender(Protocol):
    def deliver(self, address: Address) -> None:
        """The outbox has something new for this address."""

    def follow(self, run: Run, draft: Draft) -> None:
        """Show that the run is at work, and its text so far, until the draft closes."""

    async def download(self, attachment: Json, limit: int) -> bytes:
        """An attachment's bytes, if there are at most `limit`. Raises `Unfetchable`."""

    def behind(self, address: Address, sent_at: float) -> bool:
        """Whether messages sent there before this time may still be fetched."""

    def when_caught_up(self, address: Address, callback: Callable[[], None]) -> None: ...
