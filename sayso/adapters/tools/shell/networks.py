"""Lets a conversation's commands share a loopback interface while one runs in the background."""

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
        self._networks: dict[tuple[str, str], Network] = {}

    @contextlib.asynccontextmanager
    async def join(self, area: WorkArea, *, create: bool) -> AsyncIterator[Network | None]:
        """Use the conversation's network for one command. It is closed when its last user ends."""
        key = area.conversation, area.key
        if not (create or key in self._networks):
            yield None
            return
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
