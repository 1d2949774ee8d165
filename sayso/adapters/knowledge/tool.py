"""The `search_knowledge` tool."""

from sayso.adapters.knowledge.service import KnowledgeService
from sayso.runtime.core.errors import Invalid, StoreUnavailable
from sayso.runtime.core.records import Agent
from sayso.runtime.ports.tool import ToolContext, ToolError
from sayso.runtime.tools.typed import Arguments, TypedTool

RESULTS = 6


class SearchArguments(Arguments):
    query: str


class SearchKnowledge(TypedTool[SearchArguments]):
    def __init__(self, service: KnowledgeService) -> None:
        about = (
            "Search the documents you were given, by keywords in their language. "
            "Try it before you answer from memory, and name the sources you use."
        )
        super().__init__("search_knowledge", about, SearchArguments, read_only=True)
        self._service = service

    def is_offered_to(self, agent: Agent) -> bool:
        return self._service.has_any(agent.id)

    async def call(self, arguments: SearchArguments, context: ToolContext) -> str:
        try:
            found = await self._service.search(context.agent_id, arguments.query, RESULTS)
        except (Invalid, StoreUnavailable) as error:
            raise ToolError(str(error), transient=isinstance(error, StoreUnavailable)) from None
        # Checked after the search, which refreshes the statistics.
        if not self._service.has_any(context.agent_id):
            return "Found nothing: this agent's knowledge base is empty."
        parts = [
            f"[{number}] Source: {hit.source}{hit.section and f' ({hit.section})'}\n{hit.text}"
            for number, hit in enumerate(found.hits, 1)
        ]
        nothing = "Found nothing in the knowledge base for that. Other words may find more."
        return "\n\n".join([*(f"Note: {note}" for note in found.notes), *(parts or [nothing])])
