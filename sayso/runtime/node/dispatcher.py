"""One lane a session: its runs go one at a time, and sessions go side by side.

A lane holds no work. The store is the queue, and a lane is only the knowledge that a session may
have something in it, so an idle lane costs nothing and a lost one is found again at start.
"""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from sayso.runtime.core.faults import Faults
from sayso.runtime.core.tasks import end

# Does the session's next run, and says whether another waits.
Worker = Callable[[str], Coroutine[Any, Any, bool]]
# Fails the session's next run, which the worker has not been able to do.
GiveUp = Callable[[str, BaseException], Coroutine[Any, Any, None]]
RETRY_SECONDS = (0.25, 1, 30)  # After a lane's first, second and any later failure in a row.
MAX_FAILURES = 3


@dataclass(slots=True)
class _Lane:
    task: asyncio.Task[bool]
    again: bool = False  # Woken while at work.
    run_id: str | None = None


class Dispatcher:
    def __init__(self, max_workers: int, faults: Faults) -> None:
        self.draining = False
        self._max_workers, self._faults = max_workers, faults
        self._failures: dict[str, int] = {}  # In a row, by session.
        self._started = False
        self._working: dict[str, _Lane] = {}
        self._waiting: dict[str, None] = {}  # For a free worker, in order of arrival.
        self._timers: dict[str, asyncio.TimerHandle] = {}

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def room(self) -> int:
        """For how many more lanes there is a worker."""
        return 0 if self.draining else max(self._max_workers - len(self._working), 0)

    def start(self, worker: Worker, give_up: GiveUp) -> None:
        self._worker, self._give_up = worker, give_up
        self._started = True
        self._fill()

    def wake(self, session_id: str) -> None:
        if lane := self._working.get(session_id):
            lane.again = True
        else:
            self._waiting[session_id] = None
            self._fill()

    def wake_later(self, session_id: str, seconds: float) -> None:
        def ring() -> None:
            del self._timers[session_id]
            self.wake(session_id)

        if earlier := self._timers.get(session_id):
            earlier.cancel()
        self._timers[session_id] = asyncio.get_running_loop().call_later(seconds, ring)

    def took(self, session_id: str, run_id: str) -> None:
        if lane := self._working.get(session_id):
            lane.run_id = run_id

    def interrupt(self, session_id: str, run_id: str) -> None:
        """Stop working on a run that has been ended from outside."""
        lane = self._working.get(session_id)
        if lane and lane.run_id == run_id:
            lane.task.cancel()

    async def drain(self, seconds: float) -> None:
        """Start nothing more; give each worker this long to reach a checkpoint, then cancel it."""
        self.draining = True
        if tasks := [lane.task for lane in self._working.values()]:
            await asyncio.wait(tasks, timeout=seconds)
        await self.abandon()

    async def abandon(self) -> None:
        """Stop every worker now. Their lanes are looked at again, unless we are draining."""
        await end(lane.task for lane in self._working.values())

    def _fill(self) -> None:
        while self._waiting and len(self._working) < self._max_workers:
            if self.draining or not self._started:
                return
            session_id = next(iter(self._waiting))
            del self._waiting[session_id]
            task = asyncio.create_task(self._work(session_id), name=session_id)
            task.add_done_callback(self._release)
            self._working[session_id] = _Lane(task)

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

    def _release(self, task: asyncio.Task[bool]) -> None:
        session_id = task.get_name()
        lane = self._working.pop(session_id)
        if not task.cancelled() and task.exception():
            failures = min(self._failures[session_id], len(RETRY_SECONDS))
            self.wake_later(session_id, RETRY_SECONDS[failures - 1])
        else:
            self._failures.pop(session_id, None)
            if task.cancelled() or task.result() or lane.again:
                self._waiting[session_id] = None  # At the back, so a busy chat starves no other.
        self._fill()
