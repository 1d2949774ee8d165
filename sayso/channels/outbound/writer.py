"""Make a slot in a chat show a text: send what is missing, edit what differs, delete the rest.

Each message's id is stored before the next is sent, so a crash can repeat one message at most.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from sayso.channels.files import megabytes
from sayso.channels.markup import Part
from sayso.channels.outbound.unconfirmed import UnconfirmedSends
from sayso.channels.port import Channel, ChannelError, MarkupRefused, MessageGone, Undeliverable
from sayso.runtime.core.i18n import Text, tr, use_language
from sayso.runtime.core.records import OutboxMessage, Run, SentMessage
from sayso.runtime.core.values import Button, File, digest
from sayso.runtime.engine import Engine
from sayso.runtime.unit_of_work import UnitOfWork

LONG_TEXT = 20_000  # Rendering more than this would hold up the other chats.


class MessageWriter:
    def __init__(self, engine: Engine, channel: Channel, doubts: UnconfirmedSends) -> None:
        self._engine, self._channel, self._doubts = engine, channel, doubts

    async def deliver(self, post: OutboxMessage) -> None:
        await (self._send_file(post, post.file) if post.file else self._show_text(post))
        self._doubts.settle(post.slot)
        await self._engine.write_with_retry(partial(_delivered, post))

    async def _send_file(self, post: OutboxMessage, file: File) -> None:
        if file.size > (limit := self._channel.abilities.upload_bytes):
            sizes = Text(
                "it is {size}, and this platform takes {limit}",
                size=megabytes(file.size),
                limit=megabytes(limit),
            )
            raise Undeliverable(sizes)
        try:
            data = await asyncio.to_thread(
                (self._engine.config.workspaces.root / file.key).read_bytes
            )
        except OSError as error:
            raise Undeliverable(f"my copy cannot be read ({error.strerror})") from None
        if not data:
            raise Undeliverable("it is empty")
        # The name goes in a header.
        file = replace(file, name="".join(c if c.isprintable() else " " for c in file.name))
        copies = await self._copies(post, file)
        with self._doubts.sending(post.slot) as doubtful:
            sent = await self._channel.send_file(
                post.address, file, data, key=post.slot, doubtful=doubtful
            )
        if copies is None or (copies and sent not in copies):
            await self._send_warning(post, post.slot)

    async def _render(self, text: str) -> list[Part]:
        if len(text) > LONG_TEXT:
            return await asyncio.to_thread(self._channel.render, text)
        return self._channel.render(text)

    async def _show_text(self, post: OutboxMessage) -> None:
        parts = await self._render(self._engine.config.cipher.text_of(post))
        for number, part in enumerate(parts):
            last = number == len(parts) - 1
            # Buttons come only after the whole of what they decide.
            if await self._show(post, number, part, post.buttons if last else ()) and not last:
                await self._engine.write_with_retry(partial(_remember, post))
        for surplus in post.shown[len(parts) :]:
            with contextlib.suppress(MessageGone):
                await self._channel.delete(post.address, surplus.message_id)
        post.shown = post.shown[: len(parts)]

    async def preview(self, run: Run, slot: str, text: str) -> None:
        assert run.address
        post = await self._engine.read(lambda tx: tx.outbox.get(slot=slot)) or OutboxMessage(
            tenant=run.tenant,
            slot=slot,
            session_id=run.session_id,
            lane=run.address.key,
            address=run.address,
            text="",
            status="standing",
            created_at=run.created_at,
        )
        here = post.lane == run.address.key  # Not if the group has moved since the run began.
        if here and post.status == "standing" and (parts := self._channel.render(f"{text} …")):
            known = [shown.message_id for shown in post.shown]
            await self._show(post, 0, parts[0], ())
            if known != [shown.message_id for shown in post.shown]:
                # No digest, since later edits of a preview are not stored.
                post.shown = tuple(replace(shown, digest="") for shown in post.shown)
                await self._engine.write_with_retry(partial(_remember, post))

    async def _show(
        self, post: OutboxMessage, number: int, part: Part, buttons: Sequence[Button]
    ) -> bool:
        """Bring one message up to date, in `post.shown` too. Returns whether it had to change."""
        wanted = digest(part.plain, part.rich, buttons)
        earlier = post.shown[number] if number < len(post.shown) else None
        if earlier and earlier.digest == wanted:
            return False
        try:
            message_id = await self._put(post, number, earlier, part, buttons)
        except MarkupRefused:
            message_id = await self._put(post, number, earlier, Part(part.plain), buttons)
        post.shown = (
            *post.shown[:number],
            SentMessage(message_id, wanted),
            *post.shown[number + 1 :],
        )
        return True

    async def _put(
        self,
        post: OutboxMessage,
        number: int,
        earlier: SentMessage | None,
        part: Part,
        buttons: Sequence[Button],
    ) -> str:
        key, preview = f"{post.slot}.{number}", post.status == "standing"
        if earlier:
            with contextlib.suppress(MessageGone):
                if preview or earlier.digest or self._channel.can_edit_in(part):
                    await self._channel.edit(post.address, earlier.message_id, part, buttons)
                    return earlier.message_id
                await self._channel.delete(post.address, earlier.message_id)
            key += f".{earlier.message_id}"
        copies = [] if preview else await self._copies(post, part)
        marked = await self._marked(post, number, part) if copies != [] else None
        with self._doubts.sending(post.slot, preview=preview) as doubtful:
            shown = marked if marked and copies is None else part
            sent = await self._channel.send(
                post.address, shown, buttons, key=key, doubtful=doubtful
            )
        if shown is part and (copies is None or (copies and sent not in copies)):
            if marked:
                with contextlib.suppress(ChannelError):  # To try again would send a third copy.
                    await self._channel.edit(post.address, sent, marked, buttons)
            else:
                await self._send_warning(post, key)
        return sent

    async def _copies(self, post: OutboxMessage, content: Part | File) -> list[str] | None:
        """The messages that sending this now could duplicate, or None if nobody can tell."""
        if not self._doubts.may_repeat(post.slot):
            return []
        return await self._channel.copies(post.address, content)

    def _warning(self) -> str:
        with use_language(self._engine.config.languages.get(self._channel.name, "en")):
            return tr("(This may be a repeat: I could not tell whether my first try arrived.)")

    async def _marked(self, post: OutboxMessage, number: int, part: Part) -> Part | None:
        """The part with the warning at its end, if it is the post's last and has room for that."""
        text = self._engine.config.cipher.text_of(post)
        parts = await self._render(f"{text}\n\n{self._warning()}")
        if len(parts) != number + 1 or parts[number].plain == part.plain:
            return None
        return Part(parts[number].plain) if part.rich is None else parts[number]

    async def _send_warning(self, post: OutboxMessage, key: str) -> None:
        """As a message of its own, right after the one that it is about."""
        part = self._channel.render(self._warning())[0]
        with contextlib.suppress(ChannelError):  # To try again would send a third copy.
            await self._channel.send(post.address, part, (), key=f"{key}.repeat", doubtful=False)


def _remember(post: OutboxMessage, work: UnitOfWork) -> None:
    """By slot, since the row may have been replaced by a newer text meanwhile.

    If its group has moved meanwhile, these ids mean nothing there.
    """
    outbox = work.tx.outbox
    while not outbox.update({"slot": post.slot, "lane": post.lane}, shown=post.shown):
        lanes = outbox.pluck("lane", slot=post.slot)
        # Otherwise the row was replaced while the update waited for it, so it missed the new one.
        if post.lane not in lanes:
            if not (post.id or lanes):
                outbox.add(post)
            return


def _delivered(post: OutboxMessage, work: UnitOfWork) -> None:
    outbox = work.tx.outbox
    if post.buttons or post.lasting:
        outbox.update({"id": post.id, "lane": post.lane}, status="standing")
    elif outbox.delete(id=post.id):
        return
    _remember(post, work)
