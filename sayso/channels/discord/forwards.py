"""A forward and its comment, which Discord's app posts as two messages, the forward first."""

import asyncio

from sayso.channels import commands
from sayso.channels.inbound import multipart
from sayso.channels.port import Incoming

WAIT_SECONDS = 1


def _is_comment(incoming: Incoming, forward: Incoming) -> bool:
    soon = 0 <= incoming.sent_at - forward.sent_at <= multipart.COMMENT_SECONDS
    apart = incoming.forwards or incoming.reply_to or commands.named(incoming)
    return forward.forwards and incoming.user == forward.user and soon and not apart


def with_comments(history: list[Incoming]) -> list[Incoming]:
    joined: list[Incoming] = []
    for incoming in history:
        if joined and not joined[-1].pieces and _is_comment(incoming, joined[-1]):
            incoming = multipart.join([joined.pop(), incoming])
        joined.append(incoming)
    return joined


class Forwards:
    """Holds a live forward for a moment, in case a comment follows."""

    def __init__(self) -> None:
        self._held: dict[tuple[int, str], tuple[Incoming, asyncio.Future[Incoming]]] = {}

    async def gather(self, channel: int, incoming: Incoming) -> Incoming | None:
        """The message to pass on. None for a comment, which is passed on with its forward."""
        if incoming.edited_at:
            return incoming
        speaker = channel, incoming.user
        if (held := self._held.pop(speaker, None)) and _is_comment(incoming, held[0]):
            held[1].set_result(incoming)
            return None
        if not incoming.forwards:
            return incoming
        comment: asyncio.Future[Incoming] = asyncio.get_running_loop().create_future()
        held = self._held[speaker] = incoming, comment
        try:
            await asyncio.wait([comment], timeout=WAIT_SECONDS)
        finally:
            if self._held.get(speaker) is held:
                del self._held[speaker]
        return multipart.join([incoming, comment.result()]) if comment.done() else incoming
