"""Reads the messages of unfinished runs again, to find edits and deletions that were missed."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from sayso.channels.inbound.pacer import Pacer
from sayso.channels.port import Channel, ChannelError, MessageGone, Receiver
from sayso.runtime.chats import conversations
from sayso.runtime.core.values import Address
from sayso.runtime.ports.store import Tx

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Recheck:
    address: Address
    message_id: str
    run_started: bool  # A run that has not started is held back until the message has been read.


class Rechecks:
    def __init__(self, channel: Channel, pacer: Pacer, release: Callable[[str], None]) -> None:
        """`release` is called with an address's key when its runs are no longer held back."""
        self._channel, self._pacer, self._release = channel, pacer, release
        self._queue: deque[_Recheck] = deque()
        self._held: Counter[str] = Counter()  # The number of runs held back, by address key.
        self._queue_grew = asyncio.Event()

    def prepare(self, tx: Tx) -> None:
        """Queue the messages of the channel's unfinished runs, before a connection is made."""
        self._queue.clear()
        self._held.clear()
        for run in conversations.unfinished_runs_of_channel(tx, self._channel.name):
            assert run.address
            self.add(run.address, run.client_message_id, run_started=run.checkpoint is not None)

    def add(self, address: Address, message_id: str, *, run_started: bool = False) -> None:
        recheck = _Recheck(address, message_id, run_started)
        if run_started:
            self._queue.append(recheck)
        else:
            self._queue.appendleft(recheck)
            self._held[address.key] += 1
        self._queue_grew.set()

    def holds(self, key: str) -> bool:
        """Return whether the runs of the address with this key are held back."""
        return key in self._held

    async def run(self, receiver: Receiver) -> None:
        """Check the queued messages, until cancelled."""
        while True:
            while not self._queue:
                self._queue_grew.clear()
                await self._queue_grew.wait()
            recheck = self._queue.popleft()
            await self._check(recheck, receiver)
            if not recheck.run_started:
                key = recheck.address.key
                self._held[key] -= 1
                if not self._held[key]:
                    del self._held[key]
                    self._release(key)

    async def _check(self, recheck: _Recheck, receiver: Receiver) -> None:
        address, message_id = recheck.address, recheck.message_id
        reread = partial(self._channel.reread, address, message_id)
        try:
            current = await self._pacer.with_retry(reread)
        except MessageGone:
            await receiver.deleted(address.chat, message_id)
        except ChannelError as error:  # The run goes on with the stored text.
            log.warning("Message %s in %s could not be read: %s", message_id, address.key, error)
        except Exception as error:
            await receiver.unreadable(error)
        else:
            if current and current.edited_at:
                await receiver.message(replace(current, backlog=True))
            elif current and not recheck.run_started:
                # Removing a file may not mark a message as edited, so compare it anyway. That is
                # not done for a started run, which would stop if a mentioned person was renamed.
                as_edit = replace(current, edited_at=current.sent_at, addressed=True, backlog=True)
                await receiver.message(as_edit)
