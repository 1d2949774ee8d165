"""The port that turns attachments into files in the workspace and words for the model.

The port that says when a schedule is next due.

The port for the copies of the database that lie in the data folder.

The port for the queue that `submit` uses. It carries wake-ups only; the work is in the store.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol
from zoneinfo import ZoneInfo

from sayso.runtime.core.values import File, Json, Person
from sayso.runtime.ports.tool import ToolContext

# Gets an attachment's bytes from its platform, up to a limit. Raises `Unfetchable`.
Download = Callable[[Json, int], Awaitable[bytes]]


class Unfetchable(Exception):
    """An attachment's bytes cannot be had. The text says why, for the person who sent it."""


@dataclass(frozen=True, slots=True)
class Unpacked:
    text: str  # It follows the person's own words.
    images: tuple[File, ...] = ()
    notices: tuple[str, ...] = ()  # For the person: each file that did not get through, and why.


class Unpacker(Protocol):
    async def unpack(
        self, attachments: Sequence[Json], context: ToolContext, download: Download | None
    ) -> Unpacked:
        """Never fails for a bad file, and may be run again after a crash.

        An attachment has a `name`, and perhaps `size`, `mediaType` and `voice`, all as claimed by
        the sender. With `ref` it is to be downloaded; with `key` it is in the `Workspaces` already.
        """


class Calendar(Protocol):
    def default_zone(self) -> str:
        """The name of the zone for a schedule that names none."""

    def times(self, cron: str, zone: ZoneInfo, after: float) -> Iterator[float]:
        """Every time of a cron line after this one, rising. Raises `Invalid` for a bad line."""


class Backups(Protocol):
    """Both methods block, so they run on a thread."""

    def erase(self, by: Person, person_id: str) -> int:
        """Erase a person from each copy. Returns how many copies were changed."""

    def expire(self, before: float) -> None:
        """Delete the copies that Sayso made by itself before this time."""


class Queue(Protocol):
    """An offer may be lost or repeated, as the engine also sweeps the store for waiting work."""

    def offer(self, session_id: str) -> None:
        """Tell some node that this session has work. Never waits, and never raises."""

    async def take(self) -> str:
        """The oldest offer that no node has taken. It waits for one, through any outage."""

    async def close(self) -> None: ...
