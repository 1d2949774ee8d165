"""The port that turns attachments into files in the workspace and words for the model."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from sayso.runtime.ports.tool import ToolContext
from sayso.runtime.values import File, Json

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
