"""The store on PostgreSQL: each job is one transaction, on a connection from a pool.

A transaction is retried automatically after a lock timeout, a deadlock, a duplicate key or a lost
connection. Each write also updates one of this node's rows in `commit_marks`. That row exists only
while the node has its lease, and it shows whether a commit happened if the server's answer was
lost.
"""

import asyncio
import contextlib
import contextvars
import itertools
import logging
import random
import time
import zlib
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sa

from sayso.adapters.store.postgres import engines
from sayso.adapters.store.postgres.lock_waits import LOCK_TIMEOUT_MS, LockWaits
from sayso.adapters.store.postgres.registry import PostgresRegistry
from sayso.adapters.store.postgres.sql import NOW, READ_WRITE, SNAPSHOT, PostgresSql, with_settings
from sayso.adapters.store.transaction import Tx
from sayso.runtime.core.errors import RowLocked, StoreUnavailable
from sayso.runtime.core.tasks import is_urgent, retrieve_exception
from sayso.runtime.ports import store as port

log = logging.getLogger(__name__)

T = TypeVar("T")
RETRY_SECONDS, URGENT_RETRY_SECONDS = 5, 1.5  # How long a job keeps being retried.
RECONNECT_SECONDS = 0.5  # How long a job keeps being retried while no connection can be made.
STRIPES = 16  # The number of rows over which each usage counter is split.
MAX_DUPLICATES = 10  # After this many duplicate-key errors, the cause is the job and not a race.

_BEGIN_READ = with_settings(SNAPSHOT, lock_timeout=LOCK_TIMEOUT_MS)
# A read in the thread is not retried, so it waits as long as the retries of other jobs take.
_BEGIN_THREAD_READ = with_settings(SNAPSHOT, lock_timeout=RETRY_SECONDS * 1000)
_CONFLICTS = (psycopg.errors.DeadlockDetected, psycopg.errors.SerializationFailure)
_OUTAGES = (psycopg.OperationalError, psycopg.InternalError)
_ERRORS = (psycopg.Error, sa.exc.DBAPIError)
_MARK_COMMIT = f"""UPDATE commit_marks SET serial = $3::int8
    WHERE node = $1 AND slot = $2 AND (SELECT expires_at FROM nodes WHERE id = $1) > {NOW}"""
_TERMINATE = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = ANY ($1::text[])"""
_LAST_COMMIT = "SELECT serial FROM commit_marks WHERE node = $1 AND slot = $2 FOR UPDATE"


@dataclass(slots=True)
class _ConnectionSlot:
    """Permission to use one connection of the pool. Each slot has its own row in `commit_marks`."""

    number: int
    sql: PostgresSql
    tx: Tx = field(init=False)

    def __post_init__(self) -> None:
        self.tx = Tx(self.sql)

    def progress(self) -> int:
        return self.sql.statements_sent

    def read(
        self, job: Callable[[port.Tx], T], connection: sa.Connection, begin_sql: str | None
    ) -> T:
        self.sql.begin(connection, begin_sql)
        try:
            return job(self.tx)
        finally:  # Commit, because after a rollback psycopg would prepare all its statements again.
            if begin_sql and not _is_closed(connection):
                self.sql.commit()


class _ConnectionLost(Exception):
    """The connection was lost. The transaction can be retried at once unless it committed."""


class PostgresStore:
    """The `Store` port on PostgreSQL."""

    def __init__(self, url: str, lease: float, connections: int) -> None:
        self._url, self._problem = url, ""
        self._pool = engines.Pool(url, pool_size=connections, max_overflow=0)
        self._lock_waits = LockWaits()
        self.registry = PostgresRegistry(
            url, lease, connections, self._lock_waits, self._pool.cut_connections
        )
        self._slots = asyncio.LifoQueue[_ConnectionSlot]()
        for number in range(connections):
            self._slots.put_nowait(_ConnectionSlot(number, PostgresSql(self._lock_waits.note)))
        self._serials = itertools.count(1)
        # The names of the transactions whose connections were lost.
        self._abandoned: set[str] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._latest: dict[str, asyncio.Task[Any]] = {}  # The latest job for each order key.
        self._reading_thread = ThreadPoolExecutor(1, "read")
        self._thread_engine = engines.blocking_engine(url, pool_size=1, pool_pre_ping=True)
        self._thread_slot = _ConnectionSlot(-1, PostgresSql())

    @property
    def problem(self) -> str | None:
        try:
            self.registry.check()
        except StoreUnavailable as error:
            return str(error)
        return self.registry.problem or self._problem or None

    @property
    def lock_waits(self) -> str | None:
        return self._lock_waits.describe()

    async def read(
        self, job: Callable[[port.Tx], T], *, in_thread: bool = False, snapshot: bool = True
    ) -> T:
        if in_thread:
            self.registry.check()
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._reading_thread, self._read_in_thread, job)
        return await asyncio.shield(self._start(self._retry(partial(self._read, job, snapshot))))

    async def write(
        self, job: Callable[[port.Tx], T], *, in_thread: bool = False, order_key: str | None = None
    ) -> T:
        """Run a write job.

        The job is synchronous code, but SQLAlchemy's `run_sync` runs it in a greenlet that yields
        to the event loop during each statement. So `in_thread` needs no thread here. It only says
        that the job's statements may be slow.
        """
        earlier = self._latest.get(order_key) if order_key else None
        # A conversation always uses the same stripe, so that a person's usage takes few rows.
        stripe = (
            zlib.crc32(order_key.encode(errors="replace")) if order_key else random.getrandbits(16)
        )
        attempt = partial(self._write, job, self.registry.id, stripe % STRIPES, in_thread)
        task = self._start(self._retry(attempt, earlier))
        if order_key:
            self._latest[order_key] = task
            task.add_done_callback(partial(self._forget, order_key))
        return await asyncio.shield(task)

    @property
    def file_size(self) -> int:
        return 0

    async def purge(self, *, rewrite: bool) -> None:
        """Do nothing, because a database server manages its own files."""

    async def close(self) -> None:
        """Let the queued jobs finish, and then give up the lease."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=max(self.registry.seconds_left, 0))
        with contextlib.suppress(StoreUnavailable):  # In that case the lease expires by itself.
            await self.registry.leave()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=RETRY_SECONDS)
        await self._pool.close()
        self._reading_thread.submit(self._thread_engine.dispose)
        self._reading_thread.shutdown(wait=False)

    def _start(self, transaction: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run a transaction in its own task, so that a cancelled caller cannot interrupt it."""
        self._tasks.add(task := asyncio.create_task(transaction))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(retrieve_exception)
        return task

    def _forget(self, order_key: str, task: asyncio.Task[Any]) -> None:
        if self._latest.get(order_key) is task:
            del self._latest[order_key]

    async def _retry(
        self,
        attempt: Callable[[_ConnectionSlot], Awaitable[T]],
        earlier: asyncio.Task[Any] | None = None,
    ) -> T:
        """Run a transaction after the `earlier` one has ended, and retry it while that may help."""
        queued_at, first_failure, duplicates, pause = time.monotonic(), 0.0, 0, 0.005
        if earlier:
            await asyncio.wait([earlier])
        while True:
            slot = await self._slots.get()
            try:
                return await attempt(slot)
            except (RowLocked, _ConnectionLost, *_ERRORS) as caught:
                error = engines.driver_error(caught)
            finally:
                self._slots.put_nowait(slot)
            now = time.monotonic()
            first_failure = first_failure or now
            retry_seconds = URGENT_RETRY_SECONDS if is_urgent.get() else RETRY_SECONDS
            if isinstance(error, RowLocked):
                # Time spent behind earlier jobs counts too, but every job gets a second attempt.
                if now > first_failure and now - queued_at > retry_seconds:
                    raise error
            elif isinstance(error, psycopg.errors.UniqueViolation):
                if (duplicates := duplicates + 1) > MAX_DUPLICATES:
                    raise error
            elif isinstance(error, (_ConnectionLost, *_CONFLICTS, *_OUTAGES)):
                is_transient = isinstance(error, (_ConnectionLost, *_CONFLICTS))
                if now - first_failure > (retry_seconds if is_transient else RECONNECT_SECONDS):
                    raise self._unavailable(error) from None
            else:
                raise error
            log.debug("A transaction is tried again: %r", error)
            # Retry a lost connection at once, since the pool may hold many dead ones.
            if not isinstance(error, _ConnectionLost):
                await asyncio.sleep(random.uniform(0, pause := min(pause * 2, 0.2)))

    async def _read(self, job: Callable[[port.Tx], T], snapshot: bool, slot: _ConnectionSlot) -> T:
        # A read without a transaction saves two round trips, but cannot limit its wait for a lock.
        begin_sql = _BEGIN_READ if snapshot or self._lock_waits.any_recent else None

        def transaction(connection: sa.Connection) -> T:
            try:
                return slot.read(job, connection, begin_sql)
            except _ERRORS as error:
                raise _ConnectionLost(error) if _is_closed(connection) else error from None

        self.registry.check()
        result = await self._pool.run(transaction, slot.progress)
        # If this process was frozen meanwhile, another node may have taken over what was read.
        self.registry.check()
        return result

    def _read_in_thread(self, job: Callable[[port.Tx], T]) -> T:
        try:
            with self._thread_engine.connect() as connection:
                try:
                    return self._thread_slot.read(job, connection, _BEGIN_THREAD_READ)
                finally:
                    if _is_closed(connection):  # Otherwise the pool would log a failed rollback.
                        connection.invalidate()
        except _ERRORS as error:
            if isinstance(engines.driver_error(error), _OUTAGES):
                raise StoreUnavailable(engines.describe_error(self._url, error)) from None
            raise

    async def _write(
        self,
        job: Callable[[port.Tx], T],
        node: str,
        stripe: int,
        is_slow: bool,
        slot: _ConnectionSlot,
    ) -> T:
        serial = next(self._serials)
        results: list[T] = []  # Filled just before COMMIT. If it is empty, no COMMIT was sent.
        name = f"sayso {node} {serial}"

        def transaction(connection: sa.Connection) -> None:
            try:
                self._terminate_abandoned(connection)
                slot.sql.begin(connection, self._begin_sql(name))
                result = job(slot.tx)
                mark = (_MARK_COMMIT, (node, slot.number, serial)) if slot.sql.has_written else None
                marked = slot.sql.flush(mark)
                self._check_lease(node)
                # The database ended the lease earlier than this node expected.
                if mark and not marked:
                    self.registry.give_up()
                    self.registry.check()
                results.append(result)
                slot.sql.commit()
            except _ERRORS as error:
                if not _is_closed(connection):
                    raise
                self._abandoned.add(name)
                raise _ConnectionLost(engines.driver_error(error)) from None

        self._check_lease(node)
        slot.tx.discard_effects()
        slot.sql.stripe = stripe
        try:
            await self._pool.run(transaction, None if is_slow else slot.progress)
        except _ConnectionLost:
            if not (results and await self._has_committed(node, slot, serial)):
                raise
        if self._problem:
            log.warning("The database can be written again.")
            self._problem = ""
        # Tasks that the effects start must not inherit the caller's language or urgency.
        contextvars.Context().run(slot.tx.run_effects)
        return results[0]

    def _begin_sql(self, name: str) -> str:
        """Build the SQL that begins a write, which other nodes can find under this name."""
        settings = {
            "application_name": name,
            "lock_timeout": LOCK_TIMEOUT_MS,
            "idle_in_transaction_session_timeout": self.registry.idle_timeout,
        }
        if self._pool.synchronous_commit == "off":
            settings["synchronous_commit"] = "on"
        return with_settings(READ_WRITE, **settings)

    async def _has_committed(self, node: str, slot: _ConnectionSlot, serial: int) -> bool:
        """Find out whether a transaction committed, after its connection broke during COMMIT.

        Retrying without knowing could apply the job twice, and not retrying could lose it.
        """

        def ask(connection: sa.Connection) -> Any:
            self._terminate_abandoned(connection)
            # The row lock makes this query wait until the transaction in question has ended.
            return connection.exec_driver_sql(_LAST_COMMIT, (node, slot.number)).scalar()

        while self.registry.seconds_left > 0 and node == self.registry.id:
            with contextlib.suppress(*_ERRORS):
                if (last := await self._pool.run(ask, slot.progress)) is None:
                    break
                return bool(last == serial)
            await asyncio.sleep(0.1)
        raise StoreUnavailable(
            f"{engines.label(self._url)} was lost during a commit, so the change may have been "
            "stored or not."
        )

    def _terminate_abandoned(self, connection: sa.Connection) -> None:
        """End the transactions of lost connections, which may still hold locks on the server."""
        if names := [*self._abandoned]:
            connection.exec_driver_sql(_TERMINATE, (names,))
            self._abandoned.difference_update(names)

    def _check_lease(self, node: str) -> None:
        """Raise if the lease has changed. A job must commit under the lease it started with."""
        self.registry.check()
        if node != self.registry.id:
            raise StoreUnavailable("This node lost its lease meanwhile.")

    def _unavailable(self, error: BaseException) -> StoreUnavailable:
        problem = engines.describe_error(self._url, error)
        if problem != self._problem:
            log.warning(problem)
        self._problem = problem
        return StoreUnavailable(problem)


def _is_closed(connection: sa.Connection) -> bool:
    if connection.invalidated:
        return True
    driver: Any = connection.connection.driver_connection
    return bool(driver.closed)
