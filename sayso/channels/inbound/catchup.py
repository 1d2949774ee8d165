"""Catch-up: fetches the messages that were missed while the channel was not connected.

Telegram keeps such messages for the bot, but Slack and Discord do not. For these, each chat and
thread that the bot takes part in has a stored cursor. After a connection is made, `CatchUp` reads
the history of each from its cursor, and passes the messages to the inbound handler. Meanwhile
`ChatDiscovery` looks for other chats to read, and `Rechecks` looks for edits and deletions.

A live message is stored at once during a catch-up, but its run waits until its chat's history has
been read. It also does not move that chat's cursor, or a crash could skip the unread history.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from itertools import chain

from sayso.channels import dead_letters
from sayso.channels.inbound.changes import EDITABLE_SECONDS
from sayso.channels.inbound.chat_discovery import (
    CLOCK_SKEW,
    LOOK_BACK,
    WATCH_SECONDS,
    ChatDiscovery,
)
from sayso.channels.inbound.pacer import Pacer
from sayso.channels.inbound.rechecks import Rechecks
from sayso.channels.port import Channel, ChannelError, Incoming, Receiver, Undeliverable
from sayso.channels.webhook import WebhookChannel
from sayso.runtime.chats import cursors, outbox
from sayso.runtime.core import clock
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.i18n import tr
from sayso.runtime.core.records import ChatCursor
from sayso.runtime.core.tasks import cancel_and_wait
from sayso.runtime.core.values import Address
from sayso.runtime.engine import Engine
from sayso.runtime.ports.store import Tx
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

# A thread that has been idle for longer is read only if discovery finds activity in it.
THREAD_SECONDS = 30 * 86_400
# If a chat has more unread threads, it is cheaper to ask first which of them were active.
MANY_THREADS = 5
# Discord allows 50 requests a second in all, and replies need their share.
MAX_PARALLEL_READS = 4
UNREAD = "I was offline, and could not read back. If you wrote to me meanwhile, send it again."

# Stores a missed message. It is also given the cursor from which the history is being read.
Receive = Callable[[Incoming, ChatCursor], Awaitable[None]]


def posted_in(incoming: Incoming) -> Address:
    """Return where a message was posted, which is not its address if it would open a thread."""
    return replace(incoming.address, thread=None) if incoming.opens_thread else incoming.address


class CatchUp:
    """The queue of chats and threads whose history is still to be read, and its readers.

    The dictionaries and sets here are keyed by `Address.key`.
    """

    def __init__(self, engine: Engine, channel: Channel) -> None:
        self._engine, self._channel = engine, channel
        abilities = channel.abilities
        self._can_discover = abilities.catches_up and abilities.searches_per_minute > 0
        # Nothing tells us when the platform cannot reach a webhook, so discovery must repeat.
        self._uses_webhook = isinstance(channel, WebhookChannel) and channel.hook is not None
        self._pacer = Pacer(abilities.searches_per_minute)
        thread_limit = abilities.thread_reads_per_minute
        self._has_thread_limit = bool(thread_limit)
        self._thread_pacer = Pacer(thread_limit) if thread_limit else self._pacer
        self._discovery = ChatDiscovery(engine, channel, self._pacer)
        self._rechecks = Rechecks(channel, self._pacer, self._release_runs)
        # Where each read starts, with the most recently active chats first. The identity of a
        # cursor here identifies its read.
        self._unread: dict[str, ChatCursor] = {}
        self._unread_at_start: dict[str, ChatCursor] = {}
        self._covered: set[str] = set()  # Read or queued already, so discovery skips these.
        self._waiting: dict[str, list[Callable[[], None]]] = {}  # Callbacks of runs that wait.
        self._queue_grew, self._all_read = asyncio.Event(), asyncio.Event()
        self._prepared_at = 0.0

    @property
    def problem(self) -> str | None:
        """A channel is not ready until the time of its first connection is stored."""
        is_first_connection = self._can_discover and self._discovery.received_until is None
        return "connecting" if is_first_connection else None

    # Filling the queue

    async def prepare(self) -> None:
        """Queue the stored cursors, before the events of a new connection can move them."""
        if not self._channel.abilities.catches_up:
            return

        def load(tx: Tx) -> list[ChatCursor]:
            stored = cursors.of_channel(tx, self._channel.name)
            self._rechecks.prepare(tx)
            if self._can_discover:
                self._discovery.prepare(tx, stored)
            return stored

        self._prepared_at = clock.now()
        self._pacer.was_limited = False
        stored = await self._engine.read(load)
        self._unread, self._covered = {}, set()
        received_until = self._discovery.received_until or clock.now()
        for cursor in stored:
            if cursor.address.thread and cursor.cursor_at <= self._prepared_at - THREAD_SECONDS:
                continue
            # A webhook may have missed messages that are older than the last one it delivered.
            may_have_gap = self._uses_webhook and cursor.cursor_at > received_until
            self._enqueue(self._start_of_gap(cursor.address, cursor) if may_have_gap else cursor)
        if self._has_thread_limit:  # Chats must not queue behind the slower reads of threads.
            self._unread = dict(sorted(self._unread.items(), key=_is_thread))
        self._unread_at_start = dict(self._unread)
        for key in self._waiting.keys() - self._unread.keys():
            self._release_runs(key)

    def _enqueue(self, start: ChatCursor) -> None:
        self._unread[start.key] = start
        self._covered.add(start.key)
        self._all_read.clear()
        self._queue_grew.set()

    def _start_of_gap(
        self, address: Address, stored: ChatCursor | None, *, is_repeat: bool = False
    ) -> ChatCursor:
        """Return a cursor at the time up to which the channel has received every message.

        A later stored cursor is returned instead, unless messages before it may have been missed.
        """
        since = self._discovery.received_until
        assert since is not None
        # Reading messages again is safe only while the inbox still knows which were handled.
        reread = (is_repeat or self._uses_webhook) and since > clock.now() - EDITABLE_SECONDS
        if stored and stored.cursor_at > since and not reread:
            return stored
        own = stored is not None and stored.own
        return cursors.new(address, self._channel.cursor_at(since), since, own=own)

    def _unread_parent(self, cursor: ChatCursor) -> ChatCursor | None:
        """Return a thread's chat if that must be read first.

        The chat may hold the message that opened the thread, which says where the thread starts.
        """
        if cursor.own or not cursor.address.thread:
            return None
        return self._unread.get(replace(cursor.address, thread=None).key)

    # Holding runs back

    def behind(self, address: Address, sent_at: float) -> bool:
        """Return whether a run must wait, since earlier messages or edits may still be found."""
        if self._rechecks.holds(address.key):
            return True
        start = self._unread.get(address.key)
        return start is not None and (sent_at > start.cursor_at or bool(self._unread_parent(start)))

    def when_caught_up(self, address: Address, callback: Callable[[], None]) -> None:
        if address.key in self._unread or self._rechecks.holds(address.key):
            self._waiting.setdefault(address.key, []).append(callback)
        else:
            callback()

    def _release_runs(self, key: str) -> None:
        for callback in self._waiting.pop(key, ()):
            callback()

    # Moving cursors

    def move_cursors(
        self, work: UnitOfWork, incoming: Incoming, *, accepted: bool, source: ChatCursor | None
    ) -> None:
        """Move the cursors of a message's chat and thread, in the transaction that stores it.

        A message is `accepted` if it is for the bot and its sender has access. Only such a message
        creates cursors. `source` is the cursor of the read that found it, or None if it is live.
        """
        if not (abilities := self._channel.abilities).catches_up:
            # Nothing is read from this cursor. It only marks the thread as the bot's own.
            is_own = abilities.opens_threads and accepted and incoming.opens_thread
            if is_own and not cursors.get(work.tx, incoming.address):
                cursor = cursors.new(incoming.address, incoming.id, incoming.sent_at, own=True)
                cursors.add(work.tx, cursor)
            return
        if not incoming.in_history:
            return
        # An edit of an old message says nothing about how far its chat has been read.
        in_order = not incoming.edited_at or bool(source and incoming.sent_at > source.cursor_at)
        if accepted and incoming.backlog and not (source or incoming.edited_at):
            # A late redelivery has the message's first text, which may have been edited since.
            self._rechecks.add(incoming.address, incoming.id)
        addresses = [posted_in(incoming)]
        if incoming.address not in addresses:
            addresses.append(incoming.address)
        for address in addresses:
            stored = cursors.get(work.tx, address)
            own = incoming.opens_thread and address.thread is not None
            if (stored or accepted) and not own:
                self._read_ahead_of_discovery(address, stored)
            if stored and own and accepted and source and in_order:
                # A live reply created this thread's cursor before its opening message was found.
                # That cursor may be past unread messages, so start again from the opening.
                cursors.delete(work.tx, address)
                stored = None
            if stored is None and accepted:
                self._add_cursor(work, address, incoming, source, own=own, in_order=in_order)
            elif stored and in_order and not self._awaits_other_read(address, source):
                cursors.advance(work.tx, address, incoming.id, incoming.sent_at)

    def _awaits_other_read(self, address: Address, source: ChatCursor | None) -> bool:
        """Return whether moving this address's cursor could skip messages that are still unread."""
        start = self._unread.get(address.key)
        return start is not None and start is not source

    def _add_cursor(
        self,
        work: UnitOfWork,
        address: Address,
        incoming: Incoming,
        source: ChatCursor | None,
        *,
        own: bool,
        in_order: bool,
    ) -> None:
        unread = None if own else self._unread.get(address.key)
        if unread and not (unread is source and in_order):
            cursors.add(work.tx, unread)  # Store where the read starts, in case of a crash.
            return
        cursor = cursors.new(address, incoming.id, incoming.sent_at, own=own)
        if not in_order and self._can_discover and (edited_at := incoming.edited_at):
            cursor = cursors.new(address, self._channel.cursor_at(edited_at), edited_at, own=own)
        cursors.add(work.tx, cursor)
        if not unread and (source or self._unread_parent(cursor)):
            # More messages may have been missed there. Queue the read before the commit, or a live
            # message that shares this commit would move the cursor.
            self._enqueue(cursor)

    def _read_ahead_of_discovery(self, address: Address, stored: ChatCursor | None) -> None:
        """If someone writes in a chat that discovery has not reached, queue that chat now."""
        if self._discovery.has_yet_to_reach(address) and address.key not in self._covered:
            if (chat := replace(address, thread=None)).key not in self._covered:
                self._enqueue(self._start_of_gap(chat, None))
            if address.thread:
                self._enqueue(self._start_of_gap(address, stored))

    # Reading history

    async def run(self, receive: Receive, receiver: Receiver) -> None:
        """Read everything that is queued, for as long as one connection lasts."""
        if not self._channel.abilities.catches_up:
            return
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._rechecks.run(receiver))
            if self._can_discover:
                tasks.create_task(self._keep_discovering())
            tasks.create_task(self._skip_quiet_threads())
            while True:
                await self.read_all(receive)
                self._all_read.set()
                self._queue_grew.clear()
                await self._queue_grew.wait()

    async def read_all(self, receive: Receive) -> None:
        """Read a few chats at a time, until the queue is empty."""
        reads: dict[str, asyncio.Task[ChatCursor]] = {}
        try:
            while self._unread:
                self._start_reads(reads, receive)
                await asyncio.wait(reads.values(), return_when=asyncio.FIRST_COMPLETED)
                for key in [key for key, read in reads.items() if read.done()]:
                    start = reads.pop(key).result()
                    if start is self._unread.get(key):  # Otherwise another read has been queued.
                        del self._unread[key]
                        self._release_runs(key)
        finally:
            await cancel_and_wait(reads.values())

    def _start_reads(self, reads: dict[str, asyncio.Task[ChatCursor]], receive: Receive) -> None:
        for key in chain(self._waiting, self._unread):  # Chats in which a run waits go first.
            if len(reads) == MAX_PARALLEL_READS:
                return
            if key in self._unread:
                start = self._unread_parent(self._unread[key]) or self._unread[key]
                if start.key not in reads:
                    reads[start.key] = asyncio.create_task(self._read(start, receive))

    async def _read(self, start: ChatCursor, receive: Receive) -> ChatCursor:
        """Pass on the missed messages of one chat or thread, and return `start`."""
        is_thread = bool(start.address.thread)
        pacer = self._thread_pacer if is_thread else self._pacer
        after, received_until = start.cursor, self._discovery.received_until
        if received_until is not None and received_until - LOOK_BACK < start.cursor_at:
            after = self._channel.cursor_at(received_until - LOOK_BACK)

        def was_missed(incoming: Incoming) -> bool:
            if received_until is None or (incoming.edited_at or 0) > received_until:
                return True
            return incoming.sent_at >= start.cursor_at and incoming.id != start.cursor

        async def read_remaining() -> None:
            nonlocal after  # A retry continues after the last message that was read.
            async for incoming in self._channel.history(start.address, after):
                if was_missed(incoming):
                    await receive(replace(incoming, backlog=True), start)
                after = incoming.id
                await pacer.wait_out_rate_limit()  # The next message may need another request.

        is_paced = pacer.was_limited or (is_thread and self._has_thread_limit)
        if is_paced and start.key not in self._waiting:
            await pacer.take_turn()  # Leave room under the rate limit for live chats.
        try:
            await pacer.with_retry(read_remaining)
        except StoreUnavailable:
            raise
        except Exception as error:
            await self._report_unread(start.address, error)
        return start

    async def _report_unread(self, address: Address, error: Exception) -> None:
        description = dead_letters.describe(error)
        log.warning(
            "What was said in %s while we were away is unread: %s",
            address.key,
            description,
            exc_info=None if isinstance(error, ChannelError) else error,
        )
        if isinstance(error, Undeliverable):  # The bot has no access to that chat.
            return
        dead_letters.show_in_health(self._engine.node, self._channel.name, error)

        def job(work: UnitOfWork) -> None:
            if cursors.get(work.tx, address):  # Post nothing where nobody has spoken to the bot.
                work.post(address, tr(UNREAD))
            reason = f"Messages that were missed here could not be read: {description}."
            outbox.add_dead_letter(work, address, tr(UNREAD), reason)

        await self._engine.write(job)

    async def _skip_quiet_threads(self) -> None:
        """If thread reads have their own limit, ask each chat which of its threads need no read."""
        received_until = self._discovery.received_until
        queued, self._unread_at_start = self._unread_at_start, {}
        if received_until is None or not self._has_thread_limit:
            return
        threads_by_chat: dict[Address, list[Address]] = defaultdict(list)
        for start in queued.values():
            if start.address.thread:
                threads_by_chat[replace(start.address, thread=None)].append(start.address)
        for chat, threads in threads_by_chat.items():
            if len(threads) <= MANY_THREADS:
                continue
            await self._pacer.take_turn()
            try:
                request = partial(self._channel.activity, chat, received_until - LOOK_BACK, threads)
                active = await self._pacer.with_retry(request)
            except Exception as error:  # Each thread is then read, and reports its own failure.
                log.debug("The threads of %s could not be listed: %r", chat.key, error)
                continue
            for key in {thread.key for thread in threads} - {thread.key for thread in active}:
                if self._unread.get(key) is queued[key] and key not in self._waiting:
                    del self._unread[key]

    # Discovering other chats

    async def _keep_discovering(self) -> None:
        """Search for missed messages, and then keep `received_until` up to date.

        The search is repeated if it was incomplete, and always if events come by webhook.
        """
        if self._discovery.received_until is None:  # Nothing was missed before a first connection.
            await self._discovery.advance(self._prepared_at)
            complete = True
        else:
            complete = await self._discover(self._prepared_at, is_repeat=False)
        while True:
            # Only a connection that outlives this wait was surely alive when the wait began.
            began = clock.now()
            await asyncio.sleep(WATCH_SECONDS)
            await self._all_read.wait()
            self._covered.clear()
            if self._uses_webhook or not complete:
                complete = await self._discover(clock.now(), is_repeat=True)
            else:
                await self._discovery.advance(began - CLOCK_SKEW)

    async def _discover(self, began: float, *, is_repeat: bool) -> bool:
        """Read every chat that discovery finds. Return False if the search was incomplete."""

        async def queue_read(address: Address) -> None:
            if address.key in self._covered:
                return
            await self._all_read.wait()
            await self._pacer.take_turn()
            stored = await self._engine.read(partial(cursors.get, address=address))
            if address.key not in self._covered:
                self._enqueue(self._start_of_gap(address, stored, is_repeat=is_repeat))

        complete = await self._discovery.search(queue_read)
        if complete:
            await self._all_read.wait()
            await self._discovery.advance(began - CLOCK_SKEW)
        return complete


def _is_thread(entry: tuple[str, ChatCursor]) -> bool:
    _, cursor = entry
    return cursor.address.thread is not None
