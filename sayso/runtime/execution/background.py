"""Looks after this node's background commands, from the end of their call until they end."""

import asyncio
from functools import partial

from sayso.runtime.core import clock
from sayso.runtime.core.processes import Ending
from sayso.runtime.core.states import WORKING
from sayso.runtime.core.tasks import cancel_and_wait, wait_for_event
from sayso.runtime.core.workspaces import WorkArea
from sayso.runtime.node import processes as local
from sayso.runtime.node.local import LocalNode
from sayso.runtime.node.processes import LocalProcess
from sayso.runtime.ports.cluster import Poll
from sayso.runtime.ports.store import Store, Tx
from sayso.runtime.ports.tool import ToolContext, ToolError
from sayso.runtime.runs import processes, wake_ups
from sayso.runtime.unit_of_work import Configuration, Transactions, UnitOfWork

CHECK_SECONDS = 1.0  # How often running commands are compared with their records.
CONVERSATIONS_AT_LIMIT = 8  # A node runs at most this many times one conversation's limit.
_LISTED_CHARACTERS = 200


class BackgroundCommands:
    def __init__(
        self, store: Store, transactions: Transactions, config: Configuration, node: LocalNode
    ) -> None:
        self._store, self._transactions = store, transactions
        self._config, self._node, self._running = config, node, node.processes.running
        self.local = node.processes
        self._reports: set[asyncio.Task[None]] = set()
        self._changed, self._may_have_lost = asyncio.Event(), True
        self._known_nodes: set[str] = set()
        node.on_poll(self._on_poll)

    async def check_room(self, context: ToolContext, limit: int, wake: bool | None) -> None:
        """Raise `ToolError` if the conversation may not start another command like this."""
        assert context.area
        self._check_count(context.area, limit)
        if wake and not await self._store.read(partial(_may_wake, context.session_id)):
            raise ToolError(
                f"You have been woken {wake_ups.MAX_IN_A_ROW} times in a row, which is the limit. "
                "Answer now, and let the person decide how to go on."
            )

    async def adopt(self, process: LocalProcess, session_id: str, limit: int) -> None:
        """Take over a command that the session's working run has started.

        If this raises, the caller must stop the command.
        """

        def job(work: UnitOfWork) -> None:
            process.session_id = processes.add(work, session_id, process.id, wake=wake)

        self._check_count(process.area, limit)
        self.local.add(process)
        wake = process.wakes
        try:
            await self._transactions.write(job, order_key=session_id)
        except BaseException:
            process.wakes = False
            raise
        finally:  # The job may be stored even if this call is cancelled.
            self._reports.add(task := asyncio.create_task(self._report_end(process, session_id)))
            task.add_done_callback(self._reports.discard)
        process.is_recorded = True
        self._changed.set()

    def keep_alive(self, area: WorkArea) -> None:
        """Note that the conversation is not idle."""
        for process in self._running.values():
            if process.area.conversation == area.conversation:
                process.used_at = clock.now()

    async def states(self, context: ToolContext) -> dict[str, str]:
        """Describe each of the conversation's commands for the model, by id."""
        assert context.area
        tenant, folder = context.person.tenant, context.area.conversation

        def job(tx: Tx) -> dict[str, str | None]:
            found = processes.sessions_with_records(tx, tenant, folder)
            return {r.id: processes.state(tx, self._node, r) for s in found for r in s.processes}

        def here(process_id: str) -> str:
            process = self._running.get(process_id)
            return f"Running: {process.command[:_LISTED_CHARACTERS]}" if process else "Ended."

        return {name: text or here(name) for name, text in (await self._store.read(job)).items()}

    async def stop(self, context: ToolContext, process_id: str) -> bool:
        """Stop one of the conversation's commands. Returns whether it was running."""

        def job(work: UnitOfWork) -> bool:
            session = work.lock_session(context.session_id)
            return bool(processes.stop(work, session, context.person, process_id=process_id))

        if not await self._transactions.write(job):
            return False
        if process := self._running.get(process_id):
            await local.stop([process], processes.STOPPED)
        return True

    async def run(self) -> None:
        """Stop the commands that may no longer run, and report lost ones, until cancelled."""
        while True:
            self._changed.clear()
            if self._may_have_lost:
                await self._report_lost()
            for process in [p for p in self._running.values() if p.is_recorded]:
                await self._check(process)
            await wait_for_event(self._changed, CHECK_SECONDS if self._running else None)

    async def close(self) -> None:
        """End all commands. Their records stay, so the next gateway reports them as lost."""
        await cancel_and_wait(self._reports)
        await local.stop(list(self._running.values()), "Sayso was shut down")

    def _check_count(self, area: WorkArea, limit: int) -> None:
        own = sum(p.area.conversation == area.conversation for p in self._running.values())
        if own >= limit:
            raise ToolError(
                f"This conversation already has {own} background commands "
                "([shell] max_background). Stop one with `processes`."
            )
        if len(self._running) >= limit * CONVERSATIONS_AT_LIMIT:
            raise ToolError(
                f"Sayso already runs {len(self._running)} background commands, which is "
                f"{CONVERSATIONS_AT_LIMIT} times [shell] max_background. Use the foreground."
            )

    def _on_poll(self, poll: Poll) -> None:
        if (live := {node.id for node in poll.nodes}) != self._known_nodes:
            self._known_nodes, self._may_have_lost = live, True
            self._changed.set()

    async def _report_lost(self) -> None:
        known = self._known_nodes
        for process_id, session_id in await self._store.read(processes.awaited):
            job = partial(wake_ups.report_if_lost, process_id=process_id, session_id=session_id)
            with self._node.faults.isolate(f"waking the session {session_id}"):
                await self._transactions.write(job)
        self._may_have_lost = known != self._known_nodes

    async def _report_end(self, process: LocalProcess, order_key: str) -> None:
        await asyncio.wait([process.ending])
        ending = Ending("Sayso failed while it watched the command. Its outcome is unknown.")
        with self._node.faults.isolate("a background command"):
            ending = process.ending.result()

        def job(work: UnitOfWork) -> None:
            if process.session_id:
                wake_ups.report_end(
                    work, process.session_id, process.id, ending, wake=process.wakes
                )

        with self._node.faults.isolate("recording the end of a background command"):
            await self._transactions.write_with_retry(job, order_key=order_key)

    async def _check(self, process: LocalProcess) -> None:
        if not self._node.may_act:  # Another node may report the command as lost.
            process.kill("its node lost contact with the database")
        elif why := await self._store.read(partial(self._why_forbidden, process)):
            process.kill(why)
        elif clock.now() - process.used_at > process.idle_seconds:
            used_at = await self._store.read(partial(_last_used, process))
            process.used_at = max(process.used_at, used_at)
            if clock.now() - process.used_at > process.idle_seconds:
                idle = f"{process.idle_seconds:g} s"
                process.kill(f"the conversation was idle for {idle} ([shell] background_idle)")

    def _why_forbidden(self, process: LocalProcess, tx: Tx) -> str | None:
        record = processes.find(tx.sessions.get(id=process.session_id), process.id)
        if record is None or record.ended:
            return processes.STOPPED
        if record.node != processes.owner_id(self._node):
            return "its node lost contact with the database"
        if not (
            tx.runs.count(id=record.run_id) and self._config.people.has_access(tx, process.person)
        ):
            return "the person who started it no longer has access"
        return None


def _may_wake(session_id: str, tx: Tx) -> bool:
    while (session := tx.sessions.get(id=session_id)) and session.parent_id:
        session_id = session.parent_id
    return wake_ups.may_ask(tx, session_id)


def _last_used(process: LocalProcess, tx: Tx) -> float:
    """Return when the command's conversation was last active, on any node."""
    where = {"tenant": process.person.tenant, "folder": process.area.conversation}
    latest = tx.sessions.find(order="-active_at", limit=1, **where)
    if latest and tx.runs.count(session_id=latest[0].id, status=WORKING):
        return clock.now()
    return latest[0].active_at if latest else 0
