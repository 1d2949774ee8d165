"""The store on SQLite, with group commit.

Statements take microseconds, so they run on the event loop: on a thread of their own, each would
wait for the interpreter's lock. Only the commit, which waits for the disk, goes to a thread. Jobs
that arrive meanwhile share the next commit, each inside a savepoint of its own.

A job that may take milliseconds runs `aside`, on a thread.
"""

import asyncio
import contextvars
import logging
import sqlite3
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from sayso.adapters.store.database import connect, driver
from sayso.adapters.store.rows import Tx
from sayso.runtime.errors import StoreUnavailable
from sayso.runtime.ports import store as port

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_BATCH = 64  # So that a long queue of jobs leaves the loop time for other work.


@dataclass(slots=True)
class _Job:
    work: Callable[[port.Tx], Any]
    future: asyncio.Future[Any]
    context: contextvars.Context
    aside: bool
    result: Any = None
    error: Exception | None = None

    def answer(self) -> None:
        if self.future.cancelled():
            return
        if self.error:
            self.future.set_exception(self.error)
        else:
            self.future.set_result(self.result)


class _Reader:
    def __init__(self, path: Path) -> None:
        self._tx = Tx(connection := connect(path))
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


class SqliteStore:
    def __init__(self, path: Path) -> None:
        self.problem: str | None = None
        self._writer = connect(path)
        self._write_tx, self._raw = Tx(self._writer), driver(self._writer)
        self._reader, self._slow_reader = _Reader(path), _Reader(path)
        self._thread = ThreadPoolExecutor(1, "commit")
        self._reading_thread = ThreadPoolExecutor(1, "read")
        self._jobs: deque[_Job] = deque()
        self._flusher: asyncio.Task[None] | None = None

    async def read(self, job: Callable[[port.Tx], T], *, aside: bool = False) -> T:
        if not aside:
            return self._reader.run(job)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._reading_thread, self._slow_reader.run, job)

    async def write(self, job: Callable[[port.Tx], T], *, aside: bool = False) -> T:
        future = asyncio.get_running_loop().create_future()
        self._jobs.append(_Job(job, future, contextvars.copy_context(), aside))
        if self._flusher is None:
            self._flusher = asyncio.create_task(
                self._flush(), name="store", context=contextvars.Context()
            )
        return cast(T, await future)

    async def close(self) -> None:
        if self._flusher:
            await self._flusher
        self._thread.shutdown()
        self._reading_thread.shutdown()
        self._slow_reader.close()
        self._reader.close()
        self._writer.close()

    async def _flush(self) -> None:
        try:
            while self._jobs:
                await self._commit()
                await asyncio.sleep(0)  # Those just woken can join the next commit.
        finally:
            self._flusher = None

    async def _commit(self) -> None:
        effects, changes = self._write_tx.effects, self._raw.total_changes
        batch, loop = [self._jobs.popleft()], asyncio.get_running_loop()
        try:
            self._raw.execute("BEGIN IMMEDIATE")
            for job in batch:  # It grows while more jobs wait.
                if job.aside:
                    await loop.run_in_executor(self._thread, self._apply, job)
                else:
                    self._apply(job)
                if not self._jobs and self._wake():
                    await asyncio.sleep(0)
                if self._jobs and len(batch) < MAX_BATCH:
                    batch.append(self._jobs.popleft())
            if self._raw.total_changes == changes:
                self._raw.rollback()
            else:
                await loop.run_in_executor(self._thread, self._make_durable)
                self._report(None)
        except sqlite3.Error as error:
            self._raw.rollback()
            effects.clear()
            for job in batch:
                job.error = _unavailable(error)
            self._report(str(batch[0].error))
        self._wake()
        for effect in effects:
            try:
                effect()
            except Exception:
                log.exception("Something that follows a commit failed")
        effects.clear()
        for job in batch:
            job.answer()

    def _wake(self) -> bool:
        wakes, self._write_tx.wakes = self._write_tx.wakes, []
        for wake in wakes:
            wake()
        return bool(wakes)

    def _make_durable(self) -> None:
        self._raw.commit()

    def _apply(self, job: _Job) -> None:
        effects = self._write_tx.effects
        before = len(effects)
        self._raw.execute("SAVEPOINT job")
        try:
            job.result = job.context.run(job.work, self._write_tx)
        except sqlite3.OperationalError:
            raise  # SQLite may have rolled back the whole batch.
        except Exception as error:
            job.error = error
            del effects[before:]
            self._raw.execute("ROLLBACK TO job")
        self._raw.execute("RELEASE job")

    def _report(self, problem: str | None) -> None:
        if problem != self.problem:
            log.warning(problem or "The database can be written again.")
        self.problem = problem


def _unavailable(error: Exception) -> StoreUnavailable:
    return StoreUnavailable(f"The database cannot be used: {error}.")
