"""`Engine`, the runtime's entry point.

It builds the other parts and runs their background tasks.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from sayso.runtime.admin import (
    agents,
    default_model,
    last_restore,
    single_sign_on,
)
from sayso.runtime.admin.agents import AgentReference
from sayso.runtime.admin.clock_jumps import ClockWatch
from sayso.runtime.admin.deadlines import Deadlines
from sayso.runtime.admin.erasure import Eraser
from sayso.runtime.admin.idle_copies import IdleCopies
from sayso.runtime.admin.retention import CleanUp
from sayso.runtime.admin.sessions import Deleter
from sayso.runtime.approvals import grants
from sayso.runtime.approvals.guard import Guard, Rule
from sayso.runtime.audit import chain
from sayso.runtime.core import clock
from sayso.runtime.core.errors import Forbidden, Refused
from sayso.runtime.core.records import Agent, Choice, Decision, Run, Scope
from sayso.runtime.core.states import ACTIVE, Status
from sayso.runtime.core.values import Json, Person
from sayso.runtime.execution import call_edits, recovery
from sayso.runtime.execution.background import BackgroundCommands
from sayso.runtime.execution.turn import Services
from sayso.runtime.execution.worker import do_next_run
from sayso.runtime.node.channels import ManagedChannel
from sayso.runtime.node.local import LocalNode
from sayso.runtime.ports.audit_search import AuditIndex
from sayso.runtime.ports.cluster import GRACE_SECONDS
from sayso.runtime.ports.knowledge import KnowledgeBases
from sayso.runtime.ports.search import ConversationIndex
from sayso.runtime.ports.services import Backups, Queue, Unpacker
from sayso.runtime.ports.store import Below, Store, Tx
from sayso.runtime.queries import lookup
from sayso.runtime.queries.streams import Streams
from sayso.runtime.runs import control, decisions
from sayso.runtime.runs.decisions import Question
from sayso.runtime.runs.submissions import Submission, submit, submit_local
from sayso.runtime.schedules import webhooks
from sayso.runtime.schedules.scheduler import Scheduler
from sayso.runtime.unit_of_work import Configuration, Transactions, UnitOfWork

T = TypeVar("T")


class Engine:
    """The runtime of one node, as channels, the web server and the Python API use it.

    Call `start`, keep `run` going as a task, and call `drain` before stopping. Common commands have
    methods here. For the rest, pass a job to `read` or `write`.
    """

    def __init__(
        self,
        config: Configuration,
        *,
        store: Store,
        queue: Queue,
        node: LocalNode,
        guard: Guard,
        audit_index: AuditIndex,
        unpacker: Unpacker | None = None,
        knowledge: KnowledgeBases | None = None,
        search: ConversationIndex | None = None,
        backups: Backups | None = None,
        agent_references: Sequence[AgentReference] = (),
    ) -> None:
        self.config, self.store, self.node = config, store, node
        self.guard, self.knowledge, self.search = guard, knowledge, search
        self.audit_index = audit_index
        self.transactions = transactions = Transactions(store, config, node)
        self.write, self.write_with_retry = transactions.write, transactions.write_with_retry
        self.read = store.read
        self.streams = Streams(store, node.hub)
        self._queue, self._agent_references = queue, agent_references
        self._services = Services(store, transactions, config, node, guard, unpacker)
        workspaces, faults = config.workspaces, node.faults
        self._deadlines = Deadlines(store, transactions, node.deadline_changed, faults)
        self._scheduler = Scheduler(
            store, transactions, config.calendar, node.schedule_changed, faults
        )
        self.background = BackgroundCommands(store, transactions, config, node)
        self._clock_watch = ClockWatch(store, transactions, self._scheduler, node)
        self._clean_up = CleanUp(store, config, backups, faults)
        self._eraser = Eraser(store, transactions, self._clean_up, workspaces, knowledge, backups)
        self.delete_session = Deleter(store, transactions, node, self._clean_up, knowledge).delete
        self._idle_copies = IdleCopies(store, transactions, config, faults)
        node.on_poll(lambda poll: default_model.adopt(config.models, poll.default_model))

    async def start(self) -> None:
        """Prepare the store, start the channels, and resume any unfinished runs."""
        await self.write(agents.ensure_first)
        await self.write(self.store_settings)
        await last_restore.load(self.store, self.transactions)
        await self.node.start()
        await self.wake_unfinished()
        self.node.dispatcher.start(
            partial(do_next_run, self._services),
            partial(recovery.fail_stuck_run, self.transactions),
        )

    def reconfigure(
        self,
        config: Configuration,
        rules: Sequence[Rule],
        agent_references: Sequence[AgentReference],
    ) -> None:
        """Put new settings in force. Each running turn takes them up at its next checkpoint."""
        config.version = self.config.version + 1
        default_model.adopt(config.models, self.config.models.default)
        for name in Configuration.__slots__:
            setattr(self.config, name, getattr(config, name))
        self.guard.set_rules(rules)
        self._agent_references = agent_references
        self.node.dispatcher.resize(config.limits.max_concurrent_runs)
        self.node.coding_agents.wake()

    def store_settings(self, work: UnitOfWork) -> None:
        """A job that brings the stored data into line with the settings in force."""
        default_model.restore(work)
        single_sign_on.apply_settings(work)
        work.people.store_groups(work.tx)
        grants.drop_lapsed(work, self.guard)

    async def wake_unfinished(self) -> None:
        """Have a worker look at each session that has work to do."""
        unfinished = await self.read(lambda tx: tx.runs.distinct("session_id", status=ACTIVE))
        for session_id in unfinished:
            self.node.dispatcher.wake(session_id)

    async def run(self) -> None:
        """Run the engine's background tasks until cancelled. A task that fails is restarted."""
        faults = self.node.faults
        # `/readyz` reports a failing task under its key here.
        background: dict[str, Callable[[], Awaitable[None]]] = {
            "node": self.node.run,
            "queue": self._take_from_queue,
            "deadlines": self._deadlines.run,
            "clean-up": self._clean_up.run,
            "overwriting": self._clean_up.overwriter.run,
            "copies": self._idle_copies.run,
            "schedules": self._scheduler.run,
            "clock": self._clock_watch.run,
            "audit index": self.audit_index.run,
            "background commands": self.background.run,
        }
        if self.search:
            background["search index"] = self.search.run
        if self.knowledge:
            background["knowledge"] = partial(self.knowledge.run, faults)
        async with asyncio.TaskGroup() as tasks:
            for name, task in background.items():
                tasks.create_task(faults.supervise(name, task), name=name)

    async def drain(self, seconds: float) -> None:
        """Start no more runs, and give each running run this long to reach a checkpoint."""
        await self.node.dispatcher.drain(seconds)
        await self.background.close()
        self.node.hub.close()

    def add_channel(self, name: str, channel: ManagedChannel) -> None:
        """Add a channel before `start`. It is connected whenever this node holds it."""
        self.node.channels[name] = channel

    async def read_audit(self, job: Callable[[Tx], T], *, in_thread: bool = False) -> T:
        """Like `read`, but first link every committed audit entry into the chain."""
        if await self.read(lambda tx: tx.audit_queue.count(), snapshot=False):
            await self.store.write(chain.link_queued)
        return await self.read(job, in_thread=in_thread)

    async def submit_local(self, submission: Submission) -> Run:
        """Store a message, and run it on this node."""
        job = partial(submit_local, submission=submission)
        return await self.write(job, order_key=submission.order_key)

    async def submit(self, submission: Submission) -> Run:
        """Store a message, and offer it to any node that has a free worker."""
        job = partial(submit, submission=submission, queue=self._queue)
        return await self.write(job, order_key=submission.order_key)

    async def decide(
        self,
        decision_id: str,
        by: Person,
        choice: Choice,
        reason: str = "",
        grant: Scope | None = None,
        downstream_token: str | None = None,
    ) -> Decision:
        """Vote on a decision. The run resumes once the vote settles the decision."""
        return await self.vote(
            by,
            f"{choice}:{decision_id}",
            lambda work: decisions.decide(
                work, decision_id, by, choice, reason, grant, downstream_token
            ),
        )

    async def edit(
        self,
        decision_id: str,
        by: Person,
        arguments: Callable[[call_edits.Editable], Json],
    ) -> Decision:
        """Replace a request with one for the same call with other arguments, and return that one.

        `arguments` is given the open request, and returns all of the new call's arguments.
        """
        request = await self.open_for_edit(decision_id, by)
        question = await self.review_edit(request, arguments(request))
        store = partial(call_edits.store, request=request, question=question)
        return await self.vote(by, f"edit:{decision_id}", store)

    async def open_for_edit(self, decision_id: str, by: Person) -> call_edits.Editable:
        """Read a request that this person wants to edit, or raise `Refused`."""
        load = partial(call_edits.load, decision_id=decision_id, by=by)
        return await self.vote(by, f"edit:{decision_id}", load)

    async def review_edit(self, request: call_edits.Editable, arguments: Json) -> Question:
        """Judge an edit, for `call_edits.store`. An edit that a rule denies is audited."""
        try:
            return await call_edits.review(self._services, request, arguments)
        except Forbidden as refusal:
            by, attempt = request.editor, f"edit:{request.decision.id}"
            await self.write(
                partial(decisions.record_refusal, by=by, attempt=attempt, refusal=refusal)
            )
            raise

    async def vote(self, by: Person, attempt: str, job: Callable[[UnitOfWork], T]) -> T:
        """Run a job that casts a vote.

        If the vote is refused, record the attempt in the audit log.
        """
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
        """Stop the run for this message, or by default the session's current run."""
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
        """Give the session's current run a further instruction."""
        action = partial(control.steer, attachments=attachments)
        return await self._control(action, session_id, by, instruction)

    async def update_agent(
        self, by: Person, agent_id: int, fields: Json, version: str | None = None
    ) -> Agent:
        references = self._agent_references
        return await self.write(
            lambda work: agents.update(work, by, agent_id, fields, references, version)
        )

    async def delete_agent(self, by: Person, agent_id: int) -> None:
        await self.write(lambda work: agents.delete(work, by, agent_id, self._agent_references))
        if self.knowledge:
            self.knowledge.drop(agent_id)

    async def deliver_webhook(
        self, schedule_id: str, headers: Mapping[str, str], body: bytes
    ) -> str:
        """Store a delivery to a schedule's webhook. Returns the id of the run that takes it."""
        return await webhooks.deliver(
            self.store, self.transactions, self.config.cipher, schedule_id, headers, body
        )

    async def erase(self, person_id: str, by: Person) -> Counter[str]:
        """Delete one person's data, their sessions' own folders included."""
        if by.role != "admin":
            raise Forbidden("Only an admin can erase a person.")
        await self.node.processes.stop_of(by.tenant, person_id)
        return await self._eraser.erase(by, person_id)

    async def sweep(self) -> None:
        """Find queued runs whose offers a broker has lost.

        In a cluster, the database poll does this.
        """

        def overdue(tx: Tx) -> list[str]:
            before = Below(clock.now() - GRACE_SECONDS)
            return tx.runs.distinct(
                "session_id", status=Status.QUEUED, address=None, position=before
            )

        while True:
            await asyncio.sleep(1)
            if self.node.dispatcher.free_workers:
                for session_id in await self.read(overdue):
                    self.node.dispatcher.wake(session_id)

    async def _control(
        self,
        action: Callable[[UnitOfWork, str, Person, T], Run],
        session_id: str,
        by: Person,
        argument: T,
    ) -> Run:
        """Apply a function from `runs.control`, if the person can see the session."""

        def job(work: UnitOfWork) -> Run:
            lookup.session(work.tx, by, session_id)
            return action(work, session_id, by, argument)

        return await self.write(job)

    async def _take_from_queue(self) -> None:
        """Consume the shared queue.

        If this node is full, another finds the run on its next poll.
        """
        while not self.node.dispatcher.draining:
            self.node.dispatcher.wake(await self._queue.take())
