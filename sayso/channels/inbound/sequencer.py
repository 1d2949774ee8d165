"""Stores each chat's events in the order in which they arrived, even when a write fails.

If the store is unavailable, the sequencer halts: it refuses all later events until the channel
has reconnected, so that no cursor moves past the event that was lost.

If an event meets a locked row, the event is deferred: it is stored unchanged and acknowledged, and
it is handled once the lock is released. Later events of the same chat queue behind it. Telegram
acknowledges updates in order, so without this one locked chat would stop the whole bot. Only
PostgreSQL has such locks.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, replace
from functools import cache, partial

from pydantic import ConfigDict, TypeAdapter

from sayso.channels.port import Incoming, Quote
from sayso.runtime.chats import inbox
from sayso.runtime.core.errors import RowLocked, StoreUnavailable
from sayso.runtime.core.records import DeferredEvent
from sayso.runtime.engine import Engine
from sayso.runtime.ports.store import Tx
from sayso.runtime.unit_of_work import UnitOfWork


@dataclass(frozen=True, slots=True)
class NewMessage:
    incoming: Incoming
    thread: list[Quote]  # The earlier messages of its thread, if they had to be fetched.


@dataclass(frozen=True, slots=True)
class Deletion:
    message_id: str


@dataclass(frozen=True, slots=True)
class Move:
    new_chat: str


@dataclass(frozen=True, slots=True)
class _AwaitMove:
    """Keeps the events under a group's new id behind its deferred `Move`."""

    old_chat: str


ChatEvent = NewMessage | Deletion | Move
# Handles an event of the given chat.
HandleEvent = Callable[[UnitOfWork, str, ChatEvent], None]
# Reports a deferred event that failed. The event is None if its stored form could not be read.
ReportFailure = Callable[[ChatEvent | None, Exception], Awaitable[None]]
# Returns whether a message is certain to be ignored, even after its chat's earlier events.
IsIgnored = Callable[[Tx, Incoming], bool]
DEFERRED_POLL_SECONDS = 0.1  # How often to check whether a chat still has deferred events.


class Sequencer:
    def __init__(
        self,
        engine: Engine,
        channel: str,
        handle: HandleEvent,
        report_failure: ReportFailure,
        is_ignored: IsIgnored,
    ) -> None:
        self._engine, self._channel = engine, channel
        self._handle, self._report_failure = handle, report_failure
        self._is_ignored = is_ignored
        self._halt_reason: str | None = None
        self._deferred_chats: set[str] = set()  # The chats that have deferred events.
        self._chats_to_drain = asyncio.Queue[str]()

    async def prepare(self) -> None:
        """Load the deferred chats and end any halt, before a connection delivers an event."""
        query = partial(inbox.chats_with_deferred_events, channel=self._channel)
        chats = await self._engine.read(query)
        self._deferred_chats, self._chats_to_drain = set(), asyncio.Queue()
        for chat in chats:
            self._mark_deferred(chat)
        self._halt_reason = None

    async def store(self, chat: str, event: ChatEvent) -> None:
        """Handle an event in a transaction, or defer the event if its chat is locked."""
        first_try = True

        def handle_or_defer(work: UnitOfWork) -> None:
            # The store runs a job again if it met a lock, which may happen as late as the commit.
            nonlocal first_try
            is_retry, first_try = not first_try, False
            if is_retry or self.is_deferring(chat):
                self._defer(work, chat, event)
            else:
                self._handle(work, chat, event)

        await self.write(chat, handle_or_defer)

    async def write(self, chat: str, job: Callable[[UnitOfWork], None]) -> None:
        """Run a job after the chat's earlier jobs. Raises `StoreUnavailable` during a halt."""

        def run_unless_halted(work: UnitOfWork) -> None:
            if self._halt_reason:
                raise StoreUnavailable(self._halt_reason)
            try:
                job(work)
            except RowLocked:
                raise
            except StoreUnavailable as error:
                self.halt(error)  # Halt at once, since the next job may share this commit.
                raise

        await self._engine.write(run_unless_halted, order_key=self._order_key(chat))

    def halt(self, error: StoreUnavailable) -> None:
        """Refuse all events until the next connection, because one event was not stored."""
        self._halt_reason = str(error)

    def is_deferring(self, chat: str) -> bool:
        return chat in self._deferred_chats

    def _order_key(self, chat: str) -> str:
        return f"{self._channel}/{chat}"

    def _defer(self, work: UnitOfWork, chat: str, event: ChatEvent | _AwaitMove) -> None:
        user = None
        if isinstance(event, Move):
            self._defer(work, event.new_chat, _AwaitMove(chat))
        elif isinstance(event, NewMessage):
            if self._is_ignored(work.tx, event.incoming):
                return  # Other people's talk is not stored, not even for a moment.
            user = event.incoming.user
            if event.incoming.edited_at is None:
                # As backlog, it is read again before its run starts, in case it has changed since.
                event = replace(event, incoming=replace(event.incoming, backlog=True))
        stored = json.dumps(work.secrets.mask_json(asdict(event)))
        inbox.defer_event(work.tx, self._channel, chat, user=user, event=stored)
        work.tx.after_commit(partial(self._mark_deferred, chat))

    def _mark_deferred(self, chat: str) -> None:
        if chat not in self._deferred_chats:
            self._deferred_chats.add(chat)
            self._chats_to_drain.put_nowait(chat)

    async def run(self) -> None:
        """Handle the deferred events of each chat, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(self._drain(await self._chats_to_drain.get()))

    async def _drain(self, chat: str) -> None:
        write = self._engine.write_with_retry
        # The look-up is ordered among the chat's new events, so that none can overtake another.
        while row := await write(partial(self._oldest, chat), order_key=self._order_key(chat)):
            event = None
            try:
                stored = _event_adapter().validate_python(json.loads(row.event))
                if isinstance(stored, _AwaitMove):
                    while self.is_deferring(stored.old_chat):
                        await asyncio.sleep(DEFERRED_POLL_SECONDS)
                else:
                    event = stored
                await write(partial(self._finish_deferred, row, event))
            except StoreUnavailable:
                raise
            except Exception as error:
                await self._report_failure(event, error)
                await write(partial(self._finish_deferred, row, None))

    def _oldest(self, chat: str, work: UnitOfWork) -> DeferredEvent | None:
        """Return the chat's oldest deferred event. If it has none, stop deferring its events."""
        row = inbox.oldest_deferred_event(work.tx, self._channel, chat)
        if row is None:
            work.tx.after_commit(partial(self._deferred_chats.discard, chat))
        return row

    def _finish_deferred(
        self, row: DeferredEvent, event: ChatEvent | None, work: UnitOfWork
    ) -> None:
        """Handle the event, if one is given, and delete its row."""
        if event and inbox.lock_deferred_event(work.tx, row):
            self._handle(work, row.chat, event)
        inbox.delete_deferred_event(work.tx, row)


@cache
def _event_adapter() -> TypeAdapter[ChatEvent | _AwaitMove]:
    return TypeAdapter(ChatEvent | _AwaitMove, config=ConfigDict(arbitrary_types_allowed=True))
