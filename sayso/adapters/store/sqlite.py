"""The store on SQLite, with group commit: jobs that are waiting together share one disk flush.

Statements take microseconds, so they run on the event loop. In a separate thread, each would have
to wait for the GIL. Only the commit, which waits for the disk, runs in a thread, and so does a job
that is marked `in_thread`.
"""

import asyncio
import contextvars
import logging
import sqlite3
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

from sayso.adapters.store.database import SqliteSql, connect, driver, empty_log, rewrite_file
from sayso.adapters.store.transaction import Tx
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.tasks import is_urgent
from sayso.runtime.ports import store as port

log = logging.getLogger(__name__)

T = TypeVar("T")
LOCK_SECONDS = 5  # How long a write waits for another program's lock.
READER_SECONDS = 20  # How long a purge waits for another program to finish reading.
# After this many urgent jobs another job runs, so that a flood of messages cannot starve runs.
URGENT_IN_A_ROW = 8


@dataclass(slots=True)
class _Job:
    """A write job that is queued or running, and its outcome."""

    work: Callable[[port.Tx], Any]
    future: asyncio.Future[Any]
    context: contextvars.Context
    in_thread: bool
    result: Any = None
    error: Exception | None = None
    queued_at: float = field(default_factory=time.monotonic)

    def answer(self) -> None:
        if self.future.done():
            return
        if self.error:
            self.future.set_exception(self.error)
        else:
            self.future.set_result(self.result)


class _ReadConnection:
    """A read-only connection, which runs each job in its own transaction."""

    def __init__(self, path: Path) -> None:
        self._tx = Tx(SqliteSql(connection := connect(path)))
        self._raw, self.close = driver(connection), connection.close
        self._raw.execute("PRAGMA query_only = ON")

    def run(self, job: Callable[[port.Tx], T]) -> T:
        try:
            self._raw.execute("BEGIN")  # This gives all the job's statements one snapshot.
            return job(self._tx)
        except sqlite3.OperationalError as error:
            raise _unavailable(error) from error
        finally:
            self._raw.rollback()
            self._tx.discard_effects()


class SqliteStore:
    """The `Store` port on SQLite."""

    max_batch = 64  # This limit leaves the event loop time for other work when many jobs wait.
    lock_waits = None  # Another program's lock stops every write, so `problem` reports it.

    def __init__(self, path: Path) -> None:
        self._writer = connect(path)
        self._tx = Tx(SqliteSql(self._writer))
        self.problem: str | None = None
        self._jobs: deque[_Job] = deque()
        self._urgent_jobs = 0
        self._flusher: asyncio.Task[None] | None = None
        self._raw, self._changes = driver(self._writer), 0
        # Otherwise SQLite would block the event loop while it waits for a lock.
        self._raw.execute("PRAGMA busy_timeout = 0")
        self._path, self._purging, self._purged_at = path, asyncio.Lock(), 0.0
        self._reader, self._thread_reader = _ReadConnection(path), _ReadConnection(path)
        self._thread = ThreadPoolExecutor(1, "commit")
        self._reading_thread = ThreadPoolExecutor(1, "read")

    async def read(
        self, job: Callable[[port.Tx], T], *, in_thread: bool = False, snapshot: bool = True
    ) -> T:
        if not in_thread:
            return self._reader.run(job)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._reading_thread, self._thread_reader.run, job)

    async def write(
        self, job: Callable[[port.Tx], T], *, in_thread: bool = False, order_key: str | None = None
    ) -> T:
        """Run a write job. `order_key` is ignored, since all but urgent jobs commit in order."""
        future = asyncio.get_running_loop().create_future()
        self._enqueue(_Job(job, future, contextvars.copy_context(), in_thread))
        if self._flusher is None:
            self._flusher = asyncio.create_task(
                self._flush(), name="store", context=contextvars.Context()
            )
        return cast(T, await future)

    @property
    def file_size(self) -> int:
        return self._path.stat().st_size

    async def purge(self, *, rewrite: bool) -> None:
        if rewrite:
            await self._between_writes(rewrite_file)
        deadline = time.monotonic() + READER_SECONDS
        while not await self._between_writes(empty_log):
            if time.monotonic() > deadline:
                raise StoreUnavailable("Another program keeps reading the database's old pages.")
            await asyncio.sleep(0.2)

    async def _between_writes(self, step: Callable[[Path], T]) -> T:
        """Run a maintenance step on its own connection, while new batches wait."""
        async with self._purging:
            try:
                return await asyncio.to_thread(step, self._path)
            except sqlite3.Error as error:
                raise _unavailable(error) from error
            finally:
                self._purged_at = time.monotonic()

    async def close(self) -> None:
        if self._flusher:
            await self._flusher
        self._thread.shutdown()
        self._reading_thread.shutdown()
        self._thread_reader.close()
        self._reader.close()
        self._writer.close()

    def _enqueue(self, job: _Job) -> None:
        """Queue an urgent job directly behind the last urgent job, and any other job at the end."""
        position = len(self._jobs)
        if is_urgent.get():
            for waiting in reversed(self._jobs):
                if waiting.context.get(is_urgent):
                    break
                position -= 1
            self._urgent_jobs += 1
            if self._urgent_jobs % URGENT_IN_A_ROW == 0:
                position += 1
        self._jobs.insert(position, job)

    async def _flush(self) -> None:
        try:
            while self._jobs:
                batch = [self._jobs.popleft()]
                try:
                    await self._run_batch(batch)
                except Exception as error:
                    failure = self._roll_back(error)
                    for job in batch:
                        job.error = failure
                self._tx.run_effects()
                for job in batch:
                    job.answer()
                await asyncio.sleep(0)  # The callers that were just woken can join the next commit.
        finally:
            self._flusher = None

    async def _run_batch(self, batch: list[_Job]) -> None:
        await self._begin(batch[0])
        for job in batch:  # The list grows while more jobs are waiting.
            if job.in_thread:
                await asyncio.get_running_loop().run_in_executor(self._thread, self._apply, job)
            else:
                self._apply(job)
            if not self._jobs and self._tx.run_early_effects():
                await asyncio.sleep(0)
            if self._jobs and len(batch) < self.max_batch:
                batch.append(self._jobs.popleft())
        await self._commit()

    async def _begin(self, first: _Job) -> None:
        self._changes = self._raw.total_changes
        pause = 0.002
        while True:
            if self._purging.locked():
                async with self._purging:
                    pass
            try:
                self._raw.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError as error:
                locked = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
                waited = time.monotonic() - max(first.queued_at, self._purged_at)
                if not locked or waited > LOCK_SECONDS:
                    raise
                await asyncio.sleep(pause := min(pause * 2, 0.05))
            else:
                return

    def _apply(self, job: _Job) -> None:
        """Run one job inside a savepoint, so that its failure does not undo the other jobs."""
        self._tx.begin_job()
        self._raw.execute("SAVEPOINT job")
        try:
            job.result = job.context.run(job.work, self._tx)
        except sqlite3.OperationalError:  # SQLite may have rolled back the whole transaction.
            raise
        except Exception as error:
            job.error = error
            self._tx.undo()
        self._raw.execute("RELEASE job")

    async def _commit(self) -> None:
        if self._raw.total_changes == self._changes:
            self._raw.rollback()
            return
        await asyncio.get_running_loop().run_in_executor(self._thread, self._make_durable)
        self._report(None)

    def _make_durable(self) -> None:
        self._raw.commit()

    def _roll_back(self, error: Exception) -> Exception:
        """Roll back the whole batch, and return the error to give to its callers."""
        self._tx.discard_effects()
        try:
            self._raw.rollback()
        except sqlite3.Error as second:
            log.exception("A transaction could not be rolled back")
            error = second
        if isinstance(error, sqlite3.Error):
            error = _unavailable(error)
            self._report(str(error))
        return error

    def _report(self, problem: str | None) -> None:
        if problem != self.problem:
            log.warning(problem or "The database can be written again.")
        self.problem = problem


def _unavailable(error: Exception) -> StoreUnavailable:
    return StoreUnavailable(Text("The database cannot be used: {error}.", error=error))
