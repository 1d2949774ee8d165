"""Make a slot in a chat show a text: send what is missing, edit what differs, delete the rest.

Each message's id is stored before the next is sent, so a crash can repeat one message at most.
"""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from sayso.channels.caches import Recent
from sayso.channels.files import megabytes
from sayso.channels.markup import Part
from sayso.channels.port import (
    Channel,
    ChannelError,
    MarkupRefused,
    MessageGone,
    RateLimited,
    Undeliverable,
)
from sayso.runtime.engine import Engine
from sayso.runtime.records import Post, Run, Shown
from sayso.runtime.values import Button, File, digest
from sayso.runtime.work import Work, insist

LONG_TEXT = 20_000  # Rendering more than this would hold up the other chats.
MAX_DOUBTS = 10_000


class Screen:
    def __init__(self, engine: Engine, channel: Channel) -> None:
        self._engine, self._channel = engine, channel
        self._doubted: Recent[None] = Recent(MAX_DOUBTS)

    def doubt(self, slot: str) -> None:
        """The slot's next message may have been sent without our hearing of it."""
        self._doubted[slot] = None

    async def deliver(self, post: Post) -> None:
        await (self._send_file(post, post.file) if post.file else self._show_text(post))
        self._doubted.pop(post.slot, None)
        await insist(self._engine.deps, partial(_delivered, post), shared=not _changes(post))

    async def _send_file(self, post: Post, file: File) -> None:
        if file.size > (limit := self._channel.abilities.upload_bytes):
            sizes = f"it is {megabytes(file.size)}, and this platform takes {megabytes(limit)}"
            raise Undeliverable(sizes)
        try:
            data = await asyncio.to_thread(
                (self._engine.deps.workspaces.root / file.key).read_bytes
            )
        except OSError as error:
            raise Undeliverable(f"my copy cannot be read ({error.strerror})") from None
        if not data:
            raise Undeliverable("it is empty")
        # The name goes in a header.
        file = replace(file, name="".join(c if c.isprintable() else " " for c in file.name))
        with self._sending(post.slot) as doubtful:
            await self._channel.send_file(
                post.address, file, data, key=post.slot, doubtful=doubtful
            )

    async def _show_text(self, post: Post) -> None:
        if len(post.text) > LONG_TEXT:
            parts = await asyncio.to_thread(self._channel.render, post.text)
        else:
            parts = self._channel.render(post.text)
        for number, part in enumerate(parts):
            last = number == len(parts) - 1
            # Buttons come only after the whole of what they decide.
            if await self._show(post, number, part, post.buttons if last else ()) and not last:
                await insist(self._engine.deps, partial(_remember, post))
        for surplus in post.shown[len(parts) :]:
            with contextlib.suppress(MessageGone):
                await self._channel.delete(post.address, surplus.message_id)
        post.shown = post.shown[: len(parts)]

    async def preview(self, run: Run, slot: str, text: str) -> None:
        assert run.address
        post = await self._engine.read(lambda tx: tx.outbox.get(slot=slot)) or Post(
            tenant=run.tenant,
            slot=slot,
            session_id=run.session_id,
            lane=run.address.key,
            address=run.address,
            text="",
            status="standing",
            created_at=run.created_at,
        )
        if post.status == "standing" and (parts := self._channel.render(f"{text} …")):
            known = [shown.message_id for shown in post.shown]
            await self._show(post, 0, parts[0], ())
            if known != [shown.message_id for shown in post.shown]:
                # No digest, since later edits of a preview are not stored.
                post.shown = tuple(replace(shown, digest="") for shown in post.shown)
                await insist(self._engine.deps, partial(_remember, post), shared=True)

    async def _show(self, post: Post, number: int, part: Part, buttons: Sequence[Button]) -> bool:
        """Bring one message up to date, in `post.shown` too. Returns whether it had to change."""
        wanted = digest(part.plain, part.rich, buttons)
        earlier = post.shown[number] if number < len(post.shown) else None
        if earlier and earlier.digest == wanted:
            return False
        try:
            message_id = await self._put(post, number, earlier, part, buttons)
        except MarkupRefused:
            message_id = await self._put(post, number, earlier, Part(part.plain), buttons)
        post.shown = (*post.shown[:number], Shown(message_id, wanted), *post.shown[number + 1 :])
        return True

    async def _put(
        self, post: Post, number: int, earlier: Shown | None, part: Part, buttons: Sequence[Button]
    ) -> str:
        key = f"{post.slot}.{number}"
        if earlier:
            try:
                await self._channel.edit(post.address, earlier.message_id, part, buttons)
            except MessageGone:
                key += f".{earlier.message_id}"
            else:
                return earlier.message_id
        with self._sending(post.slot) as doubtful:
            return await self._channel.send(post.address, part, buttons, key=key, doubtful=doubtful)

    @contextlib.contextmanager
    def _sending(self, slot: str) -> Iterator[bool]:
        """Gives whether an earlier try may have arrived, and notes if this one may have."""
        try:
            yield slot in self._doubted
        except ChannelError as error:
            if not isinstance(error, RateLimited | MarkupRefused):
                self.doubt(slot)
            raise


def _remember(post: Post, work: Work) -> None:
    """By slot, since the row may have been replaced by a newer text meanwhile."""
    if not work.tx.outbox.update({"slot": post.slot}, shown=post.shown) and not post.id:
        work.tx.outbox.add(post)


def _changes(post: Post) -> bool:
    """If so, another node may be replacing its row just now."""
    return bool(post.buttons or post.lasting)


def _delivered(post: Post, work: Work) -> None:
    outbox = work.tx.outbox
    if _changes(post):
        outbox.update({"id": post.id}, status="standing")
    elif outbox.delete(id=post.id):
        return
    _remember(post, work)
