"""A message is stored before its files are fetched. Here they are unpacked for the ledger."""

from collections.abc import Sequence

from sayso.runtime.deps import Deps
from sayso.runtime.ports.tool import ToolContext
from sayso.runtime.ports.unpacker import Unpacked
from sayso.runtime.records import Run
from sayso.runtime.values import Json

STEERED = "steered"  # The key that marks an attachment which came with a later instruction.


def own_files(run: Run) -> list[Json]:
    return [file for file in run.attachments if STEERED not in file]


def steered_files(run: Run) -> list[Json]:
    return [file for file in run.attachments if STEERED in file]


async def unpack(deps: Deps, run: Run, files: Sequence[Json], context: ToolContext) -> Unpacked:
    if deps.unpacker is None:
        return Unpacked("[Files were attached, but you cannot open any. Say so.]")
    download = deps.outlets[run.address.channel].download if run.address else None
    return await deps.unpacker.unpack(files, context, download)
