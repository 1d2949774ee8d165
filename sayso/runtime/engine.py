"""The engine's front door."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from sayso.runtime.admin import (
    agents,
    clock_jumps,
    deadlines,
    default_model,
    erasure,
    last_restore,
    retention,
)
from sayso.runtime.approvals import grants
from sayso.runtime.approvals.guard import Guard
from sayso.runtime.audit import chain
from sayso.runtime.core import clock
from sayso.runtime.core.encryption import Cipher
from sayso.runtime.core.errors import Forbidden, Refused
from sayso.runtime.core.faults import Faults
from sayso.runtime.core.limits import Limits
from sayso.runtime.core.records import Choice, Decision, Run, Scope
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.states import IN_LANE, Status
from sayso.runtime.core.values import Json, Person
from sayso.runtime.core.workspaces import Workspaces
from sayso.runtime.deps import Deps
from sayso.runtime.execution import stuck_runs
from sayso.runtime.execution.worker import work_lane
from sayso.runtime.models.router import Models
from sayso.runtime.node.dispatcher import Dispatcher
from sayso.runtime.node.local import LocalNode
from sayso.runtime.people.identity import People
from sayso.runtime.ports.cluster import GRACE_SECONDS
from sayso.runtime.ports.knowledge import KnowledgeBases
from sayso.runtime.ports.services import Backups, Calendar, Queue, Unpacker
from sayso.runtime.ports.store import Below, Store, Tx
from sayso.runtime.queries import lookup, streams
from sayso.runtime.runs import control, decisions
from sayso.runtime.runs.submissions import Submission, accept, submit_local
from sayso.runtime.schedules import scheduler
from sayso.runtime.tools.toolbox import Toolbox
from sayso.runtime.unit_of_work import UnitOfWork, write

T = TypeVar("T")


class Engine:
    def __init__(
        self,
        *,
        store: Store,
        queue: Queue,
        models: Models,
        tools: Toolbox,
        guard: Guard,
        people: People,
        workspaces: Workspaces,
        limits: Limits,
        secrets: Secrets,
        unpacker: Unpacker | None = None,
        calendar: Calendar | None = None,
        library: KnowledgeBases | None = None,
        site: LocalNode | None = None,
        cipher: Cipher | None = None,
        backups: Backups | None = None,
    ) -> None:
        self._queue, site = queue, site or LocalNode(secrets)
        dispatcher = Dispatcher(
            lambda lane: work_lane(self.deps, lane),
            lambda lane, error: stuck_runs.fail_first(self.deps, lane, error),
            limits.max_concurrent_runs,
            faults := Faults(),
        )
        self.deps: Deps = Deps(
            store=store,
            models=models,
            tools=tools,
            guard=guard,
            people=people,
            workspaces=workspaces,
            limits=limits,
            secrets=secrets,
            site=site,
            hub=site.hub,
            dispatcher=dispatcher,
            cipher=cipher or Cipher(),
            faults=faults,
            backups=backups,
            unpacker=unpacker,
            calendar=calendar,
            library=library,
        )

    async def start(self) -> None:
        """Take up what was unfinished when we last stopped."""
        await self.write(agents.ensure_first)
        await self.write(default_model.restore)
        await self.write(grants.drop_lapsed)
        await last_restore.load(self.deps)
        await self.deps.site.start()
        lanes = await self.read(lambda tx: tx.runs.distinct("session_id", status=IN_LANE))
        for session_id in lanes:
            self.deps.dispatcher.wake(session_id)
        self.deps.dispatcher.start()

    async def run(self) -> None:
        """The engine's standing work, until cancelled."""
        deps, faults = self.deps, self.deps.faults
        standing: dict[str, Callable[[], Awaitable[None]]] = {
            "site": partial(deps.site.run, faults),
            "queue": self._take_from_queue,
            "deadlines": partial(deadlines.keep, deps),
            "clean-up": partial(retention.keep_clean, deps),
            "schedules": partial(scheduler.keep_time, deps),
            "clock": partial(clock_jumps.watch, deps),
        }
        if deps.library:
            standing["knowledge"] = partial(deps.library.run, faults)
        async with asyncio.TaskGroup() as tasks:
            for name, task in standing.items():
                tasks.create_task(faults.supervise(name, task), name=name)

    async def drain(self, seconds: float) -> None:
        await self.deps.dispatcher.drain(seconds)
        self.deps.hub.close()

    async def read(self, job: Callable[[Tx], T], *, snapshot: bool = True) -> T:
        return await self.deps.store.read(job, snapshot=snapshot)

    async def read_audit(self, job: Callable[[Tx], T], *, aside: bool = False) -> T:
        """Like `read`, with every committed audit entry linked into the chain."""
        store = self.deps.store
        if await store.read(lambda tx: tx.audit_queue.count(), snapshot=False):
            await store.write(chain.link_queued)
        return await store.read(job, aside=aside)

    async def write(self, job: Callable[[UnitOfWork], T], *, order_key: str | None = None) -> T:
        return await write(self.deps, job, order_key=order_key)

    async def submit_local(self, submission: Submission) -> Run:
        """Store a message and run it on this node, which holds the way back to the sender."""
        return await self.write(
            lambda work: submit_local(work, submission), order_key=submission.order_key
        )

    async def submit(self, submission: Submission) -> Run:
        """Store a message for whichever node is free."""

        def job(work: UnitOfWork) -> Run:
            run, new = accept(work, submission)
            if new:
                work.tx.after_commit(partial(self._queue.offer, run.session_id))
            return run

        return await self.write(job, order_key=submission.order_key)

    async def decide(
        self,
        decision_id: str,
        by: Person,
        choice: Choice,
        reason: str = "",
        grant: Scope | None = None,
    ) -> Decision:
        return await self.vote(
            by,
            f"{choice}:{decision_id}",
            lambda work: decisions.decide(work, decision_id, by, choice, reason, grant),
        )

    async def vote(self, by: Person, attempt: str, job: Callable[[UnitOfWork], T]) -> T:
        """Write a vote. One that is refused changes nothing, and is entered in the audit log."""
        try:
            return await self.write(job)
        except Refused as refusal:
            await self.write(
                partial(decisions.record_refusal, by=by, attempt=attempt, refusal=refusal)
            )
            raise

    async def cancel(
        self, session_id: str, by: Person, client_message_id: str | None = None
    ) -> Run:
        return await self._control(control.cancel, session_id, by, client_message_id)

    async def pause(self, session_id: str, by: Person, client_message_id: str | None = None) -> Run:
        return await self._control(control.pause, session_id, by, client_message_id)

    async def resume(
        self, session_id: str, by: Person, client_message_id: str | None = None
    ) -> Run:
        return await self._control(control.resume, session_id, by, client_message_id)

    async def steer(
        self, session_id: str, by: Person, instruction: str, attachments: Sequence[Json] = ()
    ) -> Run:
        act = partial(control.steer, attachments=attachments)
        return await self._control(act, session_id, by, instruction)

    def follow(self, run: Run, seen: int | None = None) -> streams.Events:
        """A run's events until it ends or rests. Leaving early cancels nothing."""
        return streams.turn(self.deps, run, seen)

    async def result(self, run: Run) -> Run:
        """The run once it has ended or rests, or as it stands if the engine stops first."""
        return await streams.result(self.deps, run)

    async def erase(self, person_id: str, by: Person) -> Counter[str]:
        """Delete one person's data, their sessions' own folders included."""
        if by.role != "admin":
            raise Forbidden("Only an admin can erase a person.")
        return await erasure.erase(self.deps, by, person_id)

    async def _control(
        self,
        act: Callable[[UnitOfWork, str, Person, T], Run],
        session_id: str,
        by: Person,
        detail: T,
    ) -> Run:
        def job(work: UnitOfWork) -> Run:
            lookup.session(work.tx, by, session_id)
            return act(work, session_id, by, detail)

        return await self.write(job)

    async def _take_from_queue(self) -> None:
        """What then waits here for a worker, a node that has one free finds in its survey."""
        while not self.deps.dispatcher.draining:
            self.deps.dispatcher.wake(await self._queue.take())

    async def sweep(self) -> None:
        """For a node by itself whose queue can lose offers. One of several has its survey."""

        def overdue(tx: Tx) -> list[str]:
            before = Below(clock.now() - GRACE_SECONDS)
            return tx.runs.distinct(
                "session_id", status=Status.QUEUED, address=None, position=before
            )

        while True:
            await asyncio.sleep(1)
            for session_id in await self.read(overdue) if self.deps.dispatcher.room else ():
                self.deps.dispatcher.wake(session_id)
