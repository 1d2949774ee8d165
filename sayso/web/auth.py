"""Authentication of requests, by a bearer token, a stream's ticket or the console's cookie."""

import contextlib
import hmac
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Concatenate, ParamSpec, TypeVar, cast
from urllib.parse import unquote

from pydantic import Field
from quart import Response, current_app, g, request
from quart.wrappers.response import IterableBody
from werkzeug.exceptions import Forbidden, HTTPException, Unauthorized

from sayso.runtime.admin import tokens
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.records import TokenKind
from sayso.runtime.core.values import OPERATOR, Person
from sayso.runtime.ports.store import Tx
from sayso.runtime.unit_of_work import UnitOfWork
from sayso.web import tickets
from sayso.web.http import engine
from sayso.web.router import Header

P = ParamSpec("P")
T = TypeVar("T")
V = TypeVar("V", bound=Callable[..., object])

# The defence against cross-site request forgery. A browser sends a custom header from another site
# only after a CORS preflight, which Sayso never grants to a request with cookies.
PAGE_HEADER = "X-Sayso-Page"
RECHECK_SECONDS = 1.0
TENANT_COOKIE = "sayso_tenant"  # The console's equivalent of the `X-Tenant` header.

Downstream = Annotated[
    str | None,
    Header("X-Downstream-Token"),
    Field(
        min_length=8,
        max_length=8192,
        pattern="^[ -~]+$",
        description="The caller's token for Python tools, and for MCP servers with forward_token.",
    ),
]


class _ViewSet:
    """A decorator that records the views that it is applied to. Test for one with `in`."""

    def __init__(self) -> None:
        self._views: set[object] = set()

    def __call__(self, view: V) -> V:
        self._views.add(view)
        return view

    def __contains__(self, view: object) -> bool:
        return view in self._views


public = _ViewSet()  # These views need no token.
# These views refuse the cookie. A GET with side effects needs this, as any link could trigger it.
bearer_only = _ViewSet()
with_ticket = _ViewSet()  # These streams accept a ticket in place of a token.
for_scrapers = _ViewSet()  # Only these views accept the metrics token, in place of the admin token.
# These views are HTML pages without side effects, so a link on any site may lead to them.
page = _ViewSet()


def is_page() -> bool:
    return current_app.view_functions.get(request.endpoint or "") in page


def accepts_ticket(path: str) -> bool:
    """Whether a GET of this path is one of the streams that accept a ticket."""
    try:
        endpoint, _ = current_app.url_map.bind("").match(path, "GET")
    except HTTPException:
        return False
    return _marked_function(endpoint) in with_ticket


def _marked_function(endpoint: str | None) -> object:
    view = current_app.view_functions.get(endpoint or "")
    return getattr(view, "__wrapped__", view)  # `Routes` wraps the function that was marked.


def cookie_name() -> str:
    """Return the sign-in cookie's name. It has the port, because a host's ports share cookies."""
    return f"sayso{request.server[1] if request.server else ''}"


def signed_in(secret: str, seconds: float, location: str = "/") -> Response:
    """Return a redirect that gives the browser the cookie of its session."""
    response = Response("", 303, {"Location": location})
    response.set_cookie(
        cookie_name(),
        secret,
        max_age=round(seconds),
        httponly=True,
        samesite="Lax",
        # Any proxy's header is trusted here, because a false value only makes the cookie stricter.
        secure="https" in (request.scheme, request.headers.get("X-Forwarded-Proto")),
    )
    return response


def caller() -> Person:
    """Return the person who made this request, in the tenant that they are acting in."""
    return cast(Person, g.caller)


def authenticated() -> Person:
    """Return the caller in their own tenant. Only for the operator can `caller` differ."""
    return cast(Person, g.authenticated)


async def read_as_caller(
    job: Callable[Concatenate[Tx, Person, P], T], *args: P.args, **kwargs: P.kwargs
) -> T:
    """Run a query, passing it a transaction and the caller before the other arguments."""
    by = caller()
    return await engine().read(lambda tx: job(tx, by, *args, **kwargs))


async def write_as_caller(
    job: Callable[Concatenate[UnitOfWork, Person, P], T], *args: P.args, **kwargs: P.kwargs
) -> T:
    """Run a command, passing it a unit of work and the caller before the other arguments."""
    by = caller()
    return await engine().write(lambda work: job(work, by, *args, **kwargs))


async def downstream_token(token: str | None) -> str | None:
    """Check the caller's token for MCP servers. It must not be a token for Sayso itself."""
    if token is None:
        return None
    bare_token = token.split()[-1]
    stored = await engine().read(lambda tx: tokens.is_ours(tx, bare_token))
    admin_token = current_app.config["ADMIN_TOKEN"]
    if stored or hmac.compare_digest(bare_token.encode(), admin_token.encode()):
        raise Invalid("X-Downstream-Token is a Sayso token, which no other server may see.")
    return token


def _token_check(secret_hash: str, kind: TokenKind) -> Callable[[], Awaitable[Person | None]]:
    """Return a function that looks up the token's person. It also works after the request ends.

    It returns None once the person's role has changed, so that a stream cannot keep the old one.
    """
    current_engine, first = engine(), None

    def read(tx: Tx) -> Person | None:
        nonlocal first
        token = tokens.live_by_hash(tx, secret_hash, kind)
        person = token.person if token else None
        if person != (first := first or person):
            return None
        return person if person and current_engine.config.people.has_access(tx, person) else None

    return partial(current_engine.read, read)


async def _token_person(token_hash: str) -> Person:
    """Return the holder of an API token. An empty hash stands for the admin token."""
    g.token_hash = token_hash
    if not token_hash:
        return OPERATOR
    g.check_token = check = _token_check(token_hash, "api")
    if (person := await check()) is None:
        raise Unauthorized("That token is not valid. It may have expired or been revoked.")
    return person


async def _cookie_person() -> Person | None:
    cookie = request.cookies.get(cookie_name())
    if not cookie:
        return None
    g.check_token = check = _token_check(tokens.hash_secret(cookie), "browser")
    return await check()


async def authenticate() -> None:
    """Identify the caller before each request, or raise `Unauthorized` or `Forbidden`."""
    view = _marked_function(request.endpoint)
    if view in public or request.endpoint == "static":
        return
    tenant = unquote(request.headers.get("X-Tenant", "")).strip()
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    person: Person | None
    if view in with_ticket and (text := request.args.get(tickets.PARAMETER)):
        query = request.query_string.decode(errors="replace")
        ticket = tickets.read(engine().config.cipher, text, request.path, query)
        person, tenant = await _token_person(ticket.token_hash), ticket.tenant
    elif scheme.lower() == "bearer":
        given, config = token.strip().encode(errors="replace"), current_app.config
        configured = (config["ADMIN_TOKEN"], view in for_scrapers and config.get("METRICS_TOKEN"))
        is_ours = any(known and hmac.compare_digest(given, known.encode()) for known in configured)
        person = await _token_person("" if is_ours else tokens.hash_secret(token.strip()))
    elif view not in bearer_only and (person := await _cookie_person()):
        foreign = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        forged = foreign or (request.method != "GET" and PAGE_HEADER not in request.headers)
        if forged and not is_page():
            raise Forbidden("A request from another site cannot use your sign-in.")
        chosen = unquote(request.cookies.get(TENANT_COOKIE, ""))
        if person == OPERATOR and tokens.NAME.fullmatch(chosen):
            tenant = tenant or chosen
    else:
        raise Unauthorized("Send `Authorization: Bearer TOKEN`, or sign in with `sayso login`.")
    g.authenticated, g.caller = person, _in_tenant(person, tenant)


def _in_tenant(person: Person, tenant: str) -> Person:
    """Apply the requested tenant. Only the operator may act in another tenant, as its admin."""
    if not tenant or tenant == person.tenant:
        return person
    if person != OPERATOR:
        raise Forbidden("Only the admin token can act in another tenant.")
    if not tokens.NAME.fullmatch(tenant):
        raise Invalid("X-Tenant is not a tenant's name.")
    return replace(person, tenant=tenant)


async def end_stream_with_token(response: Response) -> Response:
    """Make a streamed response stop when its token or sign-in expires or is revoked."""
    if "check_token" in g and isinstance(source := response.response, IterableBody):
        source.iter = _while_valid(source.iter, g.check_token)
    return response


async def _while_valid(
    chunks: AsyncIterator[bytes], check_token: Callable[[], Awaitable[Person | None]]
) -> AsyncGenerator[bytes, None]:
    checked = time.monotonic()
    async with contextlib.aclosing(cast(AsyncGenerator[bytes, None], chunks)):
        async for chunk in chunks:
            if time.monotonic() - checked >= RECHECK_SECONDS:
                if await check_token() is None:
                    return
                checked = time.monotonic()
            yield chunk
