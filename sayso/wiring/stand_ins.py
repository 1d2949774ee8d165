"""Stand-ins for the search tools, for commands that check the guard's rules without a gateway."""

from sayso.adapters.conversation_search import tool as conversations
from sayso.adapters.knowledge import tool as knowledge
from sayso.runtime.ports.tool import ToolContext, ToolError
from sayso.runtime.tools.toolbox import Toolbox
from sayso.runtime.tools.typed import Arguments, TypedTool

_ARGUMENTS: dict[str, type[Arguments]] = {
    "search_knowledge": knowledge.SearchArguments,
    "search_conversations": conversations.SearchArguments,
}


class _StandIn(TypedTool[Arguments]):
    async def call(self, arguments: Arguments, context: ToolContext) -> str:
        raise ToolError(f"{self.spec.name} works only in a running gateway.")


def add_search_tools(toolbox: Toolbox) -> None:
    """Add tools that the guard judges like the real ones, which need an open database."""
    tools = [_StandIn(name, "", model, read_only=True) for name, model in _ARGUMENTS.items()]
    toolbox.supply("search", tools)
