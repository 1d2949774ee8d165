"""`web_fetch` and `web_search`. What speaks HTTP is imported at the first call."""

from collections.abc import Collection, Sequence

from pydantic import Field
from yarl import URL

from sayso.adapters.tools.paging import page
from sayso.adapters.tools.web.addresses import canonical
from sayso.runtime.ports.tool import SEARCH_TOOL, Reading, Result, ToolContext, ToolError
from sayso.runtime.tools.typed import Arguments, TypedTool

PARSE_SECONDS = 90  # Beyond the download. The parser has a limit of its own.


class Link(Arguments):
    url: str
    offset: int = Field(0, ge=0)


class Query(Arguments):
    query: str = Field(min_length=1, max_length=400)


class WebFetch(TypedTool[Link]):
    def __init__(
        self, *, private: Sequence[str], tenants: Collection[str], max_bytes: int, timeout: float
    ) -> None:
        """Only these `tenants` may reach the `private` hosts and networks."""
        super().__init__("web_fetch", "Read a web page or a PDF as text.", Link, read_only=True)
        self._private, self._trusted = private, tenants
        self._max_bytes, self._seconds = max_bytes, timeout
        self.timeout = timeout + PARSE_SECONDS

    def inspect(self, arguments: Link, context: ToolContext) -> Reading:
        """An address can carry data out, so one that the model made up is not harmless."""
        url = _address(arguments.url)
        vouched = arguments.url in context.links or url in map(canonical, context.links)
        return Reading(
            arguments.model_dump() | {"url": str(url)},
            inner=() if str(url) == arguments.url else (arguments.model_dump(),),
            harmless=vouched,
            caution=None if vouched else "No person or search result gave this address",
        )

    async def call(self, arguments: Link, context: ToolContext) -> str:
        from sayso.adapters.tools.web import fetching

        url = _address(arguments.url)
        private = self._private if context.person.tenant in self._trusted else ()
        reached, text = await fetching.fetch(url, private, self._max_bytes, self._seconds)
        text = page(context.mask(text), arguments.offset)
        return text if reached == url else f"[Redirected to {str(reached)[:300]}]\n{text}"


class WebSearch(TypedTool[Query]):
    def __init__(self, service: str, base_url: str, key: str | None, timeout: float) -> None:
        super().__init__(SEARCH_TOOL, "Search the web.", Query, read_only=True)
        self._service, self._base_url, self._key = service, base_url, key or ""
        self.timeout = timeout

    async def call(self, arguments: Query, context: ToolContext) -> Result:
        from sayso.adapters.tools.web import searching

        if not (query := " ".join(arguments.query.split())):
            raise ToolError("The query is empty.")
        hits = await searching.search(self._service, URL(self._base_url), self._key, query)
        if not hits:
            return Result(f"The search found nothing for {query!r}.")
        entries = (f"{n}. {hit.title}\n{hit.url}\n{hit.snippet}" for n, hit in enumerate(hits, 1))
        return Result("\n\n".join(map(str.rstrip, entries)), links=tuple(hit.url for hit in hits))


def _address(text: str) -> URL:
    if (url := canonical(text)) is None:
        raise ToolError(
            f"{text[:200]!r} cannot be fetched. Give a whole http or https address, "
            "with no user name or password in it."
        )
    return url
