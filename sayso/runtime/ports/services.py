"""The ports for smaller services: attachments, cron times, backups and the shared queue."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol
from zoneinfo import ZoneInfo

from sayso.runtime.core.values import File, Json, Person
from sayso.runtime.ports.tool import ToolContext

# Downloads an attachment from its platform, up to a size limit. Raises `Unfetchable`.
Download = Callable[[Json, int], Awaitable[bytes]]


class Unfetchable(Exception):
    """An attachment cannot be downloaded. The message tells its sender why."""


@dataclass(frozen=True, slots=True)
class Unpacked:
    """A message's attachments, in the form in which a model can use them."""

    text: str  # Appended to the person's own text.
    images: tuple[File, ...] = ()
    notices: tuple[str, ...] = ()  # Tells the person about each file that could not be used.


class Unpacker(Protocol):
    """Turns attachments into files in the workspace, and into text and images for the model."""

    async def unpack(
        self, attachments: Sequence[Json], context: ToolContext, download: Download | None
    ) -> Unpacked:
        """Unpack attachments. A bad file never raises an error, and the call is safe to repeat.

        An attachment has a `name`, and may have `size`, `mediaType` and `voice`, all as claimed by
        the sender. One with `ref` must be downloaded. One with `key` is already in the
        `Workspaces`.
        """


class Calendar(Protocol):
    """Computes when schedules are due."""

    def default_zone(self) -> str:
        """Return the time zone for a schedule that names none."""

    def times(self, cron: str, zone: ZoneInfo, after: float) -> Iterator[float]:
        """Yield a cron expression's times after `after`, in order.

        Raises `Invalid` for a bad one.
        """


class Backups(Protocol):
    """The copies of the database in the data folder.

    Both methods block, so call them in a thread.
    """

    def erase(self, by: Person, person_id: str) -> int:
        """Erase a person from each copy. Returns how many copies were changed."""

    def expire(self, before: float) -> None:
        """Delete the automatic backups that were made before this time."""


class Broker(Protocol):
    """A server that carries the queue or signals. While it has a problem, work only slows down."""

    @property
    def name(self) -> str:
        """The product's name. In lower case, it is the broker's key in health reports."""

    @property
    def problem(self) -> str | None: ...


class Queue(Protocol):
    """The queue through which `submit` wakes a node. The work itself is in the store.

    An offer may be lost or repeated, because the engine also polls the store for waiting work.
    """

    def offer(self, session_id: str) -> None:
        """Tell any one node that this session has work. This never waits and never raises."""

    async def take(self) -> str:
        """Wait for the oldest offer that no node has taken, even through an outage."""

    async def close(self) -> None: ...
