"""Who is calling: a bearer token, or the page's cookie."""

import hmac
import re
from collections.abc import Callable
from typing import TypeVar, cast

from quart import current_app, g, request
from werkzeug.exceptions import Forbidden, Unauthorized

from sayso.runtime import tokens
from sayso.runtime.errors import Invalid
from sayso.runtime.values import Person
from sayso.web.http import engine

V = TypeVar("V", bound=Callable[..., object])

# No other site can make a browser send a header of our own without asking us, and we never agree.
PAGE_HEADER = "X-Sayso-Page"
_PUBLIC: set[object] = set()
_BEARER_ONLY: set[object] = set()


def public(view: V) -> V:
    _PUBLIC.add(view)
    return view


def bearer_only(view: V) -> V:
    """For a GET that does something, which any link could otherwise trigger."""
    _BEARER_ONLY.add(view)
    return view


def sign_in_link(base_url: str, token: str) -> str:
    return f"{base_url.rstrip('/')}/login?token={token}"


def cookie_name() -> str:
    """Cookies ignore ports, so two gateways on one host need different names."""
    return f"sayso{request.server[1] if request.server else ''}"


def caller() -> Person:
    return cast(Person, g.caller)


async def downstream_token() -> str | None:
    """The caller's token for MCP servers, which must never be one that opens Sayso."""
    if not (token := request.headers.get("X-Downstream-Token", "").strip()):
        return None
    if not re.fullmatch(r"[ -~]{8,8192}", token):
        raise Invalid("X-Downstream-Token should be 8 to 8,192 ASCII characters.")
    bare = token.split()[-1]
    stored = await engine().read(lambda tx: tokens.is_ours(tx, bare))
    if stored or hmac.compare_digest(bare.encode(), current_app.config["ADMIN_TOKEN"].encode()):
        raise Invalid("X-Downstream-Token is a Sayso token, which no other server may see.")
    return token


async def cookie_holder() -> Person | None:
    cookie = request.cookies.get(cookie_name())
    return await engine().read(lambda tx: tokens.holder(tx, cookie, "browser")) if cookie else None


async def authenticate() -> None:
    view = current_app.view_functions.get(request.endpoint or "")
    if view in _PUBLIC or request.endpoint == "static":
        return
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        expected = current_app.config["ADMIN_TOKEN"].encode()
        if not hmac.compare_digest(token.strip().encode(errors="replace"), expected):
            raise Unauthorized("That token is not valid.")
        g.caller = tokens.ADMIN
    elif view not in _BEARER_ONLY and (person := await cookie_holder()):
        foreign = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        if foreign or (request.method != "GET" and PAGE_HEADER not in request.headers):
            raise Forbidden("A request from another site cannot use your sign-in.")
        g.caller = person
    else:
        raise Unauthorized("Send `Authorization: Bearer TOKEN`, or sign in with `sayso login`.")
