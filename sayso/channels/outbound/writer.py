"""Writes one outbox message to its chat, and avoids or labels duplicates after a failed send.

A long text is shown as several parts. To make a slot show its text, the writer sends the missing
parts, edits the changed parts and deletes the surplus. The id of each part is stored before the
next part is sent, so a crash can repeat at most one part.

A card that needs several parts is shown as a file and an excerpt instead, if the chat takes the
file. The file then counts as the card's first part.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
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
    Moved,
    RateLimited,
    Undeliverable,
    Unreachable,
)
from sayso.runtime.approvals import cards, long_cards
from sayso.runtime.chats import alert_threads, conversations, outbox
from sayso.runtime.core.i18n import Text, tr, use_language
from sayso.runtime.core.records import Decision, OutboxMessage, Run, SentMessage
from sayso.runtime.core.values import Button, File, digest
from sayso.runtime.engine import Engine

log = logging.getLogger(__name__)

LONG_TEXT = 20_000  # A longer text is rendered in a thread, so that other chats are not held up.
MAX_UNCONFIRMED = 10_000
EXCERPT_ROOMS = (2400, 1200, 600, 300, 150)  # Tried in this order, until a card is one message.
MAX_ATTACHMENT_FAILURES = 3  # After this many temporary failures, a long card is sent in parts.
# These stand in `SentMessage.digest` for a card's file, and for a text that has changed since.
ATTACHMENT, OUTDATED = "attachment", "outdated"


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
        self._language = engine.config.languages.get(channel.name, "en")
        self._attachment_failures: BoundedCache[int] = BoundedCache()  # By slot.

    async def deliver(self, message: OutboxMessage) -> None:
        if alert_threads.is_opening(message):
            await self._open_thread(message)
            return
        if message.file:
            await self._send_file(message, message.file)
        else:
            text = self._engine.config.cipher.text_of(message)
            if decision := await self._decision_of(message):
                await self._show_card(message, text, decision)
            else:
                await self._show_text(message, text, await self._render(message, text))
        self._unconfirmed.confirm(message.slot)
        await self._engine.write_with_retry(partial(outbox.mark_delivered, message))

    async def _open_thread(self, message: OutboxMessage) -> None:
        """Post an alert, and move its conversation to the thread under it."""
        channel = self._channel
        message = replace(message, address=await channel.outside_thread(message.address))
        await self._show_text(message, message.text, await self._render(message, message.text))
        self._unconfirmed.confirm(message.slot)
        root = message.shown[0].message_id if message.shown else None
        thread = channel.thread_under(message.address, root) if root else None
        needs_cursor = channel.abilities.has_threads
        await self._engine.write_with_retry(
            partial(alert_threads.mark_opened, message, thread, needs_cursor=needs_cursor)
        )

    async def preview(self, run: Run, slot: str, text: str) -> None:
        """Show the beginning of an unfinished answer, in the slot that the answer will fill."""
        assert run.address
        message = await self._engine.read(partial(outbox.preview_message, run=run, slot=slot))
        has_moved = message.lane != run.address.key  # The group got a new id during the run.
        if has_moved or message.status != "standing":
            return
        if parts := self._channel.render(f"{text} …"):
            ids_before = [sent.message_id for sent in message.shown]
            await self._show_part(message, text, 0, parts[0], ())
            if ids_before != [sent.message_id for sent in message.shown]:
                # Store no digest, since later edits of a preview are not stored.
                message.shown = tuple(replace(sent, digest="") for sent in message.shown)
                await self._engine.write_with_retry(partial(outbox.record_sent_parts, message))

    async def update(self, message: OutboxMessage, text: str, *, is_lasting: bool) -> None:
        """Show a new text in a message that was delivered, and keep its buttons.

        Only the digest of a lasting text is stored, so that frequent edits cost no writes.
        """
        before = message.shown
        await self._show_part(message, text, 0, self._channel.render(text)[0], message.buttons)
        if not is_lasting:
            message.shown = (replace(message.shown[0], digest=OUTDATED), *message.shown[1:])
        if message.shown != before:
            await self._engine.write_with_retry(partial(outbox.record_sent_parts, message))

    # Cards

    async def _decision_of(self, message: OutboxMessage) -> Decision | None:
        """Return the decision about a call that this message is the card of, if it is one."""
        if not (message.text and (decision_id := cards.decision_id_in(message.slot))):
            return None
        query = partial(conversations.decision, decision_id=decision_id)
        decision = await self._engine.read(query, snapshot=False)
        return decision if decision and cards.shows_call(decision) else None

    async def _link_to_origin(self, message: OutboxMessage, decision: Decision) -> str:
        """Return the paragraph with which a copy of a card links to the thread that asked."""
        origin = cards.origin(decision)
        if origin is None or origin.private or origin == message.address:
            return ""
        channel = self._engine.node.channels.get(origin.channel)
        if not (url := channel and await channel.link_to(origin)):
            return ""
        with use_language(self._language):
            return f"\n\n[{tr('Open the conversation')}](<{url}>)"

    async def _show_card(self, message: OutboxMessage, text: str, decision: Decision) -> None:
        """Show a card whole if it is one message, or else as an excerpt with a file if possible."""
        link = await self._link_to_origin(message, decision)
        text += link
        parts = None if cards.is_long(decision) else await self._render(message, text)
        if not message.shown and (parts is None or len(parts) > 1):
            await self._attach(message, decision)
        if message.shown and message.shown[0].digest == ATTACHMENT:
            text, parts = await asyncio.to_thread(self._excerpt, message, decision, link)
        elif parts is None:
            whole = partial(cards.markdown, address=message.address)
            text = await asyncio.to_thread(self._card_text, whole, decision) + link
            parts = await self._render(message, text)
        await self._show_text(message, text, parts)

    async def _attach(self, message: OutboxMessage, decision: Decision) -> None:
        """Send a card's file, and record it as the card's first part. A refusal records nothing."""
        data = (await asyncio.to_thread(self._card_text, long_cards.file_text, decision)).encode()
        file = File(long_cards.file_name(decision), "text/plain", len(data), key="")
        try:
            self._check_size(file)
            sent_id = await self._upload(message, file, data, key=f"{message.slot}.file")
        except (RateLimited, Moved):
            raise
        except ChannelError as error:
            failures = self._attachment_failures.pop(message.slot, 0) + 1
            if not isinstance(error, Undeliverable) and failures < MAX_ATTACHMENT_FAILURES:
                self._attachment_failures[message.slot] = failures
                raise
            log.warning("A card for %s is sent in parts, without a file: %s", message.lane, error)
            return
        message.shown = (SentMessage(sent_id or "", ATTACHMENT),)
        await self._engine.write_with_retry(partial(outbox.record_sent_parts, message))

    def _excerpt(
        self, message: OutboxMessage, decision: Decision, link: str
    ) -> tuple[str, list[Part]]:
        for room in EXCERPT_ROOMS:
            excerpt = partial(long_cards.excerpt, room=room, address=message.address)
            text = self._card_text(excerpt, decision) + link
            if len(parts := self._parts(message, text)) == 1:
                break
        return text, parts

    def _card_text(self, render: Callable[[Decision], str], decision: Decision) -> str:
        with use_language(self._language):
            return self._engine.config.secrets.mask(render(decision))

    # Files

    def _check_size(self, file: File) -> None:
        if file.size > (limit := self._channel.abilities.upload_bytes):
            sizes = Text(
                "it is {size}, and this platform takes {limit}",
                size=megabytes(file.size),
                limit=megabytes(limit),
            )
            raise Undeliverable(sizes)

    async def _send_file(self, message: OutboxMessage, file: File) -> None:
        self._check_size(file)
        path = self._engine.config.workspaces.root / file.key
        try:
            data = await asyncio.to_thread(path.read_bytes)
        except OSError as error:
            raise Undeliverable(f"my copy cannot be read ({error.strerror})") from None
        if not data:
            raise Undeliverable("it is empty")
        # The name goes into an HTTP header, which cannot hold control characters.
        file = replace(file, name="".join(c if c.isprintable() else " " for c in file.name))
        await self._upload(message, file, data, key=message.slot)

    async def _upload(
        self, message: OutboxMessage, file: File, data: bytes, *, key: str
    ) -> str | None:
        copies = await self._earlier_copies(message, file)
        with self._unconfirmed.track(message.slot) as doubtful:
            sent_id = await self._channel.send_file(
                message.address, file, data, key=key, doubtful=doubtful
            )
        if _may_be_duplicate(sent_id, copies):
            await self._send_warning(message, key)
        return sent_id

    # Text

    async def _show_text(self, message: OutboxMessage, text: str, parts: list[Part]) -> None:
        """Make the slot show these parts, which were rendered from `text`."""
        end = (first := _first_text_index(message)) + len(parts)
        for index, part in enumerate(parts, first):
            is_last = index == end - 1
            # The buttons go on the last part, so that nobody decides before seeing the whole text.
            buttons = message.buttons if is_last else ()
            changed = await self._show_part(message, text, index, part, buttons)
            if changed and not is_last:
                await self._engine.write_with_retry(partial(outbox.record_sent_parts, message))
        for surplus in message.shown[end:]:
            with contextlib.suppress(MessageGone):
                await self._channel.delete(message.address, surplus.message_id)
        message.shown = message.shown[:end]

    async def _render(self, message: OutboxMessage, text: str) -> list[Part]:
        if len(text) > LONG_TEXT:
            return await asyncio.to_thread(self._parts, message, text)
        return self._parts(message, text)

    def _parts(self, message: OutboxMessage, text: str) -> list[Part]:
        if message.mentions:
            return self._channel.render_with_mentions(text, message.mentions)
        return self._channel.render(text)

    async def _show_part(
        self, message: OutboxMessage, text: str, index: int, part: Part, buttons: Sequence[Button]
    ) -> bool:
        """Update one part in the chat and in `message.shown`. Return whether it had to change."""
        wanted = digest(part.plain, part.rich, buttons)
        earlier = message.shown[index] if index < len(message.shown) else None
        if earlier and earlier.digest == wanted:
            return False
        show = partial(self._edit_or_send, message, text, index, earlier)
        try:
            sent_id = await show(part, buttons)
        except MarkupRefused:
            sent_id = await show(Part(part.plain), buttons)
        sent = SentMessage(sent_id, wanted)
        message.shown = (*message.shown[:index], sent, *message.shown[index + 1 :])
        return True

    async def _edit_or_send(
        self,
        message: OutboxMessage,
        text: str,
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
                # A mention that an edit adds notifies nobody.
                if not replaces_preview or (self._channel.can_edit_in(part) and not part.mentions):
                    await self._channel.edit(message.address, earlier.message_id, part, buttons)
                    return earlier.message_id
                await self._channel.delete(message.address, earlier.message_id)
            key += f".{earlier.message_id}"  # This is a new message, not a retry of the old one.
        return await self._send_part(message, text, index, part, buttons, key)

    async def _send_part(
        self,
        message: OutboxMessage,
        text: str,
        index: int,
        part: Part,
        buttons: Sequence[Button],
        key: str,
    ) -> str:
        """Send a part, with a warning if it may duplicate an earlier try. Return its id."""
        address, preview = message.address, _is_preview(message)
        copies = [] if preview else await self._earlier_copies(message, part)
        number = index - _first_text_index(message)
        with_warning = (
            await self._with_warning(message, text, number, part) if copies != [] else None
        )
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
        with use_language(self._language):
            return tr("(This may be a repeat: I could not tell whether my first try arrived.)")

    async def _with_warning(
        self, message: OutboxMessage, text: str, index: int, part: Part
    ) -> Part | None:
        """Return the part with the warning at its end, if it is the last part and has room."""
        parts = await self._render(message, f"{text}\n\n{self._warning()}")
        if len(parts) != index + 1 or parts[index].plain == part.plain:
            return None
        return Part(parts[index].plain) if part.rich is None else parts[index]

    async def _send_warning(self, message: OutboxMessage, key: str) -> None:
        """Send the warning as a separate message, right after the possible duplicate."""
        part = self._channel.render(self._warning())[0]
        with contextlib.suppress(ChannelError):  # A retry would send a third copy.
            await self._channel.send(message.address, part, (), key=f"{key}.repeat", doubtful=False)


def _first_text_index(message: OutboxMessage) -> int:
    return 1 if message.shown and message.shown[0].digest == ATTACHMENT else 0


def _is_preview(message: OutboxMessage) -> bool:
    """Return whether the message being written is a preview. Any other message is pending."""
    return message.status == "standing"


def _may_be_duplicate(sent_id: str | None, copies: list[str] | None) -> bool:
    return copies is None or (bool(copies) and sent_id not in copies)
