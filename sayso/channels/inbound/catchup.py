"""Fetch what was said while we were away, on platforms that do not keep it for us.

Live messages are stored at once meanwhile, but their chat's turns wait until its past is read,
and they do not move its cursor: a crash in between must not make us skip that past.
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
from sayso.channels.inbound.chat_discovery import CLOCK_SKEW, LOOK_BACK, WATCH_SECONDS, Search
from sayso.channels.inbound.pacer import Pacer
from sayso.channels.inbound.rechecks import Rechecks
from sayso.channels.port import Channel, ChannelError, Incoming, Receiver, Undeliverable
from sayso.channels.webhook import Hooked
from sayso.runtime.core import clock
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.i18n import tr
from sayso.runtime.core.records import ChatCursor
from sayso.runtime.core.tasks import end
from sayso.runtime.core.values import DEFAULT_TENANT, Address
from sayso.runtime.engine import Engine
from sayso.runtime.ports.store import Below, Tx
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

THREAD_SECONDS = 30 * 86_400  # A thread idle for longer is read only if the search finds news.
MANY_THREADS = 5  # For more in one chat, it is cheaper to ask first which of them have news.
AT_ONCE = 4  # Discord allows 50 requests a second in all, and answers need their share.
UNREAD = "I was offline, and could not read back. If you wrote to me meanwhile, send it again."

Receive = Callable[[Incoming, ChatCursor], Awaitable[None]]  # With the place that is being read.


def posted_in(incoming: Incoming) -> Address:
    return replace(incoming.address, thread=None) if incoming.opens_thread else incoming.address


class CatchUp:
    def __init__(self, engine: Engine, channel: Channel) -> None:
        self._engine, self._channel = engine, channel
        abilities = channel.abilities
        self._searches = abilities.catches_up and abilities.searches_per_minute > 0
        # Nothing tells us when the platform cannot reach a webhook, so we search again and again.
        self._unwatched = isinstance(channel, Hooked) and channel.hook is not None
        self._pacer = Pacer(abilities.searches_per_minute)
        limit = abilities.thread_reads_per_minute
        self._thread_pacer = Pacer(limit) if limit else self._pacer
        self._search = Search(engine, channel, self._pacer)
        self._rechecks = Rechecks(channel, self._pacer, self._wake)
        self._unread: dict[str, ChatCursor] = {}  # Most recently active first.
        self._at_start: dict[str, ChatCursor] = {}  # Those that were unread when we connected.
        self._covered: set[str] = set()  # Read or being read, so the search passes them over.
        self._waiting: dict[str, list[Callable[[], None]]] = {}
        self._more, self._all_read = asyncio.Event(), asyncio.Event()
        self._armed_at = 0.0

    @property
    def problem(self) -> str | None:
        """A channel is not ready until the time of its first connection is stored."""
        return "connecting" if self._searches and self._search.heard_until is None else None

    async def arm(self) -> None:
        """Read the cursors, before a new connection's events can move them."""
        if not self._channel.abilities.catches_up:
            return

        def job(tx: Tx) -> list[ChatCursor]:
            places = tx.places.find(channel=self._channel.name, order="-cursor_at")
            self._rechecks.arm(tx)
            if self._searches:
                self._search.arm(tx, places)
            return places

        self._armed_at, self._pacer.limited = clock.now(), False
        places, recent = await self._engine.read(job), self._armed_at - THREAD_SECONDS
        self._unread, self._covered = {}, set()
        for place in places:
            if not place.address.thread or place.cursor_at > recent:
                gap = self._unwatched and place.cursor_at > (
                    self._search.heard_until or clock.now()
                )
                self._enqueue(self._since_heard(place.address, place) if gap else place)
        if self._thread_pacer is not self._pacer:  # Chats must not queue behind paced threads.
            self._unread = dict(sorted(self._unread.items(), key=_is_thread))
        self._at_start = dict(self._unread)
        for key in self._waiting.keys() - self._unread.keys():
            self._wake(key)

    def behind(self, address: Address, sent_at: float) -> bool:
        if self._rechecks.holds(address.key):
            return True
        place = self._unread.get(address.key)
        return place is not None and (sent_at > place.cursor_at or bool(self._chat_before(place)))

    def when_caught_up(self, address: Address, callback: Callable[[], None]) -> None:
        if address.key in self._unread or self._rechecks.holds(address.key):
            self._waiting.setdefault(address.key, []).append(callback)
        else:
            callback()

    def note(
        self, work: UnitOfWork, incoming: Incoming, *, ours: bool, source: ChatCursor | None
    ) -> None:
        """Move the cursors past a message, which is live unless it was read back from `source`.

        One that is `ours` makes its chat and thread known.
        """
        if not (self._channel.abilities.catches_up and incoming.in_history):
            return
        # An edit of an old message says nothing of how far its chat has been read.
        in_order = not incoming.edited_at or bool(source and incoming.sent_at > source.cursor_at)
        if ours and incoming.backlog and not (source or incoming.edited_at):
            self._rechecks.add(incoming.address, incoming.id)  # A retry repeats the first version.
        for address in dict.fromkeys((posted_in(incoming), incoming.address)):
            place = work.tx.places.get(key=address.key)
            own = incoming.opens_thread and address.thread is not None
            if (place or ours) and not own:
                self._go_before_search(address, place)
            if place and own and ours and source and in_order:
                # A live message made the thread known, and its cursor may be past what is unread.
                work.tx.places.delete(key=place.key)
                place = None
            if place is None and ours:
                self._make_known(work, address, incoming, source, own=own, in_order=in_order)
            elif place and in_order and self._unread.get(place.key, source) is source:
                # Not while another read of it is due, or that would skip some.
                earlier = {"key": place.key, "cursor_at": Below(incoming.sent_at)}
                work.tx.places.update(earlier, cursor=incoming.id, cursor_at=incoming.sent_at)

    def _make_known(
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
            work.tx.places.add(unread)  # From where the read starts, in case we crash during it.
            return
        place = _place(address, incoming.id, incoming.sent_at, own=own)
        if not in_order and self._searches and (edited_at := incoming.edited_at):
            place = _place(address, self._channel.cursor_at(edited_at), edited_at, own=own)
        work.tx.places.add(place)
        if not unread and (source or self._chat_before(place)):  # More may have been said there.
            # At once, or a live message that shares this commit would move the cursor.
            self._enqueue(place)

    def _go_before_search(self, address: Address, place: ChatCursor | None) -> None:
        """Someone is writing where the search has not looked yet, so read that place now."""
        if self._search.has_yet_to_reach(address) and address.key not in self._covered:
            if (chat := replace(address, thread=None)).key not in self._covered:
                self._enqueue(self._since_heard(chat, None))
            if address.thread:
                self._enqueue(self._since_heard(address, place))

    def _since_heard(
        self, address: Address, known: ChatCursor | None, *, again: bool = False
    ) -> ChatCursor:
        """A place, to be read from the time up to which we have heard everything."""
        since = self._search.heard_until
        assert since is not None
        # Reading behind a cursor is safe only while the receipts of those messages are kept.
        behind_cursor = (again or self._unwatched) and since > clock.now() - EDITABLE_SECONDS
        if known and known.cursor_at > since and not behind_cursor:
            return known
        return _place(address, self._channel.cursor_at(since), since, own=bool(known and known.own))

    def _enqueue(self, place: ChatCursor) -> None:
        self._unread[place.key] = place
        self._covered.add(place.key)
        self._all_read.clear()
        self._more.set()

    async def run(self, receive: Receive, receiver: Receiver) -> None:
        """For as long as one connection lasts."""
        if not self._channel.abilities.catches_up:
            return
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._rechecks.run(receiver))
            if self._searches:
                tasks.create_task(self._keep_searching())
            tasks.create_task(self._pass_over_quiet_threads())
            while True:
                await self.read_all(receive)
                self._all_read.set()
                self._more.clear()
                await self._more.wait()

    async def read_all(self, receive: Receive) -> None:
        reads: dict[str, asyncio.Task[ChatCursor]] = {}
        try:
            while self._unread:
                # Chats in which someone is waiting go first.
                for key in filter(self._unread.__contains__, chain(self._waiting, self._unread)):
                    if len(reads) == AT_ONCE:
                        break
                    place = self._chat_before(self._unread[key]) or self._unread[key]
                    if place.key not in reads:
                        reads[place.key] = asyncio.create_task(self._read(place, receive))
                await asyncio.wait(reads.values(), return_when=asyncio.FIRST_COMPLETED)
                for key in [key for key, read in reads.items() if read.done()]:
                    if reads.pop(key).result() is self._unread.get(
                        key
                    ):  # Not wound back meanwhile.
                        del self._unread[key]
                        self._wake(key)
        finally:
            await end(reads.values())

    async def _pass_over_quiet_threads(self) -> None:
        """Where thread reads are rationed, one request tells which of a chat's need none."""
        heard_until, known, self._at_start = self._search.heard_until, self._at_start, {}
        if heard_until is None or self._thread_pacer is self._pacer:
            return
        chats: dict[Address, list[Address]] = defaultdict(list)
        for address in (place.address for place in known.values() if place.address.thread):
            chats[replace(address, thread=None)].append(address)
        for chat, threads in chats.items():
            if len(threads) <= MANY_THREADS:
                continue
            await self._pacer.take_turn()
            try:
                ask = partial(self._channel.activity, chat, heard_until - LOOK_BACK, threads)
                active = await self._pacer.patiently(ask)
            except Exception as error:  # Each thread is then read, and reports its own failure.
                log.debug("The threads of %s could not be listed: %r", chat.key, error)
                continue
            for key in {thread.key for thread in threads} - {one.key for one in active}:
                if self._unread.get(key) is known[key] and key not in self._waiting:
                    del self._unread[key]

    async def _keep_searching(self) -> None:
        if self._search.heard_until is None:
            await self._search.advance(self._armed_at)
            complete = True
        else:
            complete = await self._search_once(self._armed_at, again=False)
        while True:
            # Only a connection that outlives this wait was surely alive when the wait began.
            began = clock.now()
            await asyncio.sleep(WATCH_SECONDS)
            await self._all_read.wait()
            self._covered.clear()
            if self._unwatched or not complete:
                complete = await self._search_once(clock.now(), again=True)
            else:
                await self._search.advance(began - CLOCK_SKEW)

    async def _search_once(self, began: float, *, again: bool) -> bool:
        async def read(address: Address) -> None:
            if address.key in self._covered:
                return
            await self._all_read.wait()
            await self._pacer.take_turn()
            known = await self._engine.read(lambda tx: tx.places.get(key=address.key))
            if address.key not in self._covered:
                self._enqueue(self._since_heard(address, known, again=again))

        if complete := await self._search.run(read):
            await self._all_read.wait()
            await self._search.advance(began - CLOCK_SKEW)
        return complete

    def _chat_before(self, place: ChatCursor) -> ChatCursor | None:
        """The unread chat that may hold a thread's opening, which says where to read it from."""
        if place.own or not place.address.thread:
            return None
        return self._unread.get(replace(place.address, thread=None).key)

    async def _read(self, place: ChatCursor, receive: Receive) -> ChatCursor:
        cursor, heard_until = place.cursor, self._search.heard_until
        if heard_until is not None and heard_until - LOOK_BACK < place.cursor_at:
            cursor = self._channel.cursor_at(heard_until - LOOK_BACK)

        def is_news(incoming: Incoming) -> bool:
            if heard_until is None or (incoming.edited_at or 0) > heard_until:
                return True
            return incoming.sent_at >= place.cursor_at and incoming.id != place.cursor

        async def read_on() -> None:
            nonlocal cursor
            async for incoming in self._channel.history(place.address, cursor):
                if is_news(incoming):
                    await receive(replace(incoming, backlog=True), place)
                cursor = incoming.id
                await pacer.sit_out_limits()  # The next may be on another page.

        pacer = self._thread_pacer if place.address.thread else self._pacer
        if (pacer.limited or pacer is not self._pacer) and place.key not in self._waiting:
            await pacer.take_turn()  # Leave room under the limit for live chats.
        try:
            await pacer.patiently(read_on)
        except StoreUnavailable:
            raise
        except Exception as error:
            unforeseen = not isinstance(error, ChannelError)
            text = "What was said in %s while we were away is unread: %s"
            log.warning(text, place.key, dead_letters.describe(error), exc_info=unforeseen)
            if not isinstance(error, Undeliverable):
                dead_letters.show_in_health(self._engine.node, self._channel.name, error)
                await self._engine.write(partial(_give_up, place.address, error))
        return place

    def _wake(self, key: str) -> None:
        for callback in self._waiting.pop(key, ()):
            callback()


def _is_thread(entry: tuple[str, ChatCursor]) -> bool:
    return entry[1].address.thread is not None


def _place(address: Address, cursor: str, cursor_at: float, *, own: bool) -> ChatCursor:
    return ChatCursor(
        key=address.key,
        tenant=DEFAULT_TENANT,
        channel=address.channel,
        address=address,
        cursor=cursor,
        cursor_at=cursor_at,
        own=own,
    )


def _give_up(address: Address, error: Exception, work: UnitOfWork) -> None:
    if work.tx.places.count(key=address.key):  # We say nothing where nobody has spoken to us.
        work.post(address, tr(UNREAD))
    reason = f"Messages that were missed here could not be read: {dead_letters.describe(error)}."
    dead_letters.set_aside(work, address, tr(UNREAD), reason)
