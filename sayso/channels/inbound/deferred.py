"""Keeps one chat whose rows are locked from holding up the others.

Telegram acknowledges updates in order, so an event that cannot be stored would stop the whole bot.
An event that meets a lock is therefore stored as it came, and handled once the lock is released.
Its chat's later events queue behind it. Only PostgreSQL has such locks.
"""

import asyncio
import functools
import itertools
import json
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from functools import partial

from pydantic import ConfigDict, TypeAdapter

from sayso.channels.port import Incoming, Quote
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.records import DeferredEvent
from sayso.runtime.core.values import DEFAULT_TENANT
from sayso.runtime.engine import Engine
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


ChatEvent = NewMessage | Deletion | Move
Apply = Callable[[UnitOfWork, str, ChatEvent], None]  # Handles an event of the given chat.
# Reports an event that failed with an unforeseen error. It is None if it could not be read.
SetAside = Callable[[ChatEvent | None, Exception], Awaitable[None]]


class DeferredEvents:
    def __init__(self, engine: Engine, channel: str, apply: Apply, set_aside: SetAside) -> None:
        self._engine, self._channel = engine, channel
        self._apply, self._set_aside = apply, set_aside
        self._chats: set[str] = set()  # The chats that have deferred events.
        self._new_chats = asyncio.Queue[str]()

    def order_key(self, chat: str) -> str:
        return f"{self._channel}/{chat}"

    async def load(self) -> None:
        """Before a connection delivers its first event."""
        self._chats, self._new_chats = set(), asyncio.Queue()
        where = {"channel": self._channel}
        for chat in await self._engine.read(
            lambda tx: tx.deferred_events.distinct("chat", **where)
        ):
            self._note(chat)

    def job(self, chat: str, event: ChatEvent) -> Callable[[UnitOfWork], None]:
        """Return a write job that handles the event, or defers it if the job has to run again.

        The store runs a job again when it met a lock, which may happen as late as its commit.
        """
        tries = itertools.count(1)

        def apply_or_defer(work: UnitOfWork) -> None:
            if next(tries) == 1 and chat not in self._chats:
                self._apply(work, chat, event)
            else:
                self._defer(work, chat, event)

        return apply_or_defer

    def _defer(self, work: UnitOfWork, chat: str, event: ChatEvent) -> None:
        author = event.incoming.user if isinstance(event, NewMessage) else None
        row = DeferredEvent(
            tenant=DEFAULT_TENANT,
            channel=self._channel,
            chat=chat,
            person_id=author and f"{self._channel}:{author}",
            event=json.dumps(work.secrets.mask_json(asdict(event))),
        )
        work.tx.deferred_events.add(row)
        work.tx.after_commit(partial(self._note, chat))

    async def run(self) -> None:
        """Handle the deferred events of each chat, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(self._work_off(await self._new_chats.get()))

    def _note(self, chat: str) -> None:
        if chat not in self._chats:
            self._chats.add(chat)
            self._new_chats.put_nowait(chat)

    async def _work_off(self, chat: str) -> None:
        # This look takes its turn among the chat's new events, so that none can overtake another.
        while row := await self._engine.write_with_retry(
            partial(self._oldest, chat), order_key=self.order_key(chat)
        ):
            event = None
            try:
                event = _adapter().validate_python(json.loads(row.event))
                await self._engine.write_with_retry(partial(self._handle, row, event))
            except StoreUnavailable:
                raise
            except Exception as error:
                await self._set_aside(event, error)
                await self._engine.write_with_retry(partial(self._handle, row, None))

    def _oldest(self, chat: str, work: UnitOfWork) -> DeferredEvent | None:
        found = work.tx.deferred_events.find(channel=self._channel, chat=chat, order="id", limit=1)
        if not found:
            work.tx.after_commit(partial(self._chats.discard, chat))
        return found[0] if found else None

    def _handle(self, row: DeferredEvent, event: ChatEvent | None, work: UnitOfWork) -> None:
        if event and work.tx.deferred_events.lock(id=row.id):  # Its author may have been erased.
            self._apply(work, row.chat, event)
        work.tx.deferred_events.delete(id=row.id)


@functools.cache
def _adapter() -> TypeAdapter[ChatEvent]:
    return TypeAdapter(ChatEvent, config=ConfigDict(arbitrary_types_allowed=True))
