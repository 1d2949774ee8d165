"""The request and the response parser for each supported search service."""

import asyncio
import html
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import aiohttp
import orjson
from bs4 import BeautifulSoup
from yarl import URL

from sayso.adapters.documents import decode
from sayso.adapters.tools.web import fetch
from sayso.adapters.tools.web.addresses import canonical
from sayso.runtime.ports.tool import ToolError

MAX_HITS, MAX_ANSWER_BYTES = 8, 2 * 2**20
_OTHERS = "The operator can choose another service with [web] search."


@dataclass(slots=True)
class Hit:
    url: str
    title: str
    snippet: str = ""


ResultParser = Callable[[bytes], Iterable[Hit]]


async def search(service: str, base: URL, key: str, query: str) -> list[Hit]:
    request, read = _request(service, base, key, query)
    try:
        # Redirects are not followed, since they would send the query and the key to someone else.
        async with (
            aiohttp.ClientSession(headers=fetch.HEADERS, trust_env=True) as session,
            session.request(**request, allow_redirects=False) as response,
        ):
            data = await fetch.read_body(response, MAX_ANSWER_BYTES, "")
    except aiohttp.ClientError as error:
        raise fetch.request_error(service, error) from None
    if (status := response.status) != 200:
        text = f"{service} answered {status}. {_advice(service, status, data)}"
        raise ToolError(text, transient=status in fetch.TRANSIENT_STATUSES)
    try:
        return await asyncio.to_thread(lambda: _clean_hits(read(data)))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ToolError(
            f"The answer of {service} is not a list of results. Check [web] search_url."
        ) from None


def _request(service: str, base: URL, key: str, query: str) -> tuple[dict[str, Any], ResultParser]:
    parameters: dict[str, Any]
    match service:
        case "searxng":
            url = base if base.name == "search" else base / "search"
            return {"method": "GET", "url": url % {"q": query, "format": "json"}}, _searxng
        case "brave":
            words = " ".join(query.split()[:50])  # Brave refuses longer queries.
            parameters = {"q": words, "count": MAX_HITS, "text_decorations": "false"}
            headers = {"X-Subscription-Token": key, "Accept": "application/json"}
            url = base / "res/v1/web/search" % parameters
            return {"method": "GET", "url": url, "headers": headers}, _brave
        case "tavily":
            parameters = {"query": query, "max_results": MAX_HITS}
            headers = {"Authorization": f"Bearer {key}"}
            url = base / "search"
            return {"method": "POST", "url": url, "headers": headers, "json": parameters}, _tavily
    # A leading ! or backslash would ask DuckDuckGo for a redirect.
    parameters = {"q": re.sub(r"(?<!\S)[!\\]+", "", query), "b": ""}
    return {"method": "POST", "url": base / "html/", "data": parameters}, _duckduckgo


def _advice(service: str, status: int, data: bytes) -> str:
    if service == "duckduckgo":
        return f"It limits searches by programs. {_OTHERS}"
    if (service, status) == ("searxng", 403):
        return "Add json to search.formats in its settings.yml."
    if status == 401 or b"SUBSCRIPTION_TOKEN_INVALID" in data:
        return "Check [web] search_key."
    if status in (402, 429, 432, 433):
        return "Its rate limit or quota is reached."
    return "Check [web] search_url." if status < 405 else "Try again later."


def _clean_hits(found: Iterable[Hit]) -> list[Hit]:
    hits = {hit.url: hit for hit in found if canonical(hit.url) and not re.search(r"\s", hit.url)}
    return [
        Hit(hit.url, " ".join(hit.title.split())[:200], " ".join(hit.snippet.split())[:600])
        for hit in list(hits.values())[:MAX_HITS]
    ]


def _to_hits(results: list[dict[str, Any]], snippet: str) -> list[Hit]:
    return [Hit(r.get("url") or "", r.get("title") or "", r.get(snippet) or "") for r in results]


def _tavily(data: bytes) -> list[Hit]:
    return _to_hits(orjson.loads(data)["results"], "content")


def _searxng(data: bytes) -> list[Hit]:
    answer = orjson.loads(data)
    if not answer["results"] and (failed := answer.get("unresponsive_engines")):
        causes = "; ".join(": ".join(engine) for engine in failed)[:300]
        raise ToolError(f"The search found nothing, and some of searxng's engines failed: {causes}")
    return _to_hits(answer["results"], "content")


def _brave(data: bytes) -> list[Hit]:
    if (answer := orjson.loads(data))["type"] != "search":
        raise ValueError
    hits = _to_hits((answer.get("web") or {}).get("results", []), "description")
    return [Hit(hit.url, html.unescape(hit.title), html.unescape(hit.snippet)) for hit in hits]


def _duckduckgo(data: bytes) -> list[Hit]:
    """Parse DuckDuckGo's HTML-only results page. Links to `y.js` are advertisements."""
    page, hits = BeautifulSoup(text := decode(data), "html.parser"), []
    for tag in page.find_all(class_=["result__a", "result__snippet"]):
        if "result__a" in tag["class"]:
            link = str(tag.get("href", ""))
            wrapped = URL(link).query.get("uddg") if "duckduckgo.com/l/?" in link else None
            hits.append(Hit(wrapped or link, tag.text))
        elif hits:
            hits[-1].snippet += tag.text
    # A bot challenge must not be reported as an empty result.
    if not hits and "no-result" not in text:
        raise ToolError(f"duckduckgo sent a page without results, perhaps a challenge. {_OTHERS}")
    return [hit for hit in hits if not hit.url.startswith("https://duckduckgo.com/y.js")]
