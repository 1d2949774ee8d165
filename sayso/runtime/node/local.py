"""The live state of this process: its workers, its channels and its live events.

None of this state is stored. `LocalNode` is a gateway that runs by itself, and its subclass
`ClusterNode` is one of several that share a PostgreSQL database.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from sayso.runtime.core import clock
from sayso.runtime.core.faults import Faults
from sayso.runtime.core.records import NodeLease, Run
from sayso.runtime.core.tasks import TaskSet
from sayso.runtime.core.values import Address
from sayso.runtime.node.channels import ChannelSender, ManagedChannel, Reply
from sayso.runtime.node.dispatcher import Dispatcher
from sayso.runtime.node.hub import Hub
from sayso.runtime.node.processes import LocalProcesses
from sayso.runtime.node.slots import Slots
from sayso.runtime.ports.cluster import Poll
from sayso.runtime.ports.store import Tx, with_retry

DOWNLOAD_WAIT_SECONDS = 30  # How long a channel that is to disconnect waits for its downloads.


@dataclass(slots=True)
class LastRestore:
    """When the database was last restored from a backup. It is read from the store at start-up."""

    at: float = 0
    # Until this time, a webhook delivery may repeat one that the restore lost all record of.
    webhooks_doubted_until: float = 0

    def is_after(self, sent_at: float | None) -> bool:
        """Whether the restore came after a message, which may then have been handled already."""
        return sent_at is not None and sent_at < self.at


class LocalNode:
    """A gateway that runs by itself.

    Its cluster methods do nothing, and `ClusterNode` overrides them.
    """

    def __init__(self, hub: Hub, max_workers: int) -> None:
        self.hub, self.faults = hub, Faults()
        self.dispatcher = Dispatcher(max_workers, self.faults)
        self.started_at, self.last_restore = clock.now(), LastRestore()
        self.channels: dict[str, ManagedChannel] = {}  # The channels in this node's settings.
        self.senders: dict[str, ChannelSender] = {}  # The channels that this node holds just now.
        self.processes = LocalProcesses()
        self.coding_agents = Slots(self.dispatcher)  # Their live processes.
        self.downloads = Counter[str]()  # How many runs are downloading files, by channel.
        # These wake the tasks that sleep until the next deadline and the next schedule.
        self.deadline_changed, self.schedule_changed = asyncio.Event(), asyncio.Event()
        # The live nodes, this one included, and each channel's node. Both are empty on SQLite.
        self.nodes: list[NodeLease] = []
        self.holders: dict[str, str] = {}
        self.settings_problem: str | None = None  # Why the last reload failed, if it did.
        self._connections = TaskSet()

    @property
    def id(self) -> str | None:
        """The id of this node's lease. A gateway that runs by itself has none."""
        return None

    @property
    def may_act(self) -> bool:
        """False once another node could have taken over this node's runs."""
        return True

    async def join(self, name: str) -> None:
        """Join the cluster, if there is one. This comes before any use of the store."""

    async def start(self) -> None:
        """Start the channels that no other node holds."""
        for name, channel in self.channels.items():
            await channel.start()
            self._keep_connected(name)

    async def run(self) -> None:
        """Keep the channels connected, until cancelled."""
        await self._connections.run()

    async def replace_channel(self, name: str, channel: ManagedChannel | None) -> None:
        """Add, replace or remove a channel after `start`. The earlier one disconnects first."""
        if earlier := self.channels.get(name):
            await self.wind_down(name)
            await self._connections.remove(name)
            await earlier.stop()
        if channel is None:
            del self.channels[name]
            return
        self.channels[name] = channel
        await with_retry(channel.start)
        self._keep_connected(name)

    async def wind_down(self, name: str) -> None:
        """Let a channel finish its downloads and its messages, before it disconnects."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DOWNLOAD_WAIT_SECONDS):
                while self.downloads[name]:
                    await asyncio.sleep(0.1)
        with self.faults.isolate(f"disconnecting the channel {name}"):
            await self.channels[name].wind_down()

    def _keep_connected(self, name: str) -> None:
        run = self.channels[name].run
        self._connections.add(name, partial(self.faults.supervise, f"the channel {name}", run))

    def health(self) -> dict[str, str | None]:
        """Return each channel's problem, on whichever node holds it. None means that it works."""
        return {name: channel.problem for name, channel in self.channels.items()}

    def chat_problems(self) -> dict[str, str]:
        """Return why chats in the settings cannot be used, for the channels on this node."""
        return {
            f"{name}:{chat}": problem
            for name, channel in self.channels.items()
            if name in self.senders
            for chat, problem in channel.directory.problems.items()
        }

    def deliver(self, address: Address) -> None:
        """Have the outbox's new messages for this chat sent. Call this after their commit.

        The sender is looked up only then, because a channel that starts before the commit does not
        find the messages by itself.
        """
        if channel_sender := self.senders.get(address.channel):
            channel_sender.deliver(address)
        else:
            self.publish("deliver", address)

    def other_holder(self, channel: str) -> NodeLease | None:
        """Return the node that holds a channel, unless it is this node."""
        return None

    def defer_to_other_node(self, tx: Tx, run: Run) -> bool:
        """Whether another node must do this run. If so, that node is woken after the commit."""
        return False

    def publish(self, *signal: object, to: str | None = None) -> None:
        """Send a signal to one other node, or to all of them. The signal may be lost."""

    def on_signal(self, name: str, handler: Callable[..., object]) -> None:
        """Call the handler with the arguments of each such signal that another node publishes."""

    def on_poll(self, handler: Callable[[Poll], object]) -> None:
        """Call the handler with the result of each poll for what other nodes have changed."""

    async def webhook(self, channel: str, headers: Mapping[str, str], body: bytes) -> Reply:
        """Give a platform's request to the node that holds its channel."""
        return await self.channels[channel].posted(headers, body)
