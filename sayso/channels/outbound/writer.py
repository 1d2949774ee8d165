"""Writes one outbox message to its chat, and avoids or labels duplicates after a failed send.

A long text is shown as several parts. To make a slot show its text, the writer sends the missing
parts, edits the changed parts and deletes the surplus. The id of each part is stored before the
next part is sent, so a crash can repeat at most one part.
"""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from sayso.channels.caches import BoundedCache
from sayso.channels.files import megabytes
from sayso.channels.markup import Part
from sayso.channels.port import (
    Channel,
    ChannelError,
    MarkupRefused,
    MessageGone,
    RateLimited,
    Undeliverable,
    Unreachable,
)
from sayso.runtime.chats import outbox
from sayso.runtime.core.i18n import Text, tr, use_language
from sayso.runtime.core.records import OutboxMessage, Run, SentMessage
from sayso.runtime.core.values import Button, File, digest
from sayso.runtime.engine import Engine

LONG_TEXT = 20_000  # A longer text is rendered in a thread, so that other chats are not held up.
MAX_UNCONFIRMED = 10_000


class UnconfirmedSends:
    """The slots whose last send may have reached the chat, although no confirmation came back.

    Nothing is stored for an ordinary send. After a crash, the first pending message of every chat
    counts as unconfirmed. An orderly stop saves the exact list for the next start.
    """

    def __init__(self, engine: Engine, channel: str) -> None:
        self._engine, self._channel = engine, channel
        # A slot's value is False if only a preview was being sent.
        self._slots: BoundedCache[bool] = BoundedCache(MAX_UNCONFIRMED)

    def may_repeat(self, slot: str) -> bool:
        """Return whether the slot's message itself may have arrived, and not only its preview."""
        return self._slots.get(slot, False)

    def add(self, slot: str, *, preview: bool) -> None:
        self._slots[slot] = self.may_repeat(slot) or not preview

    def confirm(self, slot: str) -> None:
        self._slots.pop(slot, None)

    @contextlib.contextmanager
    def track(self, slot: str, *, preview: bool = False) -> Iterator[bool]:
        """Record the outcome of a send. Yields whether an earlier try may have arrived."""
        try:
            yield slot in self._slots
        except (RateLimited, MarkupRefused, Undeliverable, Unreachable):
            raise  # This try certainly did not arrive.
        except BaseException:  # This includes a cancellation.
            self.add(slot, preview=preview)
            raise
        self.confirm(slot)

    async def load(self, first_slots: Iterable[str]) -> None:
        """Load the saved list. Without one, use the slot of each chat's first pending message."""
        saved = await self._engine.read(partial(outbox.unconfirmed_slots, channel=self._channel))
        if saved is None:
            self._slots.update(dict.fromkeys(first_slots, True))
            return
        saved_at, slots = saved
        if self._engine.node.last_restore.is_after(saved_at):  # The list came from a backup.
            slots = dict.fromkeys(first_slots, True)
        self._slots.update(slots)
        # The saved list is true only until the next send.
        await self._engine.write(partial(outbox.clear_unconfirmed_slots, channel=self._channel))

    async def save(self) -> None:
        """Store the list. Call this only when nothing more will be sent."""
        await self._engine.write(
            partial(outbox.save_unconfirmed_slots, channel=self._channel, slots=self._slots)
        )


class MessageWriter:
    def __init__(self, engine: Engine, channel: Channel, unconfirmed: UnconfirmedSends) -> None:
        self._engine, self._channel, self._unconfirmed = engine, channel, unconfirmed

    async def deliver(self, message: OutboxMessage) -> None:
        if message.file:
            await self._send_file(message, message.file)
        else:
            await self._show_text(message)
        self._unconfirmed.confirm(message.slot)
        await self._engine.write_with_retry(partial(outbox.mark_delivered, message))

    async def preview(self, run: Run, slot: str, text: str) -> None:
        """Show the beginning of an unfinished answer, in the slot that the answer will fill."""
        assert run.address
        message = await self._engine.read(partial(outbox.preview_message, run=run, slot=slot))
        has_moved = message.lane != run.address.key  # The group got a new id during the run.
        if has_moved or message.status != "standing":
            return
        if parts := self._channel.render(f"{text} …"):
            ids_before = [sent.message_id for sent in message.shown]
            await self._show_part(message, 0, parts[0], ())
            if ids_before != [sent.message_id for sent in message.shown]:
                # Store no digest, since later edits of a preview are not stored.
                message.shown = tuple(replace(sent, digest="") for sent in message.shown)
                await self._engine.write_with_retry(partial(outbox.record_sent_parts, message))

    async def _send_file(self, message: OutboxMessage, file: File) -> None:
        if file.size > (limit := self._channel.abilities.upload_bytes):
            sizes = Text(
                "it is {size}, and this platform takes {limit}",
                size=megabytes(file.size),
                limit=megabytes(limit),
            )
            raise Undeliverable(sizes)
        path = self._engine.config.workspaces.root / file.key
        try:
            data = await asyncio.to_thread(path.read_bytes)
        except OSError as error:
            raise Undeliverable(f"my copy cannot be read ({error.strerror})") from None
        if not data:
            raise Undeliverable("it is empty")
        # The name goes into an HTTP header, which cannot hold control characters.
        file = replace(file, name="".join(c if c.isprintable() else " " for c in file.name))
        copies = await self._earlier_copies(message, file)
        with self._unconfirmed.track(message.slot) as doubtful:
            sent_id = await self._channel.send_file(
                message.address, file, data, key=message.slot, doubtful=doubtful
            )
        if _may_be_duplicate(sent_id, copies):
            await self._send_warning(message, message.slot)

    async def _show_text(self, message: OutboxMessage) -> None:
        parts = await self._render(self._engine.config.cipher.text_of(message))
        for index, part in enumerate(parts):
            is_last = index == len(parts) - 1
            # The buttons go on the last part, so that nobody decides before seeing the whole text.
            buttons = message.buttons if is_last else ()
            changed = await self._show_part(message, index, part, buttons)
            if changed and not is_last:
                await self._engine.write_with_retry(partial(outbox.record_sent_parts, message))
        for surplus in message.shown[len(parts) :]:
            with contextlib.suppress(MessageGone):
                await self._channel.delete(message.address, surplus.message_id)
        message.shown = message.shown[: len(parts)]

    async def _render(self, text: str) -> list[Part]:
        if len(text) > LONG_TEXT:
            return await asyncio.to_thread(self._channel.render, text)
        return self._channel.render(text)

    async def _show_part(
        self, message: OutboxMessage, index: int, part: Part, buttons: Sequence[Button]
    ) -> bool:
        """Update one part in the chat and in `message.shown`. Return whether it had to change."""
        wanted = digest(part.plain, part.rich, buttons)
        earlier = message.shown[index] if index < len(message.shown) else None
        if earlier and earlier.digest == wanted:
            return False
        try:
            sent_id = await self._edit_or_send(message, index, earlier, part, buttons)
        except MarkupRefused:
            sent_id = await self._edit_or_send(message, index, earlier, Part(part.plain), buttons)
        sent = SentMessage(sent_id, wanted)
        message.shown = (*message.shown[:index], sent, *message.shown[index + 1 :])
        return True

    async def _edit_or_send(
        self,
        message: OutboxMessage,
        index: int,
        earlier: SentMessage | None,
        part: Part,
        buttons: Sequence[Button],
    ) -> str:
        """Edit the earlier version of a part if possible, or else send it. Return its id."""
        key = f"{message.slot}.{index}"
        if earlier:
            replaces_preview = not earlier.digest and not _is_preview(message)
            with contextlib.suppress(MessageGone):
                if not replaces_preview or self._channel.can_edit_in(part):
                    await self._channel.edit(message.address, earlier.message_id, part, buttons)
                    return earlier.message_id
                await self._channel.delete(message.address, earlier.message_id)
            key += f".{earlier.message_id}"  # This is a new message, not a retry of the old one.
        return await self._send_part(message, index, part, buttons, key)

    async def _send_part(
        self, message: OutboxMessage, index: int, part: Part, buttons: Sequence[Button], key: str
    ) -> str:
        """Send a part, with a warning if it may duplicate an earlier try. Return its id."""
        address, preview = message.address, _is_preview(message)
        copies = [] if preview else await self._earlier_copies(message, part)
        with_warning = await self._with_warning(message, index, part) if copies != [] else None
        # If the platform cannot be searched for copies, the warning is included from the start.
        content = with_warning if with_warning and copies is None else part
        with self._unconfirmed.track(message.slot, preview=preview) as doubtful:
            sent_id = await self._channel.send(
                address, content, buttons, key=key, doubtful=doubtful
            )
        if content is part and _may_be_duplicate(sent_id, copies):
            if with_warning:
                with contextlib.suppress(ChannelError):  # A retry would send a third copy.
                    await self._channel.edit(address, sent_id, with_warning, buttons)
            else:
                await self._send_warning(message, key)
        return sent_id

    async def _earlier_copies(
        self, message: OutboxMessage, content: Part | File
    ) -> list[str] | None:
        """Return the ids of the messages that this send could duplicate, or None if unknown."""
        if not self._unconfirmed.may_repeat(message.slot):
            return []
        return await self._channel.copies(message.address, content)

    def _warning(self) -> str:
        with use_language(self._engine.config.languages.get(self._channel.name, "en")):
            return tr("(This may be a repeat: I could not tell whether my first try arrived.)")

    async def _with_warning(self, message: OutboxMessage, index: int, part: Part) -> Part | None:
        """Return the part with the warning at its end, if it is the last part and has room."""
        text = self._engine.config.cipher.text_of(message)
        parts = await self._render(f"{text}\n\n{self._warning()}")
        if len(parts) != index + 1 or parts[index].plain == part.plain:
            return None
        return Part(parts[index].plain) if part.rich is None else parts[index]

    async def _send_warning(self, message: OutboxMessage, key: str) -> None:
        """Send the warning as a separate message, right after the possible duplicate."""
        part = self._channel.render(self._warning())[0]
        with contextlib.suppress(ChannelError):  # A retry would send a third copy.
            await self._channel.send(message.address, part, (), key=f"{key}.repeat", doubtful=False)


def _is_preview(message: OutboxMessage) -> bool:
    """Return whether the message being written is a preview. Any other message is pending."""
    return message.status == "standing"


def _may_be_duplicate(sent_id: str | None, copies: list[str] | None) -> bool:
    return copies is None or (bool(copies) and sent_id not in copies)
