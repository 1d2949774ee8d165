"""Group commit: write jobs that wait together share a transaction, and one flush to disk."""

import asyncio
import contextvars
import logging
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from sayso.adapters.store.rows import Tx
from sayso.runtime.errors import StoreUnavailable
from sayso.runtime.ports import store as port
from sayso.runtime.urgency import is_urgent

log = logging.getLogger(__name__)

T = TypeVar("T")
URGENT_IN_A_ROW = 8  # Then another job has a turn, so that a flood of messages starves no run.
ALONE = 2  # A job is tried as it asked, then with the database to its batch, then by itself.


@dataclass(slots=True)
class Job:
    work: Callable[[port.Tx], Any]
    future: asyncio.Future[Any]
    context: contextvars.Context
    aside: bool = False
    shared: bool = False
    tries: int = 0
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


class BatchingStore(ABC):
    max_batch: int
    spoilers: tuple[type[Exception], ...]  # Errors after which the whole batch must be undone.

    def __init__(self, tx: Tx) -> None:
        self._tx = tx
        self._problem: str | None = None
        self._jobs: deque[Job] = deque()
        self._urgent_jobs = 0
        self._flusher: asyncio.Task[None] | None = None

    @property
    def problem(self) -> str | None:
        return self._problem

    async def write(
        self, job: Callable[[port.Tx], T], *, aside: bool = False, shared: bool = False
    ) -> T:
        future = asyncio.get_running_loop().create_future()
        self._enqueue(Job(job, future, contextvars.copy_context(), aside, shared))
        if self._flusher is None:
            self._flusher = asyncio.create_task(
                self._flush(), name="store", context=contextvars.Context()
            )
        return cast(T, await future)

    async def purge(self, *, rewrite: bool) -> None:  # noqa: B027
        """A database server keeps its own files."""

    def _enqueue(self, job: Job) -> None:
        """An urgent job goes right behind the last urgent one, and any other to the end."""
        place = len(self._jobs)
        if is_urgent.get():
            for waiting in reversed(self._jobs):
                if waiting.tries or waiting.context.get(is_urgent):
                    break
                place -= 1
            self._urgent_jobs += 1
            place += self._urgent_jobs % URGENT_IN_A_ROW == 0
        self._jobs.insert(place, job)

    @abstractmethod
    async def _begin(self, first: Job) -> None: ...

    @abstractmethod
    async def _run(self, job: Job) -> None:
        """Call `_apply`, wherever this database's statements can be waited for."""

    @abstractmethod
    async def _commit(self) -> bool:
        """Settle the `Tx`, and commit. Returns whether anything was written."""

    @abstractmethod
    async def _rollback(self, error: Exception) -> StoreUnavailable | None:
        """Undo the batch. Returns the error for its callers, unless another try may help."""

    def _admits(self, first: Job, job: Job) -> bool:
        return ALONE not in (first.tries, job.tries)

    async def _flush(self) -> None:
        try:
            while self._jobs:
                batch = [self._jobs.popleft()]
                try:
                    await self._batch(batch)
                except Exception as error:  # Even undoing it failed. Nobody may wait for ever.
                    log.exception("A transaction could not be undone")
                    self._report(problem := f"The database cannot be used: {type(error).__name__}.")
                    for job in batch:
                        job.error = StoreUnavailable(problem)
                        job.answer()
                await asyncio.sleep(0)  # Those just woken can join the next commit.
        finally:
            self._flusher = None

    async def _batch(self, batch: list[Job]) -> None:
        try:
            await self._begin(batch[0])
            for job in batch:  # It grows while more jobs wait.
                await self._run(job)
                if not self._jobs and self._wake():
                    await asyncio.sleep(0)
                room = self._jobs and len(batch) < self.max_batch
                if room and self._admits(batch[0], self._jobs[0]):
                    batch.append(self._jobs.popleft())
            if await self._commit():
                self._report(None)
        except Exception as error:
            self._tx.forget()
            if unavailable := await self._rollback(error):
                self._report(str(unavailable))
            elif batch[0].tries < ALONE:
                log.debug("A batch of %d is tried again: %r", len(batch), error)
                for job in reversed(batch):
                    job.shared, job.tries, job.error = False, job.tries + 1, None
                    self._jobs.appendleft(job)
                return
            for job in batch:
                job.error = unavailable or error
        self._wake()
        effects, self._tx.effects = self._tx.effects, []
        _call_each(effects)
        for job in batch:
            job.answer()

    def _apply(self, job: Job) -> None:
        tx = self._tx
        if not job.shared:
            tx.settle()
        tx.begin_job(job.shared)
        try:
            job.result = job.context.run(job.work, tx)
        except self.spoilers:
            raise
        except Exception as error:
            job.error = error
            tx.undo()
        tx.sql.keep()
        if not job.shared:
            tx.notes.clear()

    def _wake(self) -> bool:
        wakes, self._tx.wakes = self._tx.wakes, []
        _call_each(wakes)
        return bool(wakes)

    def _report(self, problem: str | None) -> None:
        if problem != self._problem:
            log.warning(problem or "The database can be written again.")
        self._problem = problem


def _call_each(effects: list[Callable[[], object]]) -> None:
    for effect in effects:
        try:
            effect()
        except Exception:
            log.exception("Something that follows a commit failed")
