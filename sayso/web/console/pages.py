"""How a page is declared, and how its list is cut into pages."""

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
ASKED = ROWS + 1  # One more tells whether another page follows.

routes = Blueprint("console", __name__, url_prefix="/console")


def page(rule: str, *, admins: bool = False) -> Callable[[Page], Page]:
    """The function gives the values for the template of its name, and takes its parameters as an
    API route's does."""

    def add(function: Page) -> Page:
        @wraps(function)
        async def draw(**arguments: object) -> Response:
            if admins and auth.caller().role != "admin":
                raise Forbidden("Only an admin can see this page.")
            values = await function(**arguments)
            return await frame.show(f"console/{function.__name__}.html", **values)

        handler = Handler(draw, rule)

        async def view(**arguments: object) -> Response:
            return await handler(**arguments)

        routes.add_url_rule(rule, function.__name__, auth.page(view))
        return function

    return add


@dataclass(frozen=True, slots=True)
class Rows(Generic[T]):
    items: Sequence[T]
    cursor: object  # For the next page; None on the last.


def rows(found: Sequence[T], cursor: Callable[[T], object]) -> Rows[T]:
    return Rows(found[:ROWS], cursor(found[ROWS - 1]) if len(found) > ROWS else None)


def rows_after(everything: Sequence[T], key: Callable[[T], str], cursor: str) -> Rows[T]:
    """For a list that is read whole anyway."""
    return rows(sorted((item for item in everything if key(item) > cursor), key=key), key)
