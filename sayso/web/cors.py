"""Lets pages from the origins in `[server] allowed_origins` call the API, with a bearer token.

Credentials are never allowed, so no such page can use the console's sign-in cookie.
"""

import functools
from typing import Any

from quart import Quart
from starlette.middleware.cors import CORSMiddleware

from sayso.web.http import server_settings


def install(app: Quart) -> None:
    """Wrap the application. The origins are looked up for each request, as they may change."""
    inner: Any = app.asgi_app

    @functools.lru_cache(maxsize=1)
    def allowing(origins: tuple[str, ...]) -> CORSMiddleware:
        return CORSMiddleware(
            inner,
            allow_origins=origins,
            allow_methods=("GET", "POST", "PUT", "DELETE"),
            allow_headers=("*",),
            expose_headers=("*",),
            allow_private_network=True,  # The gateway is often on the visitor's own network.
        )

    async def serve(scope: Any, receive: Any, send: Any) -> None:
        origins = tuple(server_settings(app).allowed_origins)
        await (allowing(origins) if origins else inner)(scope, receive, send)

    app.asgi_app = serve  # type: ignore[method-assign]
