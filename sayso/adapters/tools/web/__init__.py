"""The `web_fetch` and `web_search` tools. Their HTTP code is imported on the first call."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from pydantic import Field
from yarl import URL

from sayso.adapters.tools.pagination import document_page
from sayso.adapters.tools.web.addresses import canonical, url_patterns
from sayso.runtime.core.values import Exposure
from sayso.runtime.ports.tool import SEARCH_TOOL, CallInfo, Result, ToolContext, ToolError
from sayso.runtime.tools.typed import Arguments, TypedTool

MAX_QUERY_CHARACTERS = 400
PARSE_SECONDS = 90  # The time allowed in addition to the download. The parser has its own limit.


class FetchArguments(Arguments):
    url: str
    offset: int = Field(0, ge=0)


class SearchArguments(Arguments):
    query: str = Field(min_length=1, max_length=MAX_QUERY_CHARACTERS)


class WebFetch(TypedTool[FetchArguments]):
    def __init__(
        self, *, private: Sequence[str], tenants: Collection[str], max_bytes: int, timeout: float
    ) -> None:
        """Only people in `tenants` may reach the `private` hosts and networks."""
        super().__init__(
            "web_fetch", "Read a web page or a PDF as text.", FetchArguments, read_only=True
        )
        self._private, self._trusted = private, tenants
        self._max_bytes, self._seconds = max_bytes, timeout
        self.timeout = timeout + PARSE_SECONDS

    @property
    def exposure(self) -> Exposure:
        return Exposure(outside=True, private=bool(self._private))

    def patterns(self, argument: str, pattern: str) -> list[str]:
        return url_patterns(pattern) if argument == "url" else [pattern]

    def inspect(self, arguments: FetchArguments, context: ToolContext) -> CallInfo:
        """A URL can leak data, so it is harmless only if a person or a search supplied it."""
        url = _address(arguments.url)
        is_supplied = arguments.url in context.links or url in map(canonical, context.links)
        return CallInfo(
            arguments.model_dump() | {"url": str(url)},
            inner=() if str(url) == arguments.url else (arguments.model_dump(),),
            harmless=is_supplied,
            caution=None if is_supplied else "No person or search result gave this address",
        )

    async def call(self, arguments: FetchArguments, context: ToolContext) -> str | Result:
        from sayso.adapters.tools.web import fetch

        def may_follow(target: URL) -> bool:
            return context.may_become({"url": str(target), "offset": arguments.offset})

        url = _address(arguments.url)
        private = self._private if context.person.tenant in self._trusted else ()
        reached, data, text = await fetch.fetch(
            url, private, self._max_bytes, self._seconds, may_follow
        )
        part = await document_page(
            data, reached.name or "it", context.mask(text), arguments.offset, context
        )
        heading = "" if reached == url else f"[Redirected to {str(reached)[:300]}]\n"
        return heading + part if isinstance(part, str) else replace(part, text=heading + part.text)


class WebSearch(TypedTool[SearchArguments]):
    def __init__(self, service: str, base_url: str, key: str | None, timeout: float) -> None:
        super().__init__(SEARCH_TOOL, "Search the web.", SearchArguments, read_only=True)
        self._service, self._base_url, self._key = service, base_url, key or ""
        self.timeout = timeout

    @property
    def exposure(self) -> Exposure:
        return Exposure(outside=True)

    def inspect(self, arguments: SearchArguments, context: ToolContext) -> CallInfo:
        """A query leaves the machine, so injected text could use one to leak private data."""
        at_risk = context.exposure.outside and context.exposure.private
        if not at_risk or arguments.query == context.typed[:MAX_QUERY_CHARACTERS]:
            return CallInfo(arguments.model_dump())
        caution = (
            "The query goes to a search service, and this conversation holds both private data "
            "and text that an outsider could have written"
        )
        return CallInfo(
            arguments.model_dump(), caution=caution, harmless=False, covers_session=True
        )

    async def call(self, arguments: SearchArguments, context: ToolContext) -> Result:
        from sayso.adapters.tools.web import search_services

        if not (query := " ".join(arguments.query.split())):
            raise ToolError("The query is empty.")
        hits = await search_services.search(self._service, URL(self._base_url), self._key, query)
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
