"""Assigns workers to sessions. A session's runs go one at a time, and sessions run concurrently.

The session queues themselves are in the store. The dispatcher only knows which sessions may have
work, so an idle session costs nothing, and the engine finds waiting sessions again when it starts.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from sayso.runtime.core.faults import Faults
from sayso.runtime.core.tasks import cancel_and_wait

# Executes a session's next run, and returns whether another run is queued.
Worker = Callable[[str], Coroutine[Any, Any, bool]]
# Fails a session's next run, after the worker has failed on it `MAX_FAILURES` times.
GiveUp = Callable[[str, BaseException], Coroutine[Any, Any, None]]
# The delays after the first and second failure in a row, and after `give_up` itself has failed.
RETRY_SECONDS = (0.25, 1, 30)
MAX_FAILURES = 3


@dataclass(slots=True)
class _ActiveWorker:
    task: asyncio.Task[bool]
    # The session was woken while this worker was busy, so check its queue again.
    woken_again: bool = False
    run_id: str | None = None


class Dispatcher:
    def __init__(self, max_workers: int, faults: Faults) -> None:
        self.draining = False
        self._max_workers, self._faults = max_workers, faults
        self._failures: dict[str, int] = {}  # Consecutive worker failures, by session.
        self._started = False
        self._working: dict[str, _ActiveWorker] = {}
        self._idle = 0  # How many of those workers are inside `idling`.
        # An ordered set of the sessions that wait for a worker.
        self._waiting: dict[str, None] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}

    @property
    def waiting(self) -> int:
        """The number of sessions that are waiting for a worker, or whose worker is idling."""
        return len(self._waiting) + self._idle

    @property
    def free_workers(self) -> int:
        """How many more sessions could get a worker right now."""
        return 0 if self.draining else max(self._max_workers + self._idle - len(self._working), 0)

    def start(self, worker: Worker, give_up: GiveUp) -> None:
        self._worker, self._give_up = worker, give_up
        self._started = True
        self._start_workers()

    def resize(self, max_workers: int) -> None:
        """Change the limit on workers. Those above a lower limit finish their runs."""
        self._max_workers = max_workers
        self._start_workers()

    @contextlib.contextmanager
    def idling(self) -> Iterator[None]:
        """Leave the calling worker out of the limit during a long wait, so that others can run."""
        self._idle += 1
        try:
            self._start_workers()
            yield
        finally:
            self._idle -= 1

    async def wait_for_workers(self, session_ids: Iterable[str] | None = None) -> None:
        """Wait until each worker that is busy now, or each of these sessions', has left its run."""
        keys = self._working if session_ids is None else session_ids
        if tasks := [active.task for key in keys if (active := self._working.get(key))]:
            await asyncio.wait(tasks)

    def wake(self, session_id: str) -> None:
        """Have a worker check the session's queue as soon as possible."""
        if active := self._working.get(session_id):
            active.woken_again = True
        else:
            self._waiting[session_id] = None
            self._start_workers()

    def wake_later(self, session_id: str, seconds: float) -> None:
        def wake_now() -> None:
            del self._timers[session_id]
            self.wake(session_id)

        if earlier := self._timers.get(session_id):
            earlier.cancel()
        self._timers[session_id] = asyncio.get_running_loop().call_later(seconds, wake_now)

    def set_current_run(self, session_id: str, run_id: str) -> None:
        """Record which run the session's worker has claimed, so that `interrupt` can find it."""
        if active := self._working.get(session_id):
            active.run_id = run_id

    def interrupt(self, session_id: str, run_id: str) -> None:
        """Cancel the worker of a run that has been ended from outside."""
        active = self._working.get(session_id)
        if active and active.run_id == run_id:
            active.task.cancel()

    async def drain(self, seconds: float) -> None:
        """Start no more workers. Give each this long to reach a checkpoint, and then cancel it."""
        self.draining = True
        if tasks := [active.task for active in self._working.values()]:
            await asyncio.wait(tasks, timeout=seconds)
        await self.abandon()

    async def abandon(self) -> None:
        """Cancel every worker now.

        Their sessions are checked again, unless the node is draining.
        """
        await cancel_and_wait(active.task for active in self._working.values())

    def _start_workers(self) -> None:
        while self._waiting and self._started and self.free_workers:
            session_id = next(iter(self._waiting))
            del self._waiting[session_id]
            task = asyncio.create_task(self._work(session_id), name=session_id)
            task.add_done_callback(self._on_worker_done)
            self._working[session_id] = _ActiveWorker(task)

    async def _work(self, session_id: str) -> bool:
        try:
            return await self._worker(session_id)
        except Exception as error:
            self._faults.report(f"a run of the session {session_id}", error)
            self._failures[session_id] = self._failures.get(session_id, 0) + 1
            if self._failures[session_id] < MAX_FAILURES:
                raise
            await self._give_up(session_id, error)
            return True

    def _on_worker_done(self, task: asyncio.Task[bool]) -> None:
        session_id = task.get_name()
        active = self._working.pop(session_id)
        if not task.cancelled() and task.exception():
            failures = min(self._failures[session_id], len(RETRY_SECONDS))
            self.wake_later(session_id, RETRY_SECONDS[failures - 1])
        else:
            self._failures.pop(session_id, None)
            if task.cancelled() or task.result() or active.woken_again:
                # It goes to the back, so that a busy session cannot starve the others.
                self._waiting[session_id] = None
        self._start_workers()
