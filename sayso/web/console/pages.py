"""The decorator that declares a console page, and the pagination of a page's table."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Generic, TypeVar

from quart import Blueprint, Response

from sayso.runtime.core.errors import Forbidden
from sayso.runtime.core.values import Json
from sayso.web import auth
from sayso.web.page import frame
from sayso.web.router import Handler

T = TypeVar("T")
Page = Callable[..., Awaitable[Json]]

ROWS = 50
FETCH_LIMIT = ROWS + 1  # The extra row shows whether there is another page.

routes = Blueprint("console", __name__, url_prefix="/console")


def page(rule: str, *, admins: bool = False) -> Callable[[Page], Page]:
    """Register a function as a console page. With `admins`, only admins may open it.

    The function returns the values for the template that has its name. Its parameters are read from
    the request like those of an API route.
    """

    def add(function: Page) -> Page:
        @wraps(function)
        async def render(**arguments: object) -> Response:
            if admins and auth.caller().role != "admin":
                raise Forbidden("Only an admin can see this page.")
            values = await function(**arguments)
            return await frame.show(f"console/{function.__name__}.html", **values)

        handler = Handler(render, rule)

        async def view(**arguments: object) -> Response:
            return await handler(**arguments)

        routes.add_url_rule(rule, function.__name__, auth.page(view))
        return function

    return add


@dataclass(frozen=True, slots=True)
class Rows(Generic[T]):
    """One page of a table."""

    items: Sequence[T]
    cursor: object  # The cursor for the next page, or None on the last page.


def rows(found: Sequence[T], cursor: Callable[[T], object]) -> Rows[T]:
    """Build a page from rows that were read with `FETCH_LIMIT`. `cursor` gives a row's cursor."""
    return Rows(found[:ROWS], cursor(found[ROWS - 1]) if len(found) > ROWS else None)


def rows_after(everything: Sequence[T], key: Callable[[T], str], cursor: str) -> Rows[T]:
    """Sort a complete list by `key`, and return the page after `cursor`."""
    return rows(sorted((item for item in everything if key(item) > cursor), key=key), key)
