"""The store on SQLite.

Statements take microseconds, so they run on the event loop: on a thread of their own, each would
wait for the interpreter's lock. Only the commit, which waits for the disk, goes to a thread, and
so does a job that runs `aside`.
"""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from sayso.adapters.store.batching import BatchingStore, Job
from sayso.adapters.store.database import SqliteSql, connect, driver
from sayso.adapters.store.rows import Tx
from sayso.runtime.errors import StoreUnavailable
from sayso.runtime.ports import store as port

T = TypeVar("T")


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
        self._reader, self._slow_reader = _Reader(path), _Reader(path)
        self._thread = ThreadPoolExecutor(1, "commit")
        self._reading_thread = ThreadPoolExecutor(1, "read")

    async def read(self, job: Callable[[port.Tx], T], *, aside: bool = False) -> T:
        if not aside:
            return self._reader.run(job)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._reading_thread, self._slow_reader.run, job)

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
        self._raw.execute("BEGIN IMMEDIATE")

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
