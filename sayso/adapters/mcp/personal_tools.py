"""The tools that a personal MCP server has listed for each person, and the tool that connects.

A server may show each person other tools, or put their data into a description. So every person
has a stored list of their own, and someone without a list is offered only the connect tool.
"""

from collections.abc import Awaitable, Callable, Sequence

import orjson

from sayso.adapters.mcp.personal_store import PersonalStore
from sayso.adapters.mcp.tool import Caller, McpSettings, McpTool
from sayso.adapters.mcp.tool_list import Definition
from sayso.runtime.core.records import Agent
from sayso.runtime.core.values import Json, Person, digest
from sayso.runtime.ports.store import Tx
from sayso.runtime.ports.tool import CallInfo, Tool, ToolContext, ToolSpec
from sayso.runtime.tools.toolbox import is_named

MAX_CACHED = 32  # Different lists in memory. People with the same list share one.
_KIND = "tools"


class ToolLists:
    """Stores each person's list under its digest, so that a run usually reads only the digest."""

    def __init__(self, settings: McpSettings, url: str, call: Caller) -> None:
        self._settings, self._call = settings, call
        self._prefix = f"{digest(url)}-"
        self._cached: dict[str, list[McpTool]] = {}

    def load(self, tx: Tx, store: PersonalStore) -> list[McpTool]:
        key = next(iter(store.note_keys(tx, _KIND)), "")
        if not key.startswith(self._prefix):
            return []
        if (tools := self._cached.get(key)) is None:
            if (stored := store.value(tx, _KIND, key)) is None:
                return []
            tools = self._remember(key, list(map(Definition.from_json, orjson.loads(stored))))
        return tools

    async def save(self, store: PersonalStore, definitions: list[Definition]) -> None:
        stored = [definition.to_json() for definition in definitions]
        key = self._prefix + digest(stored)
        if key not in await store.engine.read(lambda tx: store.note_keys(tx, _KIND)):
            await store.save_note(_KIND, key, orjson.dumps(stored).decode())

    def _remember(self, key: str, definitions: list[Definition]) -> list[McpTool]:
        # The settings may select fewer tools than they did when the list was stored.
        offered = (d for d in definitions if is_named(d.name, self._settings.tools))
        tools = [McpTool(definition, self._settings, self._call) for definition in offered]
        self._cached = dict(list(self._cached.items())[1 - MAX_CACHED :]) | {key: tools}
        return tools


class ConnectTool(Tool):
    """Asks for the person's sign-in, after which the server's own tools take its place."""

    outside = False

    def __init__(
        self,
        settings: McpSettings,
        fetch_tools: Callable[[Person], Awaitable[Sequence[Tool]]],
        *,
        has_tools: bool,
    ) -> None:
        """With `has_tools` it is no longer offered, and only finishes a call that was waiting."""
        name = self._name = settings.name
        self._fetch_tools, self._has_tools = fetch_tools, has_tools
        self.timeout, self.tenants = settings.start_timeout, settings.tenants
        self.spec = ToolSpec(
            f"{name}__connect_account",
            f"Connect the user's own account at {name}. Call this first when a task needs {name}. "
            "Its tools appear afterwards.",
            {"type": "object", "properties": {}},
            read_only=True,
            repeatable=True,
        )

    def is_offered_to(self, agent: Agent) -> bool:
        return not self._has_tools

    def describe_call(self, arguments: Json, context: ToolContext) -> CallInfo:
        return CallInfo({})

    async def run(self, arguments: Json, context: ToolContext) -> str:
        if self._has_tools:
            return f"The user is connected. Go on with the task, using the {self._name}__ tools."
        if await self._fetch_tools(context.person):
            return (
                f"The user is connected. The tools of {self._name} arrive with their next message."
            )
        return f"The user is connected, but {self._name} has no tools for their account."
