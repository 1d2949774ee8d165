"""The port through which a chat channel held by this node hears of work for it."""

from collections.abc import Callable
from typing import Protocol

from sayso.runtime.hub import Draft
from sayso.runtime.records import Run
from sayso.runtime.values import Address, Json


class Outlet(Protocol):
    @property
    def problem(self) -> str | None:
        """Why it does not work."""

    def deliver(self, address: Address) -> None:
        """The outbox has something new for this address."""

    def follow(self, run: Run, draft: Draft) -> None:
        """Show that the run is at work, and its text so far, until the draft closes."""

    async def download(self, attachment: Json, limit: int) -> bytes:
        """An attachment's bytes, if there are at most `limit`. Raises `Unfetchable`."""

    def behind(self, address: Address, sent_at: float) -> bool:
        """Whether messages sent there before this time may still be fetched."""

    def when_caught_up(self, address: Address, callback: Callable[[], None]) -> None: ...
