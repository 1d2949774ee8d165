"""Where the engine runs. This is a node by itself; `cluster.member` is one of several."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from sayso.runtime.core.faults import Faults
from sayso.runtime.core.records import NodeLease, Run
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.node.channels import ManagedChannel, Reply
from sayso.runtime.node.hub import Hub
from sayso.runtime.ports.store import Tx

if TYPE_CHECKING:
    from sayso.runtime.deps import Deps


class LocalNode:
    def __init__(self, secrets: Secrets) -> None:
        self.hub = Hub(secrets)
        self.channels: dict[str, ManagedChannel] = {}  # The channels in this node's settings.
        self.nodes: list[
            NodeLease
        ] = []  # As last seen, this one too. Empty if there can be no others.
        self.holders: dict[str, str] = {}  # The id of each channel's node, where there are several.
        self.downloads = Counter[str]()  # By channel: the runs that are fetching their files.

    @property
    def id(self) -> str | None:
        return None

    @property
    def may_act(self) -> bool:
        """False once another node could have taken over its runs."""
        return True

    async def join(self, deps: "Deps", name: str) -> None:
        """Before the store is used."""

    async def start(self) -> None:
        """Take up the channels that no other node holds."""
        for duty in self.channels.values():
            await duty.start()

    async def run(self, faults: Faults) -> None:
        async with asyncio.TaskGroup() as tasks:
            for name, duty in self.channels.items():
                tasks.create_task(faults.supervise(f"the channel {name}", duty.run))

    def health(self) -> dict[str, str | None]:
        """Each channel's problem, wherever it is held. None where it works."""
        return {name: duty.problem for name, duty in self.channels.items()}

    def elsewhere(self, channel: str) -> NodeLease | None:
        """The other node that holds it."""
        return None

    def pass_on(self, tx: Tx, run: Run) -> bool:
        """If this run is not for this node to take, say so, and wake the node that it is for."""
        return False

    def tell(self, *signal: object, to: str | None = None) -> None:
        """Signal to another node, or to all others."""

    async def webhook(self, channel: str, headers: Mapping[str, str], body: bytes) -> Reply:
        """Give a platform's request to the node that holds its channel."""
        return await self.channels[channel].posted(headers, body)
