"""`ClusterNode` is one node of several. It keeps a lease, holds channels, and polls for work.

Signals between nodes only reduce latency. The next database poll finds anything that a lost signal
would have started.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping
from importlib.metadata import version

from sayso.runtime.audit import chain
from sayso.runtime.cluster.channels import HeldChannels
from sayso.runtime.cluster.shared_hub import SharedHub
from sayso.runtime.cluster.signals import Signals
from sayso.runtime.core import clock
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.records import NodeLease, Run
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.states import WORKING
from sayso.runtime.core.tasks import wait_for_event
from sayso.runtime.core.values import DEFAULT_TENANT, new_id
from sayso.runtime.node.channels import ManagedChannel, Reply
from sayso.runtime.node.local import LocalNode
from sayso.runtime.ports.cluster import SETTINGS, Bus, Poll, Registry
from sayso.runtime.ports.store import Store, Tx

log = logging.getLogger(__name__)

TICK_SECONDS, RETRY_SECONDS = 1, 0.25


class ClusterNode(LocalNode):
    """A node that may act only while it has a lease.

    If it loses the lease, it stops and rejoins.
    """

    hub: SharedHub

    def __init__(
        self, secrets: Secrets, max_workers: int, store: Store, registry: Registry, bus: Bus | None
    ) -> None:
        self._signals = Signals(bus)
        super().__init__(SharedHub(secrets, self._signals), max_workers)
        self._store, self._registry = store, registry
        self._tick = min(TICK_SECONDS, registry.lease / 3)
        self._poll_now, self._audit_due = asyncio.Event(), asyncio.Event()
        self._poll_handlers: list[Callable[[Poll], object]] = []
        self._held = HeldChannels(self, store, self._poll_all_nodes)
        self._signals.serve(self, self._poll_now.set)

    @property
    def id(self) -> str:
        return self._registry.id

    @property
    def may_act(self) -> bool:
        return self._registry.seconds_left > 0

    async def join(self, name: str) -> None:
        self._name = name
        await self._join()

    async def start(self) -> None:
        await self._poll()

    async def run(self) -> None:
        faults = self.faults
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(faults.supervise("signals", self._signals.run), name="signals")
            tasks.create_task(faults.supervise("the audit log", self._link_audit_entries))
            try:
                while True:
                    await self._serve()
                    log.error("This node could not renew its lease, and stops all of its work.")
                    self._registry.give_up()
                    await asyncio.gather(self.dispatcher.abandon(), self._held.release_all())
                    await self._rejoin()
            finally:
                await self._held.release_all()

    async def replace_channel(self, name: str, channel: ManagedChannel | None) -> None:
        await self._held.replace(name, channel)

    def health(self) -> dict[str, str | None]:
        found: dict[str, str | None] = dict.fromkeys(self.channels, "no node holds it yet")
        for name, channel in self.channels.items():
            if self.holders.get(name) == self.id:
                found[name] = channel.problem
            elif holder := self.other_holder(name):
                found[name] = holder.problems.get(name)
        return found

    def other_holder(self, channel: str) -> NodeLease | None:
        holder = self.holders.get(channel)
        others = (node for node in self.nodes if node.id != self.id)
        return next((n for n in others if n.id == holder and n.expires_at > clock.now()), None)

    def defer_to_other_node(self, tx: Tx, run: Run) -> bool:
        worker = run.node if run.status in WORKING and run.node != self.id else None
        if worker and tx.nodes.count(id=worker):
            owner = worker
        elif run.channel is None or run.channel in self.senders:
            return False
        elif lease := tx.channel_leases.get(channel=run.channel):
            owner = lease.node
        else:  # The node that takes the channel will find this run in a poll.
            return any(run.channel in node.channels for node in tx.nodes.find())
        if owner != self.id:
            tx.after_commit(lambda: self.publish("wake", run.session_id, to=owner))
        return True

    def publish(self, *signal: object, to: str | None = None) -> None:
        self._signals.send(*signal, to=to)

    def on_signal(self, name: str, handler: Callable[..., object]) -> None:
        self._signals.handlers[name] = lambda _sender, *arguments: handler(*arguments)

    def on_poll(self, handler: Callable[[Poll], object]) -> None:
        self._poll_handlers.append(handler)

    async def webhook(self, channel: str, headers: Mapping[str, str], body: bytes) -> Reply:
        if holder := self.other_holder(channel):
            if reason := self.channels[channel].refusal(headers, body):
                return 401, reason
            return await self._signals.forward(holder.id, channel, headers, body)
        return await super().webhook(channel, headers, body)

    async def _join(self) -> None:
        node = NodeLease(
            id=f"{self._signals.name}.{new_id()[-6:]}",
            tenant=DEFAULT_TENANT,
            name=self._name,
            version=version("sayso"),
            channels=tuple(self.channels),
        )
        await self._registry.join(node)

    async def _rejoin(self) -> None:
        while True:
            with contextlib.suppress(StoreUnavailable), self.faults.isolate("the lease"):
                await self._join()
                log.warning("This node has a lease again.")
                return
            await asyncio.sleep(RETRY_SECONDS)

    async def _serve(self) -> None:
        """Poll and renew the lease, until the lease has expired."""
        async with asyncio.TaskGroup() as tasks:
            polling = tasks.create_task(self._keep_polling(), name="poll")
            pause = RETRY_SECONDS
            while (left := self._registry.seconds_left) > 0:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(left):
                        await asyncio.sleep(pause)
                        pause = self._tick if await self._renew() else RETRY_SECONDS
            polling.cancel()

    async def _renew(self) -> bool:
        with contextlib.suppress(StoreUnavailable), self.faults.isolate("the lease"):
            held = (name for name in self.channels if name in self._held)
            problems = {name: problem for name in held if (problem := self.channels[name].problem)}
            if self.settings_problem:
                problems[SETTINGS] = self.settings_problem
            await self._registry.renew(tuple(self.channels), problems)
            return self._registry.seconds_left > 0
        return False

    async def _keep_polling(self) -> None:
        while True:
            self._poll_now.clear()
            with contextlib.suppress(StoreUnavailable), self.faults.isolate("the database poll"):
                await self._poll()
            # Poll again just after any node's lease expires, to take over its work.
            expiries = [node.expires_at - clock.now() for node in self.nodes]
            await wait_for_event(
                self._poll_now, min([self._tick, *(e + 0.02 for e in expiries if e > 0)])
            )

    async def _poll(self) -> None:
        drafts = list(self.hub.drafts.values())
        poll = await self._registry.poll(self.dispatcher.free_workers, self.hub.mailboxes)
        self.nodes = poll.nodes
        self.holders = {lease.channel: lease.node for lease in poll.channel_leases}
        for draft in drafts:
            if draft.open and draft.run.id not in poll.working:
                self.dispatcher.interrupt(draft.run.session_id, draft.run.id)
        for session_id in poll.ready_sessions:
            self.dispatcher.wake(session_id)
        for address in poll.unsent:
            if channel_sender := self.senders.get(address.channel):
                channel_sender.deliver(address)
        self.hub.reconcile(poll.last_events)
        for handler in self._poll_handlers:
            handler(poll)
        if poll.decisions_due:
            self.deadline_changed.set()
        if poll.schedules_due:
            self.schedule_changed.set()
        if poll.audit_due:
            self._audit_due.set()
        if any(node.expires_at < clock.now() for node in self.nodes):
            await self._registry.reap()
            self._poll_now.set()
        else:
            await self._held.balance(self.id, self.nodes, poll.channel_leases, self._tick)

    def _poll_all_nodes(self) -> None:
        self._poll_now.set()
        self.publish("look")

    async def _link_audit_entries(self) -> None:
        while True:
            await self._audit_due.wait()
            self._audit_due.clear()
            await self._store.write(chain.link_queued)
