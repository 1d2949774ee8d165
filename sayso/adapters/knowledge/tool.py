"""`search_knowledge`."""

from sayso.adapters.knowledge.service import KnowledgeService
from sayso.runtime.core.errors import Invalid, StoreUnavailable
from sayso.runtime.ports.tool import ToolContext, ToolError
from sayso.runtime.tools.typed import Arguments, TypedTool

RESULTS = 6


class Query(Arguments):
    query: str


class SearchKnowledge(TypedTool[Query]):
    def __init__(self, library: KnowledgeService) -> None:
        about = (
            "Search the documents you were given, by keywords in their language. "
            "Try it before you answer from memory, and name the sources you use."
        )
        super().__init__("search_knowledge", about, Query, read_only=True)
        self._library = library

    def is_offered_to(self, agent_id: int) -> bool:
        return self._library.has_any(agent_id)

    async def call(self, arguments: Query, context: ToolContext) -> str:
        try:
            found = await self._library.search(context.agent_id, arguments.query, RESULTS)
        except (Invalid, StoreUnavailable) as error:
            raise ToolError(str(error), transient=isinstance(error, StoreUnavailable)) from None
        if not self._library.has_any(context.agent_id):  # The search has brought it up to date.
            return "Found nothing: this agent's knowledge base is empty."
        parts = [
            f"[{number}] Source: {hit.source}{hit.section and f' ({hit.section})'}\n{hit.text}"
            for number, hit in enumerate(found.hits, 1)
        ]
        nothing = "Found nothing in the knowledge base for that. Other words may find more."
        return "\n\n".join([*(f"Note: {note}" for note in found.notes), *(parts or [nothing])])
