"""Downloads a URL from a permitted address, with limits on size, time and redirects."""

import asyncio
from collections.abc import Callable, Sequence

import aiohttp
from yarl import URL

from sayso.adapters.documents import MissingParser, Unreadable, text_of
from sayso.adapters.tools.web.addresses import canonical, is_permitted
from sayso.adapters.tools.web.dialling import AddressCheck
from sayso.runtime.ports.tool import ToolError

MAX_REDIRECTS = 10
HEADERS = {"User-Agent": "Mozilla/5.0 (compatible; Sayso)"}
TRANSIENT_STATUSES = (502, 503, 504)
_REDIRECTS = (301, 302, 303, 307, 308)


async def fetch(
    url: URL,
    private: Sequence[str],
    max_bytes: int,
    seconds: float,
    may_follow: Callable[[URL], bool],
) -> tuple[URL, bytes, str]:
    """Return the URL after redirects, its content, and the text of that content."""
    # Some sites set a cookie and redirect. Cookies last only for this call.
    cookies = aiohttp.CookieJar()
    try:
        async with asyncio.timeout(seconds):
            for _ in range(MAX_REDIRECTS + 1):
                if not isinstance(
                    found := await _request_once(url, private, cookies, max_bytes), URL
                ):
                    break
                if not may_follow(url := found):
                    raise ToolError(
                        f"It redirects to {url}, which needs permission of its own. "
                        "Call web_fetch with that address if you need it."
                    )
            else:
                raise ToolError(f"The address redirects more than {MAX_REDIRECTS} times.")
    except TimeoutError:
        raise ToolError(f"{url.host} took over {seconds:g} s ([web] timeout).") from None
    response, data = found
    try:
        text = await text_of(data, url.name, response.content_type, response.charset)
    except Unreadable as error:
        why = f"It was fetched ({response.content_type}) but not read: {error}"
        raise ToolError(why, tell=isinstance(error, MissingParser)) from None
    return (
        url,
        data,
        text.strip() or "The page has no text. It may need a browser, to run its scripts.",
    )


async def read_body(response: aiohttp.ClientResponse, max_bytes: int, limit: str) -> bytes:
    """Read a response up to a limit on its decompressed size, whatever its headers claim."""
    data = bytearray()
    while max(len(data), response.content_length or 0) <= max_bytes:
        if not (chunk := await response.content.read(2**16)):
            return bytes(data)
        data += chunk
    raise ToolError(f"The answer of {response.url.host} is over {max_bytes / 2**20:g} MB{limit}.")


def request_error(host: object, error: aiohttp.ClientError) -> ToolError:
    cause = " ".join(str(error).split())[:300] or type(error).__name__
    dropped = isinstance(error, aiohttp.ServerDisconnectedError)
    return ToolError(f"The request to {host} failed: {cause}", transient=dropped)


async def _request_once(
    url: URL, private: Sequence[str], cookies: aiohttp.CookieJar, max_bytes: int
) -> tuple[aiohttp.ClientResponse, bytes] | URL:
    """Make one request. Return the response and its body, or the URL that it redirects to."""
    check = AddressCheck(lambda address: is_permitted(url.host or "", address, private))
    connector = aiohttp.TCPConnector(socket_factory=check.create_socket)
    try:
        async with (
            aiohttp.ClientSession(
                connector=connector,
                cookie_jar=cookies,
                headers=HEADERS,
                timeout=aiohttp.ClientTimeout(),
                max_field_size=2**16,  # Real sites send longer headers than the default allows.
            ) as session,
            session.get(url, allow_redirects=False) as response,
        ):
            status, location = response.status, response.headers.get("Location")
            if status in _REDIRECTS and location:
                if (target := canonical(location, url)) is None:
                    raise ToolError(f"It redirects to {location[:200]!r}, which is not fetched.")
                return target
            if status >= 300:
                answer = f"{status} {response.reason or ''}"[:60].strip()
                raise ToolError(
                    f"{url.host} answered {answer}.", transient=status in TRANSIENT_STATUSES
                )
            return response, await read_body(response, max_bytes, " ([web] max_megabytes)")
    except aiohttp.ClientError as error:
        if check.explains(error):
            raise ToolError(
                f"{url.host} is not a public address, so it was not contacted. "
                "The operator can list it in [web] allow_private."
            ) from None
        raise request_error(url.host, error) from None
