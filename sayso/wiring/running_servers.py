"""Starts and stops the clients of MCP servers, as the settings change."""

import asyncio
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from sayso.config import Settings
from sayso.runtime.core.tasks import TaskSet
from sayso.runtime.engine import Engine
from sayso.runtime.tools.toolbox import SourceStatus
from sayso.wiring import mcp

if TYPE_CHECKING:
    from sayso.adapters.mcp.personal import PersonalServer
    from sayso.adapters.mcp.server import McpServer

Client: TypeAlias = "McpServer | PersonalServer"
IDLE_POLL_SECONDS = 0.1


class RunningServers:
    """The clients of the enabled MCP servers. Each runs as a task in `tasks`."""

    def __init__(
        self, engine: Engine, tasks: TaskSet, port: int, say: Callable[[str], None]
    ) -> None:
        self._engine, self._tasks, self._port, self._say = engine, tasks, port, say
        self._clients: dict[str, Client] = {}
        self._settings: Settings | None = None
        engine.config.tools.report("guard rules", self._unmatched_rules)

    def build(self, settings: Settings) -> dict[str, Client]:
        """Return the clients that these settings need, without starting any.

        A server whose settings are unchanged keeps its client, and so its connection.
        """
        config, clients = self._engine.config, {}
        for name, entry in settings.mcp.items():
            if self._settings and name in self._clients and self._settings.mcp[name] == entry:
                clients[name] = self._clients[name]
            elif entry.enabled and entry.personal:
                clients[name] = mcp.personal_server(name, settings, self._engine, self._port)
            elif entry.enabled:
                clients[name] = mcp.server(name, settings, config.tools, config.secrets)
        return clients

    def switch(self, settings: Settings, clients: dict[str, Client]) -> None:
        """Start the new clients, and stop each old one as soon as its calls have ended."""
        for name, client in self._clients.items():
            if clients.get(name) is not client:
                client.detach()
                self._tasks.add(("stop", client), partial(self._stop_when_idle, client))
        new = {name: each for name, each in clients.items() if self._clients.get(name) is not each}
        for client in new.values():
            client.attach()
            self._tasks.add(client, partial(self._run, client))
        self._settings, self._clients = settings, clients
        if new.keys() & mcp.personal_names(settings) and (
            warning := mcp.reach_warning(settings, self._port)
        ):
            self._say(f"{warning} {mcp.SET_PUBLIC_URL}")

    async def _run(self, client: Client) -> None:
        """Run a client, which reconnects by itself. Its death does not stop the rest."""
        with self._engine.node.faults.isolate("an MCP server", math.inf):
            await client.run()

    async def _stop_when_idle(self, client: Client) -> None:
        while client.is_busy:
            await asyncio.sleep(IDLE_POLL_SECONDS)
        await self._tasks.remove(client)

    def _unmatched_rules(self) -> Iterator[SourceStatus]:
        if not (self._settings and self._clients):
            return
        from sayso.adapters.mcp.server import McpServer

        for client in self._clients.values():
            if isinstance(client, McpServer):
                yield from mcp.unmatched_rules(self._settings, client)
