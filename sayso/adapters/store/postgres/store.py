"""The store on PostgreSQL, for a node that holds a lease.

A batch of shared jobs runs beside other nodes' batches, locking only the rows that it needs. Any
other batch has the database to itself, as on SQLite. So does a shared one that has clashed.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

import psycopg
from sqlalchemy.util import greenlet_spawn

from sayso.adapters.store.batching import ALONE, BatchingStore, Job
from sayso.adapters.store.postgres.database import EXCLUSIVE, NOW, SHARED, SNAPSHOT, TURN, trouble
from sayso.adapters.store.postgres.registry import PostgresRegistry
from sayso.adapters.store.postgres.sql import PostgresSql
from sayso.adapters.store.postgres.wire import Wire
from sayso.adapters.store.rows import Tx
from sayso.runtime.errors import StoreUnavailable
from sayso.runtime.ports import store as port

T = TypeVar("T")

# Two batches that each wait for the other's rows give up sooner than the server would notice.
_BESIDE_OTHERS = f"SELECT {SHARED}, set_config('lock_timeout', '200ms', true)"
_TAKE_TURN = f"SELECT set_config('lock_timeout', '0', true), {TURN}"
# It goes out with the COMMIT, so it has to fail by itself: without the lease it divides by zero.
_FENCE = f"""WITH held AS (UPDATE nodes SET commits = $2
    WHERE id = $1 AND commits < $2 AND expires_at > {NOW} RETURNING 1)
    SELECT 1 / count(*) FROM held"""
# If that commit has not happened, this keeps it from happening later.
_DID_COMMIT = """UPDATE nodes SET commits = CASE commits WHEN $2 THEN $2 ELSE $2 + 1 END
    WHERE id = $1 RETURNING commits = $2"""
_OUTAGES = (psycopg.OperationalError, psycopg.InternalError)


class PostgresStore(BatchingStore):
    max_batch = 32  # The server slows down past 64 savepoints, and rows stay locked meanwhile.
    spoilers = (psycopg.Error,)

    def __init__(self, url: str, lease: float) -> None:
        self._sql = PostgresSql()
        super().__init__(Tx(self._sql))
        self.registry = PostgresRegistry(url, lease, self._drop_all)
        self._url, self._commits = url, 0
        self._wires: dict[str, Wire] = {}
        self._reads: list[Job] = []
        self._read_tx, self._slow_tx = Tx(PostgresSql()), Tx(PostgresSql())
        self._reader: asyncio.Task[None] | None = None
        self._slow_wire: Wire | None = None
        self._reading_thread = ThreadPoolExecutor(1, "read")

    @property
    def problem(self) -> str | None:
        try:
            self.registry.check()
        except StoreUnavailable as error:
            return str(error)
        return self.registry.problem or self._problem

    async def read(self, job: Callable[[port.Tx], T], *, aside: bool = False) -> T:
        loop = asyncio.get_running_loop()
        if aside:
            self.registry.check()
            return await loop.run_in_executor(self._reading_thread, self._read_slowly, job)
        self._reads.append(Job(job, future := loop.create_future(), contextvars.copy_context()))
        if self._reader is None:
            self._reader = asyncio.create_task(self._read_all(), context=contextvars.Context())
        return cast(T, await future)

    async def finish(self) -> None:
        """Let what is queued be done, before the lease is given up."""
        if tasks := [task for task in (self._flusher, self._reader) if task]:
            await asyncio.wait(tasks, timeout=max(self.registry.seconds_left, 0))

    async def close(self) -> None:
        await self.finish()
        with contextlib.suppress(StoreUnavailable):  # Then the lease runs out by itself.
            await self.registry.leave()
        if self._slow_wire:
            self._reading_thread.submit(self._slow_wire.close)
        self._reading_thread.shutdown(wait=False)

    def _drop_all(self) -> None:
        """Nothing that was asked under one lease may be done under the next."""
        for wire in self._wires.values():
            wire.close("this node has lost its lease")
        while self._jobs:
            job = self._jobs.popleft()
            job.error = StoreUnavailable(self.problem or "")
            job.answer()

    async def _wire(self, use: str) -> Wire:
        self.registry.check()
        if not ((wire := self._wires.get(use)) and wire.open):
            node = self.registry.id
            try:
                wire = await Wire.on_loop(self._url, f"sayso {node}", self.registry.settings)
            except psycopg.Error as error:
                raise StoreUnavailable(trouble(self._url, error)) from None
            self._wires[use] = wire
        return wire

    def _admits(self, first: Job, job: Job) -> bool:
        return super()._admits(first, job) and (job.shared or not first.shared)

    async def _begin(self, first: Job) -> None:
        self._node, self._first = self.registry.id, first
        self._sql.begin(wire := await self._wire("write"), eager=first.tries == ALONE)
        wire.send(_BESIDE_OTHERS if first.shared else f"SELECT {EXCLUSIVE}")

    async def _run(self, job: Job) -> None:
        await greenlet_spawn(self._apply, job)

    async def _commit(self) -> bool:
        await greenlet_spawn(self._settle)
        self._check_lease()
        wire, self._commits = self._sql.wire, self._commits + 2
        if self._sql.wrote:
            wire.send(_FENCE, (self._node, self._commits))
        try:
            await greenlet_spawn(wire.fetch, "COMMIT")
        except psycopg.errors.DivisionByZero:
            self.registry.give_up()
            raise
        except psycopg.Error:
            if wire.open or not (self._sql.wrote and await self._did_commit()):
                raise
        return self._sql.wrote

    def _settle(self) -> None:
        wire = self._sql.wire
        if self._tx.last_steps and self._first.shared:
            wire.send(_TAKE_TURN)
        self._tx.settle()
        if any(statement.must for statement in wire.queue):
            wire.exchange()

    async def _did_commit(self) -> bool:
        """The answer to a COMMIT was lost. To guess would be to lose the batch, or repeat it."""
        while True:
            self._check_lease()
            with contextlib.suppress(psycopg.Error, StoreUnavailable):
                wire = await self._wire("write")
                found = await greenlet_spawn(wire.fetch, _DID_COMMIT, (self._node, self._commits))
                return bool(found and found[0][0])
            await asyncio.sleep(0.1)

    def _check_lease(self) -> None:
        self.registry.check()
        if self._node != self.registry.id:
            raise StoreUnavailable("This node lost its lease meanwhile.")

    async def _rollback(self, error: Exception) -> StoreUnavailable | None:
        if wire := self._wires.get("write"):
            await _abandon(wire)
        try:
            self._check_lease()
        except StoreUnavailable as lapse:
            return lapse
        if isinstance(error, StoreUnavailable):
            return error
        if isinstance(error, _OUTAGES) and self._first.tries == ALONE:
            return StoreUnavailable(trouble(self._url, error))
        return None

    async def _read_all(self) -> None:
        """Those that wait together share a snapshot, which is newer than any of them."""
        try:
            while self._reads:
                batch, self._reads = self._reads, []
                try:
                    await self._read_together([j for j in batch if not j.future.cancelled()])
                except StoreUnavailable as error:
                    for job in batch:
                        if not job.future.done():
                            job.error = error
                            job.answer()
        finally:
            self._reader = None

    async def _read_together(self, batch: list[Job]) -> None:
        tx, wire = self._read_tx, None
        for job in batch:
            if wire is None:
                cast(PostgresSql, tx.sql).begin(wire := await self._wire("read"), SNAPSHOT)
            try:
                job.result = await greenlet_spawn(job.context.run, job.work, tx)
            except psycopg.Error as error:
                await _abandon(wire)
                wire, job.error = None, self._explained(error)
            except Exception as error:
                job.error = error
            tx.forget()
            self.registry.check()  # After a freeze, what was read may be another node's by now.
            job.answer()
        if wire:
            await _abandon(wire)

    def _read_slowly(self, job: Callable[[port.Tx], T]) -> T:
        try:
            if self._slow_wire:
                with contextlib.suppress(psycopg.Error):  # It may have been cut while idle.
                    self._slow_wire.fetch("SELECT")
            if not (self._slow_wire and self._slow_wire.open):
                self._slow_wire = Wire(self._url)
            cast(PostgresSql, self._slow_tx.sql).begin(self._slow_wire, SNAPSHOT)
            return job(self._slow_tx)
        except psycopg.Error as error:
            raise self._explained(error) from error
        finally:
            self._slow_tx.forget()
            if self._slow_wire:
                _roll_back(self._slow_wire)

    def _explained(self, error: psycopg.Error) -> Exception:
        outage = isinstance(error, _OUTAGES)
        return StoreUnavailable(trouble(self._url, error)) if outage else error


async def _abandon(wire: Wire) -> None:
    await greenlet_spawn(_roll_back, wire)


def _roll_back(wire: Wire) -> None:
    wire.queue.clear()
    try:
        wire.fetch("ROLLBACK")
    except psycopg.Error:
        wire.close()
