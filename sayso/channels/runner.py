"""Runs one channel: reconnects it, passes its events to the engine, and delivers its outbox."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping

from sayso.channels import dead_letters, files
from sayso.channels.caches import BoundedCache
from sayso.channels.directory import Directory
from sayso.channels.inbound.handler import InboundHandler
from sayso.channels.inbound.sequencer import DEFERRED_POLL_SECONDS
from sayso.channels.outbound.worker import OutboxWorker
from sayso.channels.port import (
    Channel,
    ChannelError,
    Click,
    FilledForm,
    FormResult,
    Incoming,
    Invitation,
    Misconfigured,
    RateLimited,
    StateEntry,
)
from sayso.channels.webhook import WebhookChannel
from sayso.runtime.chats import channel_state
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.i18n import language
from sayso.runtime.core.records import Run
from sayso.runtime.core.tasks import cancel_and_wait
from sayso.runtime.core.values import Address, Json
from sayso.runtime.engine import Engine
from sayso.runtime.node.channels import Reply
from sayso.runtime.node.hub import Draft
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

FIRST_BACKOFF, MAX_BACKOFF = 0.25, 120  # Discord resets a token after 1000 logins in a day.
MAX_STORE_BACKOFF = 5  # While the store is unavailable.
WIND_DOWN_SECONDS = 5
LINK_SECONDS = 5
STABLE_SECONDS = 60  # A connection that lasts this long resets the backoff.
MISCONFIGURED_SECONDS = 300


class ChannelRunner:
    """Connects one channel to the engine, through three interfaces.

    The node starts and stops it as a `ManagedChannel`. The adapter passes it events as a
    `Receiver`. While the node holds the channel, the engine uses it as a `ChannelSender`.
    """

    def __init__(self, engine: Engine, channel: Channel, overhear: int) -> None:
        self.channel = channel
        self.webhook = channel.hook if isinstance(channel, WebhookChannel) else None
        self._problem: str | None = "connecting"
        self._connected, self._roster_changed = asyncio.Event(), asyncio.Event()
        self.inbound = InboundHandler(engine, channel, overhear)
        self.directory = Directory(engine, channel)
        self._outbox_worker = OutboxWorker(engine, channel, self._connected)
        self._engine = engine
        self._links: BoundedCache[str | None] = BoundedCache()  # By address key.
        self.on_start: Callable[[], None] | None = None

    async def roster_changed(self) -> None:
        """Take up a reload's changes to the channel's people and chats, without reconnecting."""
        self._roster_changed.set()
        gate, earlier = self.inbound.access_gate, self.inbound.access_gate.claim_code
        if self.channel.name in self._engine.node.senders:
            await self._engine.read(gate.prepare)
            if self.on_start and gate.claim_code != earlier:
                self.on_start()

    # As a `ManagedChannel`

    @property
    def problem(self) -> str | None:
        trouble = self.webhook.trouble if self.webhook else None
        return (
            self._problem or trouble or self._outbox_worker.problem or self.inbound.catch_up.problem
        )

    @property
    def sending_problem(self) -> str | None:
        return self._outbox_worker.refusal

    @property
    def has_webhook(self) -> bool:
        return self.webhook is not None

    @property
    def can_mention(self) -> bool:
        return self.channel.abilities.mentions

    @property
    def group_problems(self) -> Mapping[str, str]:
        return self.inbound.group_lookup.problems

    async def link_to(self, address: Address) -> str | None:
        if address.key not in self._links:
            try:
                async with asyncio.timeout(LINK_SECONDS):
                    self._links[address.key] = await self.channel.link_to(address)
            except (ChannelError, TimeoutError) as error:  # The card is of use without it.
                log.warning("There is no link to %s: %s", address.key, error)
        return self._links.get(address.key)

    async def start(self) -> None:
        await self.stop()
        await self._engine.read(self.inbound.access_gate.prepare)
        await self._engine.read(self.inbound.silences.prepare)
        await self.inbound.catch_up.prepare()
        await self.inbound.sequencer.prepare()
        self._outbox_worker = OutboxWorker(self._engine, self.channel, self._connected)
        self._engine.node.senders[self.channel.name] = self
        await self._outbox_worker.start()
        if self.on_start:
            self.on_start()

    async def wind_down(self) -> None:
        self._engine.node.senders.pop(self.channel.name, None)
        self._outbox_worker.stop_previews()
        await self._outbox_worker.finish(WIND_DOWN_SECONDS)

    async def stop(self) -> None:
        self._engine.node.senders.pop(self.channel.name, None)
        self._problem = "connecting"
        self._connected.clear()
        self.inbound.group_lookup.problems.clear()
        await self._outbox_worker.drain(0)

    def refusal(self, headers: Mapping[str, str], body: bytes) -> str | None:
        assert self.webhook
        return self.webhook.refusal(headers, body)

    async def posted(self, headers: Mapping[str, str], body: bytes) -> Reply:
        assert self.webhook
        return await self.webhook.deliver(headers, body)

    async def run(self) -> None:
        """Keep the channel connected until cancelled. A failure here affects only this channel."""
        language.set(self.inbound.language)  # The adapter translates its menu of commands.
        backoff = FIRST_BACKOFF
        while True:
            began = time.monotonic()
            error = await self._listen()
            if self._connected.is_set() and time.monotonic() - began > STABLE_SECONDS:
                backoff = FIRST_BACKOFF
            self._report_disconnect(error)
            if isinstance(error, StoreUnavailable):
                backoff = min(backoff, MAX_STORE_BACKOFF)
            if isinstance(error, Misconfigured):
                await asyncio.sleep(MISCONFIGURED_SECONDS)
            elif isinstance(error, RateLimited):
                await asyncio.sleep(max(error.wait, backoff))
            else:
                await asyncio.sleep(backoff)
            backoff = min(backoff * 2, MAX_BACKOFF)

    async def flush(self, seconds: float) -> None:
        """Send pending messages for at most this long, as the gateway stops."""
        await self._outbox_worker.finish(seconds)

    async def _listen(self) -> Exception:
        """Connect and listen until something fails, and return the first error."""
        try:
            await self.inbound.catch_up.prepare()
            await self.inbound.sequencer.prepare()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.inbound.sequencer.run())
                tasks.create_task(self._catch_up())
                tasks.create_task(self._watch_roster())
                await self.channel.listen(self)
                raise ChannelError("the connection ended")
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            return error

    async def _catch_up(self) -> None:
        await self._connected.wait()
        await self.inbound.catch_up.run(self.inbound.message, self)

    async def _watch_roster(self) -> None:
        """Keep checking the chats and groups in the settings, and start over when they change."""
        await self._connected.wait()
        while True:
            self._roster_changed.clear()
            async with asyncio.TaskGroup() as tasks:
                checks = (self.directory.keep_checking(), self.inbound.group_lookup.run())
                running = [tasks.create_task(check) for check in checks]
                await self._roster_changed.wait()
                await cancel_and_wait(running)

    def _report_disconnect(self, error: Exception) -> None:
        self._connected.clear()
        unexpected = not isinstance(error, ChannelError | StoreUnavailable)
        problem = self._engine.config.secrets.mask(dead_letters.describe(error))
        if problem != self._problem:
            log.error("%s: %s", self.channel.name, problem, exc_info=error if unexpected else None)
        self._problem = problem

    # As a `Receiver`

    def connected(self) -> None:
        if self._problem:
            log.info("%s: connected", self.channel.name)
        self._problem = None
        self._connected.set()

    async def message(self, incoming: Incoming) -> None:
        await self.inbound.message(incoming)

    async def deleted(self, chat: str, message_id: str) -> None:
        await self.inbound.deleted(chat, message_id)

    async def moved(self, chat: str, new_chat: str) -> None:
        await self.inbound.moved(chat, new_chat)
        self.directory.moved(chat, new_chat)

    async def unreadable(self, error: Exception) -> None:
        await self.inbound.unreadable(error)

    async def click(self, click: Click) -> str:
        return await self.inbound.click(click)

    async def submit(self, form: FilledForm) -> FormResult:
        return await self.inbound.submit(form)

    async def invited(self, invitation: Invitation) -> bool:
        return await self.inbound.invited(invitation)

    async def notify(self, address: Address, user: str, text: str, *, key: str) -> None:
        await self.inbound.notify(address, user, text, key)

    async def load_state(self) -> dict[str, str]:
        # As a write, this waits for any save that the last connection left under way.
        rows = await self._engine.write(
            lambda work: channel_state.rows_of(work.tx, self.channel.name),
            order_key=f"state/{self.channel.name}",
        )
        return await asyncio.to_thread(channel_state.decrypt, rows, self._engine.config.cipher)

    async def save_state(self, changes: Mapping[str, StateEntry | None]) -> None:
        channel, cipher = self.channel.name, self._engine.config.cipher

        def job(work: UnitOfWork) -> None:
            for name, entry in changes.items():
                if entry is None:
                    channel_state.delete(work.tx, channel, name)
                else:
                    channel_state.put(work.tx, cipher, channel, name, entry.value, entry.user)

        await self._engine.write(job, order_key=f"state/{channel}")

    # As a `ChannelSender`

    def deliver(self, address: Address) -> None:
        self._outbox_worker.deliver(address)

    def follow(self, run: Run, draft: Draft) -> None:
        self._outbox_worker.follow(run, draft)

    async def download(self, attachment: Json, limit: int) -> bytes:
        async def attempt() -> bytes:
            # After a restart, runs resume before the channel connects.
            await self._connected.wait()
            return await self.channel.download(attachment, limit)

        if attachment.get("size", 0) > limit:
            raise files.too_large(limit)
        return await files.download_with_retry(attempt)

    async def is_open_thread(self, address: Address) -> bool:
        await self._connected.wait()
        try:
            return await self.channel.is_open_thread(address)
        except ChannelError:
            return False

    def behind(self, address: Address, sent_at: float) -> bool:
        # A deferred event may be the edit or deletion of the message whose run would start.
        is_deferring = self.inbound.sequencer.is_deferring(address.chat)
        return is_deferring or self.inbound.catch_up.behind(address, sent_at)

    def when_caught_up(self, address: Address, callback: Callable[[], None]) -> None:
        if self.inbound.sequencer.is_deferring(address.chat):
            asyncio.get_running_loop().call_later(DEFERRED_POLL_SECONDS, callback)
        else:
            self.inbound.catch_up.when_caught_up(address, callback)
