"""Who is calling: a bearer token, or the page's cookie."""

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
from werkzeug.exceptions import Forbidden, Unauthorized

from sayso.runtime.admin import tokens
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.records import TokenKind
from sayso.runtime.core.values import OPERATOR, Person
from sayso.runtime.ports.store import Tx
from sayso.runtime.unit_of_work import UnitOfWork
from sayso.web.http import engine
from sayso.web.router import Header

P = ParamSpec("P")
T = TypeVar("T")
V = TypeVar("V", bound=Callable[..., object])

# No other site can make a browser send a header of our own without asking us, and we never agree.
PAGE_HEADER = "X-Sayso-Page"
RECHECK_SECONDS = 1.0
TENANT_COOKIE = "sayso_tenant"  # What `X-Tenant` is to a program.

Downstream = Annotated[
    str | None,
    Header("X-Downstream-Token"),
    Field(
        min_length=8,
        max_length=8192,
        pattern="^[ -~]+$",
        description="The caller's token for the MCP servers that are set to get it.",
    ),
]


class _Mark(set[object]):
    """A decorator that remembers the views it is put on."""

    def __call__(self, view: V) -> V:
        self.add(view)
        return view


public = _Mark()
bearer_only = _Mark()  # For a GET that does something, which any link could otherwise trigger.
for_scrapers = _Mark()  # Here, and nowhere else, the metrics token stands for the admin's.
page = _Mark()  # For a GET that only shows something, so that a link on any site may lead to it.


def is_page() -> bool:
    return current_app.view_functions.get(request.endpoint or "") in page


def cookie_name() -> str:
    """Cookies ignore ports, so two gateways on one host need different names."""
    return f"sayso{request.server[1] if request.server else ''}"


def caller() -> Person:
    """Return the person who made this request, in the tenant that they are acting in."""
    return cast(Person, g.caller)


def authenticated() -> Person:
    """Return the caller in their own tenant. Only for the operator can `caller` differ."""
    return cast(Person, g.authenticated)


async def read_as_caller(
    job: Callable[Concatenate[Tx, Person, P], T], *args: P.args, **kwargs: P.kwargs
) -> T:
    by = caller()
    return await engine().read(lambda tx: job(tx, by, *args, **kwargs))


async def write_as_caller(
    job: Callable[Concatenate[UnitOfWork, Person, P], T], *args: P.args, **kwargs: P.kwargs
) -> T:
    by = caller()
    return await engine().write(lambda work: job(work, by, *args, **kwargs))


async def downstream_token(token: str | None) -> str | None:
    """The caller's token for MCP servers, which must never be one that opens Sayso."""
    if token is None:
        return None
    bare = token.split()[-1]
    stored = await engine().read(lambda tx: tokens.is_ours(tx, bare))
    if stored or hmac.compare_digest(bare.encode(), current_app.config["ADMIN_TOKEN"].encode()):
        raise Invalid("X-Downstream-Token is a Sayso token, which no other server may see.")
    return token


def _holder(secret: str, kind: TokenKind) -> Callable[[], Awaitable[Person | None]]:
    """A check that can be made again later, outside the request."""
    running = engine()

    def read(tx: Tx) -> Person | None:
        person = tokens.holder(tx, secret, kind)
        return person if person and running.config.people.has_access(tx, person) else None

    return partial(running.read, read)


async def _cookie_holder() -> Person | None:
    cookie = request.cookies.get(cookie_name())
    if not cookie:
        return None
    g.holder = holder = _holder(cookie, "browser")
    return await holder()


async def authenticate() -> None:
    view = current_app.view_functions.get(request.endpoint or "")
    view = getattr(view, "__wrapped__", view)
    if view in public or request.endpoint == "static":
        return
    tenant = request.headers.get("X-Tenant", "").strip()
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        given, config = token.strip().encode(errors="replace"), current_app.config
        own = (config["ADMIN_TOKEN"], view in for_scrapers and config.get("METRICS_TOKEN"))
        if any(one and hmac.compare_digest(given, one.encode()) for one in own):
            person: Person | None = OPERATOR
        else:
            g.holder = _holder(token.strip(), "api")
            person = await g.holder()
        if person is None:
            raise Unauthorized("That token is not valid. It may have expired or been revoked.")
    elif view not in bearer_only and (person := await _cookie_holder()):
        foreign = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        unasked = foreign or (request.method != "GET" and PAGE_HEADER not in request.headers)
        if unasked and not is_page():
            raise Forbidden("A request from another site cannot use your sign-in.")
        chosen = unquote(request.cookies.get(TENANT_COOKIE, ""))
        if person == OPERATOR and tokens.NAME.fullmatch(chosen):
            tenant = tenant or chosen
    else:
        raise Unauthorized("Send `Authorization: Bearer TOKEN`, or sign in with `sayso login`.")
    g.authenticated, g.caller = person, _in_tenant(person, tenant)


def _in_tenant(person: Person, tenant: str) -> Person:
    """The operator may act as an admin of any tenant."""
    if not tenant or tenant == person.tenant:
        return person
    if person != OPERATOR:
        raise Forbidden("Only the admin token can act in another tenant.")
    if not tokens.NAME.fullmatch(tenant):
        raise Invalid("X-Tenant is not a tenant's name.")
    return replace(person, tenant=tenant)


async def end_with_token(response: Response) -> Response:
    """A stream that is open when its token or sign-in ends sends nothing more."""
    if "holder" in g and isinstance(source := response.response, IterableBody):
        source.iter = _while_valid(source.iter, g.holder)
    return response


async def _while_valid(
    chunks: AsyncIterator[bytes], holder: Callable[[], Awaitable[Person | None]]
) -> AsyncGenerator[bytes, None]:
    checked = time.monotonic()
    async with contextlib.aclosing(cast(AsyncGenerator[bytes, None], chunks)):
        async for chunk in chunks:
            if time.monotonic() - checked >= RECHECK_SECONDS:
                if await holder() is None:
                    return
                checked = time.monotonic()
            yield chunk
