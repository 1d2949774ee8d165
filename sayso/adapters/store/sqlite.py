"""The store on SQLite.

Statements take microseconds, so they run on the event loop: on a thread of their own, each would
wait for the interpreter's lock. Only the commit, which waits for the disk, goes to a thread, and
so does a job that runs `aside`.
"""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from sayso.adapters.store.batching import BatchingStore, Job
from sayso.adapters.store.database import SqliteSql, connect, driver, empty_log, rewrite_file
from sayso.adapters.store.rows import Tx
from sayso.runtime.errors import StoreUnavailable
from sayso.runtime.ports import store as port

T = TypeVar("T")
LOCK_SECONDS = 5  # How long a write waits for another program's lock.
READER_SECONDS = 20  # How long a purge waits for another program to finish reading.


class _Reader:
    def __init__(self, path: Path) -> None:
        self._tx = Tx(SqliteSql(connection := connect(path)))
        self._raw, self.close = driver(connection), connection.close
        self._raw.execute("PRAGMA query_only = ON")

    def run(self, job: Callable[[port.Tx], T]) -> T:
        try:
            self._raw.execute("BEGIN")  # One snapshot for all of the job's statements.
            return job(self._tx)
        except sqlite3.OperationalError as error:
            raise _unavailable(error) from error
        finally:
            self._raw.rollback()
            self._tx.forget()


class SqliteStore(BatchingStore):
    max_batch = 64  # So that a long queue of jobs leaves the loop time for other work.
    spoilers = (sqlite3.OperationalError,)

    def __init__(self, path: Path) -> None:
        self._writer = connect(path)
        super().__init__(Tx(SqliteSql(self._writer)))
        self._raw, self._changes = driver(self._writer), 0
        self._raw.execute("PRAGMA busy_timeout = 0")  # SQLite would wait on the event loop.
        self._path, self._purging, self._purged_at = path, asyncio.Lock(), 0.0
        self._reader, self._slow_reader = _Reader(path), _Reader(path)
        self._thread = ThreadPoolExecutor(1, "commit")
        self._reading_thread = ThreadPoolExecutor(1, "read")

    async def read(self, job: Callable[[port.Tx], T], *, aside: bool = False) -> T:
        if not aside:
            return self._reader.run(job)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._reading_thread, self._slow_reader.run, job)

    async def purge(self, *, rewrite: bool) -> None:
        if rewrite:
            await self._between_writes(rewrite_file)
        deadline = time.monotonic() + READER_SECONDS
        while not await self._between_writes(empty_log):
            if time.monotonic() > deadline:
                raise StoreUnavailable("Another program keeps reading the database's old pages.")
            await asyncio.sleep(0.2)

    async def _between_writes(self, step: Callable[[Path], T]) -> T:
        """Run a step on a connection of its own, while new batches wait."""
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
        self._slow_reader.close()
        self._reader.close()
        self._writer.close()

    async def _begin(self, first: Job) -> None:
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

    async def _run(self, job: Job) -> None:
        if job.aside:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._apply, job)
        else:
            self._apply(job)

    async def _commit(self) -> bool:
        self._tx.settle()
        if self._raw.total_changes == self._changes:
            self._raw.rollback()
            return False
        await asyncio.get_running_loop().run_in_executor(self._thread, self._make_durable)
        return True

    def _make_durable(self) -> None:
        self._raw.commit()

    async def _rollback(self, error: Exception) -> StoreUnavailable | None:
        self._raw.rollback()
        return _unavailable(error) if isinstance(error, sqlite3.Error) else None


def _unavailable(error: Exception) -> StoreUnavailable:
    return StoreUnavailable(f"The database cannot be used: {error}.")
