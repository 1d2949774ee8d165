"""Which messages may have reached a chat without our hearing of it.

Nothing is stored for an ordinary send. After a crash, the first waiting message of every chat is
in doubt. An orderly stop knows better, and leaves the exact list for the next start.
"""

import contextlib
from collections.abc import Iterable, Iterator

import orjson

from sayso.channels.caches import Recent
from sayso.channels.port import MarkupRefused, RateLimited, Undeliverable, Unreachable
from sayso.runtime.core import clock
from sayso.runtime.core.records import Preference
from sayso.runtime.core.values import DEFAULT_TENANT
from sayso.runtime.engine import Engine
from sayso.runtime.unit_of_work import UnitOfWork

MAX_DOUBTS = 10_000


class UnconfirmedSends:
    def __init__(self, engine: Engine, channel: str) -> None:
        self._engine = engine
        self._where = {"tenant": DEFAULT_TENANT, "name": f"channels/{channel}/doubts"}
        self._slots: Recent[bool] = Recent(MAX_DOUBTS)  # False if only a preview was being sent.

    def __contains__(self, slot: str) -> bool:
        return slot in self._slots

    def may_repeat(self, slot: str) -> bool:
        """Whether the slot's message itself may have arrived, and not only its preview."""
        return self._slots.get(slot, False)

    def add(self, slot: str, *, preview: bool) -> None:
        self._slots[slot] = self.may_repeat(slot) or not preview

    def settle(self, slot: str) -> None:
        self._slots.pop(slot, None)

    @contextlib.contextmanager
    def sending(self, slot: str, *, preview: bool = False) -> Iterator[bool]:
        """Around a send. Gives whether an earlier try may have arrived, and notes if this may."""
        try:
            yield slot in self
        except (RateLimited, MarkupRefused, Undeliverable, Unreachable):
            raise
        except BaseException:  # A cancellation too.
            self.add(slot, preview=preview)
            raise
        self.settle(slot)

    async def load(self, first_slots: Iterable[str]) -> None:
        """`first_slots` are those of each chat's first waiting message."""
        saved = await self._engine.read(lambda tx: tx.preferences.get(**self._where))
        saved_at, slots = orjson.loads(saved.value) if saved else (None, {})
        if saved is None or self._engine.node.last_restore.follows(saved_at):
            slots = dict.fromkeys(first_slots, True)
        self._slots.update(slots)
        if saved:  # The list is true only until the next send.
            await self._engine.write(lambda work: work.tx.preferences.delete(**self._where))

    async def save(self) -> None:
        """Only once nothing more will be sent."""
        value = orjson.dumps([clock.now(), dict(self._slots)]).decode()

        def job(work: UnitOfWork) -> None:
            work.tx.preferences.put(Preference(value=value, **self._where))

        await self._engine.write(job)
