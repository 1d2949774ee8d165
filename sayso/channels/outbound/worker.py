"""The way out: one sender for each chat, which moves it toward what the outbox says it should show.

Stored messages come first and are never dropped. Previews and typing signs are courtesies: they
go only when nothing else waits and the platform's budget allows, and their failures are ignored.
"""

import asyncio
import contextlib
import contextvars
import logging
import time
from dataclasses import dataclass, field
from functools import partial

from sayso.channels import dead_letters
from sayso.channels.outbound.unconfirmed import UnconfirmedSends
from sayso.channels.outbound.writer import MessageWriter
from sayso.channels.port import Channel, ChannelError, Moved, RateLimited, Undeliverable
from sayso.runtime.approvals import cards, notices
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.i18n import tr, translate, use_language
from sayso.runtime.core.records import OutboxMessage, Run
from sayso.runtime.core.safe_text import disarmed
from sayso.runtime.core.tasks import end, within
from sayso.runtime.core.values import Address
from sayso.runtime.engine import Engine
from sayso.runtime.node.hub import Draft
from sayso.runtime.runs.chat_moves import move_chat
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

GRACE_SECONDS = 0.4  # An answer quicker than this needs no sign that it is coming.
PREVIEW_CHARACTERS = 4000
MAX_BACKOFF = 60
SAVE_SECONDS = 1  # For the last write of an orderly stop.
APOLOGY = ".unsent"  # Ends the slot of the notice that a message could not be sent.
MAX_FAILURES = 30  # Of one message while the channel is connected: some 25 minutes.
MAX_FILE_FAILURES = 8  # Words may get through where a file does not, and they wait behind it.


@dataclass(slots=True)
class _Progress:
    """A run that is being shown at work."""

    run: Run
    slot: str
    draft: Draft
    previewed: str = ""
    typing_until: float = 0


@dataclass(slots=True)
class _Lane:
    address: Address
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    stored: bool = False  # The outbox may hold something for it.
    following: list[_Progress] = field(default_factory=list)
    next_courtesy: float = 0
    failures: int = 0
    fault: str | None = None  # Why its sender cannot work at all just now.


class OutboxWorker:
    def __init__(self, engine: Engine, channel: Channel, connected: asyncio.Event) -> None:
        self._engine, self._channel, self._connected = engine, channel, connected
        self._doubts = UnconfirmedSends(engine, channel.name)
        self._screen = MessageWriter(engine, channel, self._doubts)
        self._lanes: dict[str, _Lane] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._quiet_until: dict[str | None, float] = {}  # By chat; None is for all of them.
        self._courtesies, self._counted_at = 0.0, 0.0
        self._started = self._closed = False
        self._previews = True

    @property
    def problem(self) -> str | None:
        stuck = [lane.fault for lane in self._lanes.values() if lane.fault]
        return f"messages to {len(stuck)} of its chats are held up: {stuck[0]}" if stuck else None

    async def start(self) -> None:
        """Take up what was left. The first message of each chat may have gone out already."""
        posts = await self._engine.read(lambda tx: tx.outbox.find(status="pending", order="id"))
        firsts: dict[str, OutboxMessage] = {}
        for post in posts:
            if post.address.channel == self._channel.name:
                firsts.setdefault(post.lane, post)
        await self._doubts.load(post.slot for post in firsts.values())
        self._started = True
        for lane in self._lanes.values():
            self._spawn(lane)
        for post in firsts.values():
            self.deliver(post.address)

    def deliver(self, address: Address) -> None:
        lane = self._lane(address)
        lane.stored = True
        lane.wake.set()

    def follow(self, run: Run, draft: Draft) -> None:
        assert run.address
        if draft.begun:  # It is resuming, and may have died just after posting its preview.
            self._doubts.add(run.slot, preview=True)
        progress = _Progress(run, run.slot, draft)
        timer = asyncio.get_running_loop().call_later(
            GRACE_SECONDS, self._show, run.address, progress
        )
        draft.on_close = timer.cancel

    def stop_previews(self) -> None:
        """So that a drain need not wait for runs that are still at work."""
        self._previews = False
        for lane in self._lanes.values():
            lane.wake.set()

    async def drain(self, seconds: float) -> None:
        """Send what can be sent in this time. The rest stays in the outbox for the next start."""
        if self._tasks and self._connected.is_set():
            await asyncio.wait(self._tasks, timeout=seconds)
        self._closed = True
        await end(self._tasks)

    async def finish(self, seconds: float) -> None:
        """Drain for an orderly stop, and tell the next start which messages are in doubt."""
        at_work = self._started and not self._closed
        await self.drain(seconds)
        if at_work and self._engine.node.may_act:
            with contextlib.suppress(StoreUnavailable, TimeoutError):  # It then counts as a crash.
                async with asyncio.timeout(SAVE_SECONDS):
                    await self._doubts.save()

    def _show(self, address: Address, progress: _Progress) -> None:
        lane = self._lane(address)
        lane.following.append(progress)
        progress.draft.on_close = lane.wake.set
        lane.wake.set()

    def _lane(self, address: Address) -> _Lane:
        if (lane := self._lanes.get(address.key)) is None:
            lane = self._lanes[address.key] = _Lane(address)
            self._spawn(lane)
        return lane

    def _spawn(self, lane: _Lane) -> None:
        if self._started and not self._closed:
            task = asyncio.create_task(self._serve(lane), context=contextvars.Context())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, lane: _Lane) -> None:
        backoff = 0.25
        while lane.stored or lane.following:
            lane.wake.clear()
            await self._connected.wait()
            if (quiet := self._quiet_seconds(lane.address)) > 0:
                await asyncio.sleep(quiet)
                continue
            try:
                if lane.stored:
                    await self._deliver_next(lane)
                else:
                    await self._be_courteous(lane)
                lane.fault, backoff = None, 0.25
            except RateLimited as limit:
                scope = None if limit.everywhere else lane.address.chat
                until = max(time.monotonic() + limit.wait, self._quiet_until.get(scope, 0))
                self._quiet_until[scope] = until
            except StoreUnavailable:
                await asyncio.sleep(1)
            except Exception as error:
                if lane.fault is None:
                    log.exception("The sender for %s failed, and will try again", lane.address.key)
                lane.fault = dead_letters.describe(error)
                await asyncio.sleep(backoff := min(backoff * 2, MAX_BACKOFF))
        del self._lanes[lane.address.key]

    def _quiet_seconds(self, address: Address) -> float:
        now = time.monotonic()
        if self._quiet_until:
            self._quiet_until = {k: until for k, until in self._quiet_until.items() if until > now}
        return max(self._quiet_until.get(scope, 0) for scope in (None, address.chat)) - now

    async def _deliver_next(self, lane: _Lane) -> None:
        where = {"lane": lane.address.key, "status": "pending"}
        posts = await self._engine.read(
            lambda tx: tx.outbox.find(order="id", limit=2, **where), snapshot=False
        )
        if posts and not await self._deliver(lane, posts[0]):
            return
        lane.stored = len(posts) > 1 or lane.wake.is_set()

    async def _deliver(self, lane: _Lane, post: OutboxMessage) -> bool:
        """Whether we are done with the post, one way or the other."""
        try:
            await self._screen.deliver(post)
        except RateLimited:
            raise
        except Moved as moved:
            old, new = post.address.chat, moved.chat
            await self._engine.write_with_retry(
                lambda w: move_chat(w, self._channel.name, old, new)
            )
        except Exception as error:
            lane.failures += 1
            passing = isinstance(error, ChannelError) and not isinstance(error, Undeliverable)
            if passing and lane.failures < (MAX_FILE_FAILURES if post.file else MAX_FAILURES):
                log.warning("A message to %s will be tried again: %s", post.lane, error)
                await asyncio.sleep(min(0.25 * 2**lane.failures, MAX_BACKOFF))
                return False
            unforeseen = not isinstance(error, ChannelError)
            log.error("A message to %s is set aside: %s", post.lane, error, exc_info=unforeseen)
            if unforeseen:
                dead_letters.show_in_health(self._engine.node, self._channel.name, error)
            await self._give_up(post, dead_letters.describe(error), unforeseen)
        lane.failures = 0
        return True

    async def _give_up(self, post: OutboxMessage, reason: str, unforeseen: bool) -> None:
        try:
            with use_language(self._engine.config.languages.get(self._channel.name, "en")):
                await self._engine.write_with_retry(partial(_apologise, post, reason, unforeseen))
        except Exception:  # The chat's later messages must not wait behind this one.
            log.exception("Nobody could be told that a message to %s is set aside", post.lane)
            await self._engine.write_with_retry(partial(_set_aside, post, reason))

    async def _be_courteous(self, lane: _Lane) -> None:
        abilities, private = self._channel.abilities, lane.address.private
        pause = abilities.preview_seconds if private else abilities.group_preview_seconds
        try:
            for progress in list(lane.following):
                if not (progress.draft.open and self._previews):
                    lane.following.remove(progress)
                    if progress.typing_until:
                        message_id = progress.run.client_message_id
                        await self._channel.typing(lane.address, message_id, on=False)
                elif time.monotonic() >= lane.next_courtesy and await self._update(lane, progress):
                    lane.next_courtesy = time.monotonic() + pause
        except RateLimited:
            raise
        except Exception as error:
            log.debug("A preview failed: %s", error, exc_info=not isinstance(error, ChannelError))
            lane.next_courtesy = time.monotonic() + 5
        if lane.following:
            await within(lane.wake, max(lane.next_courtesy - time.monotonic(), GRACE_SECONDS))

    async def _update(self, lane: _Lane, progress: _Progress) -> bool:
        """Show a newer preview, and say so; or else keep the typing sign up."""
        text = disarmed(progress.draft.text[:PREVIEW_CHARACTERS])
        if text.strip() and text != progress.previewed:
            if self._may_spend():
                await self._screen.preview(progress.run, progress.slot, text)
                progress.previewed = text
                return True
        elif time.monotonic() >= progress.typing_until and self._may_spend():
            progress.typing_until = time.monotonic() + self._channel.abilities.typing_seconds - 1
            with use_language(self._engine.config.languages.get(self._channel.name, "en")):
                await self._channel.typing(lane.address, progress.run.client_message_id, on=True)
        return False

    def _may_spend(self) -> bool:
        """A token bucket that holds a few seconds' worth."""
        rate, now = self._channel.abilities.courtesies_per_minute / 60, time.monotonic()
        self._courtesies = min(self._courtesies + (now - self._counted_at) * rate, max(rate, 4))
        self._counted_at = now
        if self._courtesies < 1:
            return False
        self._courtesies -= 1
        return True


def _set_aside(post: OutboxMessage, error: str, work: UnitOfWork) -> None:
    work.tx.outbox.update({"id": post.id}, status="dead", error=work.secrets.mask(error))


def _apologise(post: OutboxMessage, error: str, unforeseen: bool, work: UnitOfWork) -> None:
    _set_aside(post, error, work)
    notices.undelivered(work, post, error)
    if post.file:
        text = tr("I could not send {name}: {why}.", name=post.file.name, why=translate(error))
        work.post(post.address, f"⚠️ {cards.escape(text)}", session_id=post.session_id)
    elif unforeseen and not post.slot.endswith(APOLOGY):  # The chat itself may well be reachable.
        text = tr("⚠️ A fault in Sayso kept me from sending a message. An admin can send it again.")
        work.post(post.address, text, slot=post.slot + APOLOGY, session_id=post.session_id)
