"""One server, supervised. Whatever goes wrong here costs only its own tools."""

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
from sayso.adapters.mcp.tool import McpTool, Terms
from sayso.adapters.mcp.transport import Endpoint, cause
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.tasks import within
from sayso.runtime.core.values import Json
from sayso.runtime.ports.tool import ToolError
from sayso.runtime.tools.toolbox import Condition, Toolbox, is_named

log = logging.getLogger(__name__)

FIRST_BACKOFF, MAX_BACKOFF = 0.25, 60
BRIEF_BACKOFF = 2  # Over so short a gap its tools stay, so that open approvals stay good.
CHECK_EVERY, CHECK_SECONDS, CHECK_GAP = 60, 20, 0.2
RECONNECT_SECONDS = 15  # How long a call waits for a connection that is being rebuilt.


class Server:
    def __init__(
        self, terms: Terms, endpoint: Endpoint, toolbox: Toolbox, secrets: Secrets
    ) -> None:
        self.terms, self.endpoint = terms, endpoint
        self.problem: str | None = "starting"
        self.tools: dict[str, McpTool] = {}
        self.flaws: dict[str, str] = {}  # Why each tool that is left out cannot be used.
        self._toolbox, self._secrets = toolbox, secrets
        self._lister = tool_list.Lister()
        self._entries: list[Any] | None = None
        self._client: Client | None = None
        self._calls, self._backoff = 0, FIRST_BACKOFF
        self._look = asyncio.Event()  # There is a reason to ask it for its tools again.
        self._settled = asyncio.Event()  # It is known whether calls can go out.

    def conditions(self) -> list[Condition]:
        name, tenants = self.terms.name, self.terms.tenants
        about = f"{self.endpoint.about}, {len(self.tools)} tool{'s' * (len(self.tools) != 1)}"
        return [Condition("mcp", name, about, self.problem, tenants)] + [
            Condition("tool", tool, "", flaw, tenants) for tool, flaw in self.flaws.items()
        ]

    async def run(self) -> None:
        """Stay connected, until cancelled."""
        while True:
            listed = False
            try:
                async with self._connected() as client:
                    listed = True
                    await self._watch(client)
            except Exception as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError from None  # A failed goodbye has hidden it.
                self._failed(error)
            if not listed or self._backoff > BRIEF_BACKOFF:
                self._offer(None, {}, {})
                self._settled.set()
            await asyncio.sleep(self._backoff)
            self._backoff = min(self._backoff * 2, MAX_BACKOFF)

    async def probe(self) -> None:
        """Connect once, to learn its tools or its problem."""
        try:
            async with self._connected():
                pass
        except Exception as error:
            self._failed(error)

    async def call(self, tool: McpTool, arguments: Json, meta: Any) -> types.CallToolResult:
        await within(self._settled, min(RECONNECT_SECONDS, tool.timeout / 2))
        if (client := self._client) is None:
            text = f"The MCP server {self.terms.name} is not available. The call did not run."
            raise ToolError(text)
        if (now := self.tools.get(tool.spec.name)) is None or now.spec != tool.spec:
            raise ToolError("The server has just changed or removed this tool. It did not run.")
        self._calls += 1
        try:
            answer = await client.call_tool(tool.definition.name, arguments, meta=meta)
        except (MCPError, OAuthError):
            self._doubt()
            raise
        except asyncio.CancelledError:  # It may have timed out because the server hangs.
            self._look.set()
            raise
        finally:
            self._calls -= 1
        self._backoff = FIRST_BACKOFF
        return answer

    @contextlib.asynccontextmanager
    async def _connected(self) -> AsyncIterator[Client]:
        options = {"middleware": [self._lister], "message_handler": self._notified}
        async with (
            asyncio.timeout(self.terms.start_timeout) as deadline,
            self.endpoint.connect(self._doubt, **options) as client,
        ):
            try:
                await self._list(client)
                deadline.reschedule(None)
                log.info("MCP server %s: %d tools", self.terms.name, len(self.tools))
                self.problem = None
                yield client
            finally:
                self._client = None
                if self.tools:
                    self._settled.clear()

    async def _watch(self, client: Client) -> None:
        """Listing its tools is the proof that it works, and catches changes that it never told."""
        async with asyncio.TaskGroup() as tasks:
            able = client.server_capabilities.tools
            if client.protocol_version in MODERN_PROTOCOL_VERSIONS and able and able.list_changed:
                tasks.create_task(self._subscribe(client))
            while True:
                lasted = not await within(self._look, CHECK_EVERY)
                # Many servers do one thing at a time, so being busy is not being dead.
                async with asyncio.timeout(CHECK_SECONDS + self.terms.timeout * bool(self._calls)):
                    await self._list(client)
                if lasted:
                    self._backoff = FIRST_BACKOFF
                await asyncio.sleep(CHECK_GAP)

    async def _subscribe(self, client: Client) -> None:
        """Newer servers tell of changes only on request."""
        pause = 1
        while True:
            with contextlib.suppress(Exception):  # The check that follows judges the connection.
                async with client.listen(tools_list_changed=True) as changes:
                    self._look.set()
                    async for _ in changes:
                        self._look.set()
            self._look.set()
            await asyncio.sleep(pause)
            pause = min(pause * 2, MAX_BACKOFF)

    async def _list(self, client: Client) -> None:
        self._look.clear()
        if (entries := await self._lister.entries(client)) != self._entries:
            self._offer(entries, *await asyncio.to_thread(self._build, entries))
        self._client = client
        self._settled.set()

    def _build(self, entries: list[Any]) -> tuple[dict[str, McpTool], dict[str, str]]:
        tools: dict[str, McpTool] = {}
        flaws = {}
        # In order of name, since providers cache a request only while it starts the same.
        for entry in sorted(entries, key=tool_list.name_of):
            if is_named(name := tool_list.name_of(entry), self.terms.tools):
                try:
                    tool = McpTool(tool_list.define(entry, self._secrets), self.terms, self.call)
                    tools.setdefault(tool.spec.name, tool)
                except tool_list.Unusable as flaw:
                    flaws[f"{self.terms.name}__{name[: tool_list.MAX_NAME]}"] = str(flaw)
        return tools, flaws

    def _offer(
        self, entries: list[Any] | None, tools: dict[str, McpTool], flaws: dict[str, str]
    ) -> None:
        for name in flaws.keys() - self.flaws.keys():
            log.warning("The MCP tool %s is left out: %s", name, flaws[name])
        self._entries, self.tools, self.flaws = entries, tools, flaws
        self._toolbox.supply(source(self.terms.name), tools.values())

    def _failed(self, error: Exception) -> None:
        problem = self._secrets.mask(self.endpoint.explain(cause(error)))
        if problem != self.problem:
            log.error("MCP server %s: %s", self.terms.name, problem)
        self.problem = problem

    def _doubt(self) -> None:
        """New calls wait for a check, rather than go into a connection that may be dead."""
        if self._client:
            self._settled.clear()
        self._look.set()

    async def _notified(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._look.set()


def source(name: str) -> str:
    return f"mcp.{name}"
