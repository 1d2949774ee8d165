"""A message is stored before its files are fetched. Here they are unpacked for the ledger."""

from collections.abc import Sequence

from sayso.runtime.core.records import Run
from sayso.runtime.core.values import Json
from sayso.runtime.node.local import LocalNode
from sayso.runtime.ports.services import Unpacked, Unpacker
from sayso.runtime.ports.tool import ToolContext

STEERED = "steered"  # The key that marks an attachment which came with a later instruction.


class ChannelMoved(Exception):
    """The run's channel has gone to another node, which alone can download the run's files."""


def own_files(run: Run) -> list[Json]:
    return [file for file in run.attachments if STEERED not in file]


def steered_files(run: Run) -> list[Json]:
    return [file for file in run.attachments if STEERED in file]


async def unpack(
    unpacker: Unpacker | None,
    node: LocalNode,
    run: Run,
    files: Sequence[Json],
    context: ToolContext,
) -> Unpacked:
    if unpacker is None:
        return Unpacked("[Files were attached, but you cannot open any. Say so.]")
    if (channel := run.channel) is None:
        return await unpacker.unpack(files, context, None)
    if (channel_sender := node.senders.get(channel)) is None:
        raise ChannelMoved
    node.downloads[channel] += 1
    try:
        return await unpacker.unpack(files, context, channel_sender.download)
    finally:
        node.downloads[channel] -= 1
