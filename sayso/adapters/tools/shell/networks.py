"""The private networks of commands.

A conversation's commands share one while any of them runs in the background.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from sayso.adapters.tools.sandbox.loopback import Loopback
from sayso.runtime.core.workspaces import WorkArea


@dataclass
class Network:
    loopback: Loopback | None = None
    problem: str | None = None  # Why there is no `loopback`.
    users: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Networks:
    """The networks in use on this node. A conversation has one for each of its workspaces."""

    def __init__(self) -> None:
        self._networks: dict[object, Network] = {}

    @contextlib.asynccontextmanager
    async def join(
        self, area: WorkArea | None, *, shares: bool, needed: bool
    ) -> AsyncIterator[Network | None]:
        """Use a network for one command. It is closed when its last user ends.

        The command joins the network of `area` if there is one, or if it `shares` its own with
        later commands. Otherwise it gets a network for itself, if that is `needed`.
        """
        key: object = area and (area.conversation, area.key)
        if not (area and (shares or key in self._networks)):
            if not needed:
                yield None
                return
            key = object()
        network = self._networks.setdefault(key, Network())
        network.users += 1
        try:
            async with network.lock:
                if not (network.loopback or network.problem):
                    try:
                        network.loopback = await asyncio.to_thread(Loopback.create)
                    except OSError as error:
                        network.problem = error.strerror
            yield network
        finally:
            network.users -= 1
            if not network.users:
                del self._networks[key]
                if network.loopback:
                    network.loopback.close()
