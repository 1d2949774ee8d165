"""Read the messages of unfinished runs again, in case they were changed while we were away."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from sayso.channels.inbound.pacer import Pacer
from sayso.channels.port import Channel, ChannelError, MessageGone, Receiver
from sayso.runtime.core.states import UNFINISHED
from sayso.runtime.core.values import DEFAULT_TENANT, Address, Json
from sayso.runtime.ports.store import Tx

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Waiting:
    address: Address
    message_id: str
    begun: bool  # If not, its run is held back until the message has been read.


class Rechecks:
    def __init__(self, channel: Channel, pacer: Pacer, release: Callable[[str], None]) -> None:
        """`release` is called with an address's key when its runs are held back no longer."""
        self._channel, self._pacer, self._release = channel, pacer, release
        self._queue: deque[_Waiting] = deque()
        self._held: Counter[str] = Counter()
        self._more = asyncio.Event()

    def arm(self, tx: Tx) -> None:
        self._queue.clear()
        self._held.clear()
        where: Json = {"tenant": DEFAULT_TENANT, "status": UNFINISHED, "schedule_id": None}
        for run_id in tx.runs.distinct("id", **where):
            try:
                run = tx.runs.get(id=run_id)
            except ValueError:  # The engine reports a damaged row. The channel must still connect.
                continue
            if run and run.address and run.address.channel == self._channel.name:
                self.add(run.address, run.client_message_id, begun=run.checkpoint is not None)

    def add(self, address: Address, message_id: str, *, begun: bool = False) -> None:
        waiting = _Waiting(address, message_id, begun)
        if begun:
            self._queue.append(waiting)
        else:
            self._queue.appendleft(waiting)
            self._held[address.key] += 1
        self._more.set()

    def holds(self, key: str) -> bool:
        return key in self._held

    async def run(self, receiver: Receiver) -> None:
        """Until cancelled."""
        while True:
            while not self._queue:
                self._more.clear()
                await self._more.wait()
            await self._check(waiting := self._queue.popleft(), receiver)
            if not waiting.begun:
                self._held[key := waiting.address.key] -= 1
                if not self._held[key]:
                    del self._held[key]
                    self._release(key)

    async def _check(self, waiting: _Waiting, receiver: Receiver) -> None:
        address, message_id = waiting.address, waiting.message_id
        try:
            now = await self._pacer.patiently(partial(self._channel.reread, address, message_id))
        except MessageGone:
            await receiver.deleted(address.chat, message_id)
        except ChannelError as error:  # Its run goes on with the words that we know.
            log.warning("Message %s in %s could not be read: %s", message_id, address.key, error)
        except Exception as error:
            await receiver.unreadable(error)
        else:
            # Removing a file may leave no mark of an edit. A run that has begun needs the mark,
            # so that it is not stopped because someone whom it mentions has a new name.
            if now and now.edited_at:
                await receiver.message(replace(now, backlog=True))
            elif now and not waiting.begun:
                unmarked = replace(now, edited_at=now.sent_at, addressed=True, backlog=True)
                await receiver.message(unmarked)
