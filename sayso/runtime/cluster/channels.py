"""Spreads the channels evenly over the nodes. A `ChannelLease` row names each channel's holder.

A node takes its share of the channels that nobody holds. If another node then holds at least two
more than it does, it asks for one. The holder disconnects first and passes the lease on afterwards,
so two nodes are never connected at once. Only a working node asks, so no channel goes to a dead
node.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial

from sayso.runtime.core.records import ChannelLease, NodeLease
from sayso.runtime.core.tasks import cancel_and_wait
from sayso.runtime.core.values import DEFAULT_TENANT
from sayso.runtime.node.channels import ManagedChannel
from sayso.runtime.node.local import LocalNode
from sayso.runtime.ports.store import Store, Tx, with_retry

log = logging.getLogger(__name__)


def share_of_free(
    node_id: str, nodes: Sequence[NodeLease], leases: Sequence[ChannelLease]
) -> list[str]:
    """Return this node's share of the free channels, if each goes to the node that has fewest."""
    loads, share = _loads(leases), []
    free = {name for node in nodes for name in node.channels} - {lease.channel for lease in leases}
    for channel in sorted(free):
        taker = min((node.id for node in nodes if channel in node.channels), key=loads.__getitem__)
        loads[taker] += 1
        if taker == node_id:
            share.append(channel)
    return share


def lease_to_ask_for(
    node_id: str, channels: Collection[str], leases: Sequence[ChannelLease]
) -> ChannelLease | None:
    """Return one of the busiest node's channels, if moving it here makes the spread more even."""
    loads = _loads(leases)
    movable = (lease for lease in leases if lease.channel in channels and not lease.wanted_by)
    lease = max(movable, key=lambda lease: loads[lease.node], default=None)
    return lease if lease and loads[lease.node] >= loads[node_id] + 2 else None


def _loads(leases: Sequence[ChannelLease]) -> Counter[str]:
    """Count the channels that each node will hold once the requested moves are done."""
    return Counter(lease.wanted_by or lease.node for lease in leases)


class HeldChannels:
    """The channels that this node holds. `changed` is called when all nodes should poll again."""

    def __init__(self, node: LocalNode, store: Store, changed: Callable[[], None]) -> None:
        self._node, self._channels = node, node.channels
        self._store, self._changed = store, changed
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._wanted: dict[str, asyncio.Event] = {}  # Set when another node asks for the channel.
        self._free_since: dict[str, float] = {}
        self._starting = asyncio.Lock()  # Keeps a channel from being replaced while it starts.

    def __contains__(self, channel: str) -> bool:
        return channel in self._tasks

    async def balance(
        self,
        node_id: str,
        nodes: Sequence[NodeLease],
        leases: Sequence[ChannelLease],
        timeout: float,
    ) -> None:
        """Take, request or give up channels according to the latest poll.

        Any node takes a channel that has been free for `timeout` seconds.
        """
        own = [lease for lease in leases if lease.node == node_id]
        for lease in own:
            if lease.wanted_by and lease.channel in self:
                self._wanted[lease.channel].set()
        to_start = {lease.channel for lease in own}
        if removed := to_start - self._channels.keys():
            await self._store.write(partial(_give_up, node_id, sorted(removed)))
            self._changed()
        if not self._node.dispatcher.draining:
            to_start |= {*share_of_free(node_id, nodes, leases), *self._unclaimed(leases, timeout)}
        if to_start := {name for name in to_start if name in self._channels and name not in self}:
            for name in await self._store.write(partial(_take, node_id, sorted(to_start))):
                async with self._starting:
                    if name in self._channels:
                        await self._start(node_id, name)
        elif not self._node.dispatcher.draining and (
            wanted := lease_to_ask_for(node_id, self._channels, leases)
        ):
            await self._store.write(partial(_ask_for, node_id, wanted))
            self._changed()

    async def replace(self, name: str, channel: ManagedChannel | None) -> None:
        """Put another channel, or none, in this one's place. The next poll connects it."""
        async with self._starting:
            if task := self._tasks.get(name):
                await self._node.wind_down(name)
                await cancel_and_wait([task])
                await self._channels[name].stop()
                self._tasks.pop(name, None)
            if channel is None:
                del self._channels[name]
            else:
                self._channels[name] = channel
        self._changed()

    async def release_all(self) -> None:
        """Disconnect every channel at once. Their leases end with the node's lease."""
        tasks = [*self._tasks.values()]
        self._tasks.clear()
        await asyncio.gather(
            cancel_and_wait(tasks), *(channel.stop() for channel in self._channels.values())
        )

    def _unclaimed(self, leases: Sequence[ChannelLease], timeout: float) -> list[str]:
        """Return the channels that their intended node, which may be dead, has not taken."""
        now, taken = asyncio.get_running_loop().time(), {lease.channel for lease in leases}
        free = (name for name in self._channels if name not in taken)
        self._free_since = {name: self._free_since.get(name, now) for name in free}
        return [name for name, since in self._free_since.items() if now - since >= timeout]

    async def _start(self, node_id: str, name: str) -> None:
        """Start a channel. If that fails, it is tried again after the next poll."""
        with self._node.faults.isolate(f"the channel {name}"):
            await self._channels[name].start()
            log.info("%s: this node now holds it", name)
            self._wanted[name] = asyncio.Event()
            self._tasks[name] = asyncio.create_task(self._hold(node_id, name), name=name)
            self._changed()

    async def _hold(self, node_id: str, name: str) -> None:
        """Run a channel until another node asks for it, and then hand it over."""
        node, channel = self._node, self._channels[name]
        running = asyncio.create_task(node.faults.supervise(f"the channel {name}", channel.run))
        try:
            await self._wanted[name].wait()
            log.info("%s: it is moving to a node that has fewer channels", name)
            await node.wind_down(name)
        finally:
            await cancel_and_wait([running])
        await channel.stop()
        await with_retry(partial(self._store.write, partial(_hand_over, node_id, name)))
        self._tasks.pop(name, None)
        self._changed()


def _take(node_id: str, channels: list[str], tx: Tx) -> list[str]:
    """Lease the channels that are still free, and return those that this node now holds."""
    leases = tx.channel_leases
    for channel in channels:
        if not leases.count(channel=channel):
            leases.add(ChannelLease(channel=channel, tenant=DEFAULT_TENANT, node=node_id))
    return leases.pluck("channel", order="channel", channel=tuple(channels), node=node_id)


def _give_up(node_id: str, channels: list[str], tx: Tx) -> None:
    tx.channel_leases.delete(channel=tuple(channels), node=node_id)


def _ask_for(node_id: str, lease: ChannelLease, tx: Tx) -> None:
    unchanged = {"channel": lease.channel, "node": lease.node, "wanted_by": None}
    tx.channel_leases.update(unchanged, wanted_by=node_id)


def _hand_over(node_id: str, channel: str, tx: Tx) -> None:
    """Give the lease to the node that asked. If that node has left, this node keeps the lease."""
    lease = tx.channel_leases.lock(channel=channel, node=node_id)
    if lease and lease.wanted_by:
        tx.channel_leases.update({"channel": channel}, node=lease.wanted_by, wanted_by=None)
