"""The outbox worker: sends a channel's stored messages, with one task for each chat or thread.

Stored messages go first, in order. Each is retried until it is sent or dead-lettered. Progress
updates, which are previews of an answer, typing indicators and edits of a run's progress message,
are sent only when no stored message waits and the channel's rate allows. Their failures are
ignored.
"""

import asyncio
import contextlib
import contextvars
import logging
import time
from dataclasses import dataclass, field
from functools import partial

from sayso.channels import dead_letters
from sayso.channels.outbound.progress import ProgressEditor
from sayso.channels.outbound.writer import MessageWriter, UnconfirmedSends
from sayso.channels.port import Channel, ChannelError, Moved, RateLimited, Undeliverable
from sayso.runtime.approvals import cards, notices
from sayso.runtime.chats import outbox
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.i18n import tr, translate, use_language
from sayso.runtime.core.records import OutboxMessage, Run
from sayso.runtime.core.safe_text import disarm_fake_cards
from sayso.runtime.core.tasks import cancel_and_wait, wait_for_event
from sayso.runtime.core.values import Address
from sayso.runtime.engine import Engine
from sayso.runtime.node.hub import Draft
from sayso.runtime.runs.chat_moves import move_chat
from sayso.runtime.runs.progress import is_remark
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

GRACE_SECONDS = 0.4  # A run that answers within this time shows no progress.
PREVIEW_CHARACTERS = 4000
FIRST_BACKOFF, MAX_BACKOFF = 0.25, 60
SAVE_SECONDS = 1  # The timeout for the last write of an orderly stop.
# Appended to a failed message's slot to make the slot of the apology for it.
APOLOGY_SUFFIX = ".unsent"
MAX_FAILURES = 30  # For one message, while the channel is connected. That takes some 25 minutes.
# A file is given up sooner, because it holds up later text that might still get through.
MAX_FILE_FAILURES = 8
REFUSAL_SECONDS = 300  # The health report names the platform's latest refusal for this long.
# That report is public, so it does not quote the platform.
REFUSED = "a message was refused: the bot may be blocked or lack a permission; see /api/v1/outbox"


@dataclass(slots=True)
class _Progress:
    """A run whose progress is being shown."""

    run: Run
    slot: str
    draft: Draft
    previewed: str = ""
    typing_until: float = 0


@dataclass(slots=True)
class _Chat:
    """The state of the task that sends to one chat or thread."""

    address: Address
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    has_pending: bool = False  # The outbox may hold messages for this chat.
    following: list[_Progress] = field(default_factory=list)
    next_update_at: float = 0
    failing_id: int | None = None  # The pending message that failed last.
    failures: int = 0  # How often that message has failed in a row.
    problem: str | None = None  # The unexpected error that keeps the task from working, if any.


class _TokenBucket:
    """Limits a rate, and allows a burst of four, or of one second's worth if that is more."""

    def __init__(self) -> None:
        self._tokens = self._filled_at = 0.0

    def take(self, per_second: float, spare: int = 0) -> bool:
        """Take a token, if at least `spare` others remain for more important uses."""
        now = time.monotonic()
        self._tokens = min(self._tokens + (now - self._filled_at) * per_second, max(per_second, 4))
        self._filled_at = now
        if self._tokens < 1 + spare:
            return False
        self._tokens -= 1
        return True


class OutboxWorker:
    def __init__(self, engine: Engine, channel: Channel, connected: asyncio.Event) -> None:
        self._engine, self._channel, self._connected = engine, channel, connected
        self._language = engine.config.languages.get(channel.name, "en")
        self._unconfirmed = UnconfirmedSends(engine, channel.name)
        self._writer = MessageWriter(engine, channel, self._unconfirmed)
        self._chats: dict[str, _Chat] = {}  # The chats that have something to send, by address key.
        self._tasks: set[asyncio.Task[None]] = set()
        # When each rate limit ends, by chat id. The key None is for a limit on all chats.
        self._limited_until: dict[str | None, float] = {}
        self._update_bucket = _TokenBucket()
        self._editor = ProgressEditor(engine, channel.name, self._writer, self._may_update)
        self._started = self._closed = False
        self._shows_progress = True
        self._refusal = "", 0.0  # Its description, and until when it is shown.

    @property
    def refusal(self) -> str | None:
        text, until = self._refusal
        return text if time.monotonic() < until else None

    def _note_refusal(self, text: str, wait: float = 0) -> None:
        self._refusal = text, time.monotonic() + wait + REFUSAL_SECONDS

    @property
    def problem(self) -> str | None:
        stuck = [chat.problem for chat in self._chats.values() if chat.problem]
        return f"messages to {len(stuck)} of its chats are held up: {stuck[0]}" if stuck else None

    # Starting and stopping

    async def start(self) -> None:
        """Begin with the messages that were still pending at the last stop."""
        query = partial(outbox.first_pending_per_chat, channel=self._channel.name)
        first_messages = await self._engine.read(query)
        await self._unconfirmed.load(message.slot for message in first_messages)
        for address in await self._editor.load():
            self._chat(address)
        self._started = True
        for chat in self._chats.values():
            self._start_task(chat)
        for message in first_messages:
            self.deliver(message.address)

    def stop_previews(self) -> None:
        """Stop showing progress, so that `drain` does not wait for runs that are still going."""
        self._shows_progress = False
        for chat in self._chats.values():
            chat.wake.set()

    async def drain(self, seconds: float) -> None:
        """Send for at most this long, and stop. The rest stays in the outbox for the next start."""
        self.stop_previews()
        if self._tasks and self._connected.is_set():
            await asyncio.wait(self._tasks, timeout=seconds)
        self._closed = True
        await cancel_and_wait(self._tasks)

    async def finish(self, seconds: float) -> None:
        """Drain for an orderly stop, and save the list of unconfirmed sends for the next start."""
        was_running = self._started and not self._closed
        await self.drain(seconds)
        if was_running and self._engine.node.may_act:
            # If the list cannot be saved, the next start treats this stop as a crash.
            with contextlib.suppress(StoreUnavailable, TimeoutError):
                async with asyncio.timeout(SAVE_SECONDS):
                    await self._unconfirmed.save()

    # One task for each chat

    def deliver(self, address: Address) -> None:
        """Wake the task of a chat for which the outbox has a new message."""
        chat = self._chat(address)
        chat.has_pending = True
        self._editor.wake(address)
        chat.wake.set()

    def _chat(self, address: Address) -> _Chat:
        if (chat := self._chats.get(address.key)) is None:
            chat = self._chats[address.key] = _Chat(address)
            self._start_task(chat)
        return chat

    def _start_task(self, chat: _Chat) -> None:
        if self._started and not self._closed:
            # An empty context keeps the task from inheriting its caller's language and priority.
            task = asyncio.create_task(self._serve(chat), context=contextvars.Context())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, chat: _Chat) -> None:
        """Send to one chat until it has no pending message and no run to follow."""
        backoff = FIRST_BACKOFF
        while chat.has_pending or self._has_progress(chat):
            chat.wake.clear()
            await self._connected.wait()
            if (wait := self._rate_limit_wait(chat.address)) > 0:
                await asyncio.sleep(wait)
                continue
            try:
                if chat.has_pending:
                    await self._deliver_next(chat)
                else:
                    await self._show_progress(chat)
                chat.problem, backoff = None, FIRST_BACKOFF
            except RateLimited as limit:
                scope = None if limit.everywhere else chat.address.chat
                until = max(time.monotonic() + limit.wait, self._limited_until.get(scope, 0))
                self._limited_until[scope] = until
                self._note_refusal(f"messages were {limit}", limit.wait)
            except StoreUnavailable:
                await asyncio.sleep(1)
            except Exception as error:
                if chat.problem is None:
                    log.exception("The sender for %s failed, and will try again", chat.address.key)
                chat.problem = dead_letters.describe(error)
                backoff = min(backoff * 2, MAX_BACKOFF)
                await asyncio.sleep(backoff)
        del self._chats[chat.address.key]

    def _has_progress(self, chat: _Chat) -> bool:
        return bool(
            chat.following or (self._shows_progress and self._editor.is_active(chat.address))
        )

    def _rate_limit_wait(self, address: Address) -> float:
        """Return the seconds until this chat may be sent to. Zero or less means now."""
        now = time.monotonic()
        if self._limited_until:
            self._limited_until = {
                scope: until for scope, until in self._limited_until.items() if until > now
            }
        return max(self._limited_until.get(scope, 0) for scope in (None, address.chat)) - now

    # Stored messages

    async def _deliver_next(self, chat: _Chat) -> None:
        # The second message is read only to learn whether there is more to send.
        query = partial(outbox.pending, address=chat.address, limit=2)
        messages = await self._engine.read(query, snapshot=False)
        if messages and not await self._try_to_deliver(chat, messages[0]):
            return
        chat.has_pending = len(messages) > 1 or chat.wake.is_set()

    async def _try_to_deliver(self, chat: _Chat, message: OutboxMessage) -> bool:
        """Try to send a message.

        After a temporary failure, sleep for the backoff and return False.
        """
        try:
            await self._writer.deliver(message)
        except RateLimited:
            raise
        except Moved as moved:  # Moving the chat queues the message again under the new id.
            old_chat, new_chat = message.address.chat, moved.chat
            await self._engine.write_with_retry(
                lambda work: move_chat(work, self._channel.name, old_chat, new_chat)
            )
        except Exception as error:
            chat.failures = chat.failures + 1 if message.id == chat.failing_id else 1
            chat.failing_id = message.id
            temporary = isinstance(error, ChannelError) and not isinstance(error, Undeliverable)
            if temporary and chat.failures < (MAX_FILE_FAILURES if message.file else MAX_FAILURES):
                log.warning("A message to %s will be tried again: %s", message.lane, error)
                await asyncio.sleep(min(FIRST_BACKOFF * 2**chat.failures, MAX_BACKOFF))
                return False
            await self._dead_letter(message, error)
        else:
            self._editor.delivered(message, self._preview_seconds(chat))
        chat.failures = 0
        return True

    async def _dead_letter(self, message: OutboxMessage, error: Exception) -> None:
        unexpected = not isinstance(error, ChannelError)
        log.error("A message to %s is set aside: %s", message.lane, error, exc_info=unexpected)
        if unexpected:
            dead_letters.show_in_health(self._engine.node, self._channel.name, error)
        elif isinstance(error, Undeliverable) and not message.file:
            self._note_refusal(REFUSED)
        reason = dead_letters.describe(error)
        try:
            with use_language(self._language):
                job = partial(_dead_letter_and_notify, message, reason, unexpected)
                await self._engine.write_with_retry(job)
        except Exception:  # The chat's later messages must not wait behind this one.
            log.exception("Nobody could be told that a message to %s is set aside", message.lane)
            await self._engine.write_with_retry(partial(outbox.dead_letter, message, reason))

    # Progress updates

    def follow(self, run: Run, draft: Draft) -> None:
        """Show a run's progress until its draft closes, unless that happens very soon."""
        assert run.address
        if draft.begun:  # The run is resuming, and may have crashed just after sending a preview.
            self._unconfirmed.add(run.slot, preview=True)
        if self._editor.has_message(run.address, run.id):
            self._editor.wake(run.address)
            self._chat(run.address)
        progress = _Progress(run, run.slot, draft)
        timer = asyncio.get_running_loop().call_later(
            GRACE_SECONDS, self._start_following, run.address, progress
        )
        draft.on_close = timer.cancel

    def _start_following(self, address: Address, progress: _Progress) -> None:
        chat = self._chat(address)
        chat.following.append(progress)
        progress.draft.on_close = chat.wake.set
        chat.wake.set()

    async def _show_progress(self, chat: _Chat) -> None:
        """Update each run that the chat follows, and wait until the next update is due."""
        interval = self._preview_seconds(chat)
        try:
            is_due = self._shows_progress and time.monotonic() >= chat.next_update_at
            if is_due and await self._editor.update(chat.address, interval):
                chat.next_update_at = time.monotonic() + interval
            for progress in list(chat.following):
                if not (progress.draft.open and self._shows_progress):
                    await self._stop_following(chat, progress)
                elif time.monotonic() >= chat.next_update_at:
                    await self._send_update(chat, progress, interval)
        except RateLimited as limit:
            if not limit.edits_only:
                raise
            chat.next_update_at = time.monotonic() + limit.wait  # Cards and replies need not wait.
        except Exception as error:
            log.debug("A preview failed: %s", error, exc_info=not isinstance(error, ChannelError))
            chat.next_update_at = time.monotonic() + 5
        if self._has_progress(chat):
            await wait_for_event(
                chat.wake, max(chat.next_update_at - time.monotonic(), GRACE_SECONDS)
            )

    def _preview_seconds(self, chat: _Chat) -> float:
        abilities, private = self._channel.abilities, chat.address.private
        return abilities.preview_seconds if private else abilities.group_preview_seconds

    def _may_update(self, spare: int = 0) -> bool:
        """Count a progress update against the channel's limit, unless that limit is reached."""
        return self._update_bucket.take(self._channel.abilities.courtesies_per_minute / 60, spare)

    async def _stop_following(self, chat: _Chat, progress: _Progress) -> None:
        chat.following.remove(progress)
        if progress.typing_until:
            await self._channel.typing(chat.address, progress.run.client_message_id, on=False)

    async def _send_update(self, chat: _Chat, progress: _Progress, interval: float) -> None:
        """Send a preview if the run has new text. Otherwise keep the typing indicator on."""
        abilities = self._channel.abilities
        text = disarm_fake_cards(progress.draft.text[:PREVIEW_CHARACTERS])
        if is_remark(text) and self._editor.has_message(chat.address, progress.run.id):
            text = ""  # If a call follows, this text belongs in the progress message.
        if text.strip() and text != progress.previewed:
            if self._may_update():
                await self._writer.preview(progress.run, progress.slot, text)
                progress.previewed = text
                chat.next_update_at = time.monotonic() + interval
        elif time.monotonic() >= progress.typing_until and self._may_update():
            progress.typing_until = time.monotonic() + abilities.typing_seconds - 1
            with use_language(self._language):
                await self._channel.typing(chat.address, progress.run.client_message_id, on=True)


def _dead_letter_and_notify(
    message: OutboxMessage, reason: str, unexpected: bool, work: UnitOfWork
) -> None:
    """Dead-letter a message, and tell the people who are waiting for it, where that can work."""
    outbox.dead_letter(message, reason, work)
    notices.report_undelivered(work, message, reason)
    address, session_id = message.address, message.session_id
    if message.file:
        text = tr("I could not send {name}: {why}.", name=message.file.name, why=translate(reason))
        work.post(address, f"⚠️ {cards.escape(text)}", session_id=session_id)
    elif unexpected and not message.slot.endswith(APOLOGY_SUFFIX):
        # The fault was ours, so the chat itself is probably reachable.
        text = tr("⚠️ A fault in Sayso kept me from sending a message. An admin can send it again.")
        work.post(address, text, slot=message.slot + APOLOGY_SUFFIX, session_id=session_id)
