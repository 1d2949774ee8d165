"""Keeps the connection to one MCP server alive. A failure affects only that server's tools."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

import mcp_types as types
from mcp import Client
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from sayso.adapters.mcp import tool_list
from sayso.adapters.mcp.tool import McpSettings, McpTool
from sayso.adapters.mcp.transport import Endpoint, root_cause
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.tasks import wait_for_event
from sayso.runtime.core.values import Json, Person
from sayso.runtime.ports.tool import NotRun
from sayso.runtime.tools.toolbox import SourceStatus, Toolbox

log = logging.getLogger(__name__)

FIRST_BACKOFF, MAX_BACKOFF = 0.25, 60
# Tools stay listed until the backoff exceeds this, so that pending approvals stay valid.
BRIEF_BACKOFF = 2
CHECK_EVERY, CHECK_SECONDS, CHECK_GAP = 60, 20, 0.2
RECONNECT_SECONDS = 15  # How long a call waits for a connection that is being rebuilt.


class McpServer:
    """Connects to one server, reconnects with backoff, and keeps its tools in the toolbox."""

    def __init__(
        self, settings: McpSettings, endpoint: Endpoint, toolbox: Toolbox, secrets: Secrets
    ) -> None:
        self.settings, self.endpoint = settings, endpoint
        self.problem: str | None = "starting"
        self.tools: dict[str, McpTool] = {}
        self.flaws: dict[str, str] = {}  # The reason why each unusable tool is left out, by name.
        self._toolbox, self._secrets = toolbox, secrets
        self._lister = tool_list.ToolLister()
        self._entries: list[Any] | None = None
        self._client: Client | None = None
        self._calls, self._backoff = 0, FIRST_BACKOFF
        self._relist = asyncio.Event()  # Set when the tool list should be fetched again.
        self._state_known = asyncio.Event()  # Set while it is known whether the connection works.

    def conditions(self) -> list[SourceStatus]:
        name, tenants = self.settings.name, self.settings.tenants
        plural = "" if len(self.tools) == 1 else "s"
        about = f"{self.endpoint.about}, {len(self.tools)} tool{plural}"
        return [SourceStatus("mcp", name, about, self.problem, tenants)] + [
            SourceStatus("tool", tool, "", flaw, tenants) for tool, flaw in self.flaws.items()
        ]

    async def run(self) -> None:
        """Stay connected, until cancelled."""
        while True:
            listed = False
            try:
                async with self._connect() as client:
                    listed = True
                    await self._watch(client)
            except Exception as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    # An error during the disconnect has replaced the cancellation.
                    raise asyncio.CancelledError from None
                self._record_failure(error)
            if not listed or self._backoff > BRIEF_BACKOFF:
                self._publish_tools(None, {}, {})
                self._state_known.set()
            await asyncio.sleep(self._backoff)
            self._backoff = min(self._backoff * 2, MAX_BACKOFF)

    @property
    def is_busy(self) -> bool:
        return self._calls > 0

    def attach(self) -> None:
        """Make runs wait for this server's tools, which `run` supplies."""
        self._toolbox.expect(source(self.settings.name))
        self._toolbox.report(source(self.settings.name), self.conditions)

    def detach(self) -> None:
        """Withdraw the tools, because the server has left the settings. Running calls go on."""
        self._toolbox.withdraw(source(self.settings.name))
        self._toolbox = Toolbox()

    async def probe(self) -> None:
        """Connect once, to find the server's tools or its problem."""
        try:
            async with self._connect():
                pass
        except Exception as error:
            self._record_failure(error)

    async def call(
        self, tool: McpTool, arguments: Json, meta: Any, person: Person
    ) -> types.CallToolResult:
        await wait_for_event(self._state_known, min(RECONNECT_SECONDS, tool.timeout / 2))
        if (client := self._client) is None:
            text = f"The MCP server {self.settings.name} is not available. The call did not run."
            raise NotRun(text)
        if (current := self.tools.get(tool.spec.name)) is None or current.spec != tool.spec:
            raise NotRun("The server has just changed or removed this tool. It did not run.")
        self._calls += 1
        try:
            answer = await client.call_tool(tool.definition.name, arguments, meta=meta)
        except (MCPError, OAuthError):
            self._suspect_connection()
            raise
        except asyncio.CancelledError:  # The call may have timed out because the server hangs.
            self._relist.set()
            raise
        finally:
            self._calls -= 1
        self._backoff = FIRST_BACKOFF
        return answer

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[Client]:
        options = {"middleware": [self._lister], "message_handler": self._on_notification}
        async with (
            asyncio.timeout(self.settings.start_timeout) as deadline,
            self.endpoint.connect(self._suspect_connection, **options) as client,
        ):
            try:
                await self._refresh_tools(client)
                deadline.reschedule(None)
                log.info("MCP server %s: %d tools", self.settings.name, len(self.tools))
                self.problem = None
                yield client
            finally:
                self._client = None
                if self.tools:
                    self._state_known.clear()

    async def _watch(self, client: Client) -> None:
        """List the tools regularly, as a health check and to notice unannounced changes."""
        async with asyncio.TaskGroup() as tasks:
            capability = client.server_capabilities.tools
            if (
                client.protocol_version in MODERN_PROTOCOL_VERSIONS
                and capability
                and capability.list_changed
            ):
                tasks.create_task(self._subscribe(client))
            while True:
                was_stable = not await wait_for_event(self._relist, CHECK_EVERY)
                # Many servers handle one request at a time, so allow for a running call.
                allowance = self.settings.timeout if self._calls else 0
                async with asyncio.timeout(CHECK_SECONDS + allowance):
                    await self._refresh_tools(client)
                if was_stable:
                    self._backoff = FIRST_BACKOFF
                await asyncio.sleep(CHECK_GAP)

    async def _subscribe(self, client: Client) -> None:
        """Subscribe to tool list changes, which newer servers announce only on request."""
        pause = 1
        while True:
            # The health check that follows finds a broken connection.
            with contextlib.suppress(Exception):
                async with client.listen(tools_list_changed=True) as changes:
                    self._relist.set()
                    async for _ in changes:
                        self._relist.set()
            self._relist.set()
            await asyncio.sleep(pause)
            pause = min(pause * 2, MAX_BACKOFF)

    async def _refresh_tools(self, client: Client) -> None:
        self._relist.clear()
        if (entries := await self._lister.entries(client)) != self._entries:
            self._publish_tools(entries, *await asyncio.to_thread(self._build, entries))
        self._client = client
        self._state_known.set()

    def _build(self, entries: list[Any]) -> tuple[dict[str, McpTool], dict[str, str]]:
        definitions, flaws = tool_list.parse_all(entries, self.settings.tools, self._secrets)
        tools = (McpTool(definition, self.settings, self.call) for definition in definitions)
        named_flaws = {f"{self.settings.name}__{name}": flaw for name, flaw in flaws.items()}
        return {tool.spec.name: tool for tool in tools}, named_flaws

    def _publish_tools(
        self, entries: list[Any] | None, tools: dict[str, McpTool], flaws: dict[str, str]
    ) -> None:
        for name in flaws.keys() - self.flaws.keys():
            log.warning("The MCP tool %s is left out: %s", name, flaws[name])
        self._entries, self.tools, self.flaws = entries, tools, flaws
        self._toolbox.supply(source(self.settings.name), tools.values())

    def _record_failure(self, error: Exception) -> None:
        problem = self._secrets.mask(self.endpoint.explain(root_cause(error)))
        if problem != self.problem:
            log.error("MCP server %s: %s", self.settings.name, problem)
        self.problem = problem

    def _suspect_connection(self) -> None:
        """Make new calls wait for a health check, because the connection may be dead."""
        if self._client:
            self._state_known.clear()
        self._relist.set()

    async def _on_notification(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._relist.set()


def source(name: str) -> str:
    """Return the name under which a server supplies its tools to the toolbox."""
    return f"mcp.{name}"
