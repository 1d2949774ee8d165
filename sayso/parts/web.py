"""The web tools."""

from sayso.adapters.tools.web import WebFetch, WebSearch
from sayso.config import Settings
from sayso.runtime.ports.tool import Tool


def tools(settings: Settings) -> list[Tool]:
    web = settings.web
    fetch = WebFetch(
        private=web.allow_private,
        tenants=web.tenants,
        max_bytes=web.max_megabytes * 2**20,
        timeout=web.timeout,
    )
    if web.search == "off":
        return [fetch]
    key = web.search_key.get_secret_value() if web.search_key else None
    return [fetch, WebSearch(web.search, web.search_address, key, web.timeout)]
