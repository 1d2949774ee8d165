"""API routes, whose handlers' signatures both check a request and document it.

    @routes.post("/things/<thing_id>")
    async def change(thing_id: str, body: Change, dry_run: bool = False) -> Answer[shapes.Thing]:
        "The summary. Further paragraphs are the description."

A parameter is a part of the path if the rule names it; a `Body` or `Bytes` if it is `body`; a
header if it is marked with `Header`; and otherwise the query parameter of that name in camelCase.
The result is an `Answer`, `Bare`, `Events` or `Download`, or a union of them.
"""

import inspect
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import wraps
from typing import Annotated, Any, get_args
from urllib.parse import unquote_to_bytes

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model
from pydantic.alias_generators import to_camel
from quart import Blueprint, Response, request

from sayso.runtime.core.errors import Invalid
from sayso.web import schemas
from sayso.web.http import Body, Bytes, checked

PLACEHOLDER = re.compile(r"<(?:(?P<converter>\w+)(?:\((?P<options>.*?)\))?:)?(?P<name>\w+)>")
ANY_CASE = BeforeValidator(lambda v: v.strip().lower() if isinstance(v, str) else v)


@dataclass(frozen=True)
class Header:
    name: str


class Handler:
    """What a function's signature says of its requests and its answers."""

    def __init__(self, function: Callable[..., Awaitable[Response]], path: str) -> None:
        signature = inspect.signature(function)
        in_path = {found["name"] for found in PLACEHOLDER.finditer(path)}
        self.function, self.result = function, signature.return_annotation
        self.body: type[Body | Bytes] | None = None
        self.headers: set[str] = set()
        self._names: dict[str, str] = {}  # Each parameter's name in a request.
        fields: dict[str, Any] = {}
        for name, parameter in signature.parameters.items():
            kind, default = parameter.annotation, parameter.default
            if name == "body":
                self.body = kind
            elif name not in in_path:
                header = next((m.name for m in get_args(kind) if isinstance(m, Header)), None)
                self.headers |= {header} if header else set()
                self._names[name] = header or to_camel(name)
                named = Annotated[kind, Field(alias=self._names[name])]  # type: ignore[valid-type]
                fields[name] = (named, ... if default is parameter.empty else default)
        config = ConfigDict(defer_build=True)
        self.parameters = create_model(function.__name__, __config__=config, **fields)

    async def __call__(self, **arguments: object) -> Response:
        given = {
            name: value
            for name in self._names.values()
            if (value := (request.headers if name in self.headers else request.args).get(name, ""))
            and not value.isspace()
        }
        if self._names:
            _check_query(request.query_string)
            arguments |= dict(checked(self.parameters, given))
        if self.body:
            arguments["body"] = await self.body.of_request()
        return await self.function(**arguments)


class Routes(Blueprint):
    """A blueprint whose routes are in `/openapi.json`, under its name."""

    def __init__(self, name: str, prefix: str = "", error: type[BaseModel] = schemas.Error) -> None:
        super().__init__(name, __name__, url_prefix=prefix or None)
        self.error = error

    def route(self, rule: str, **options: Any) -> Callable[[Any], Any]:
        def add(function: Callable[..., Awaitable[Response]]) -> object:
            handler = Handler(function, (self.url_prefix or "") + rule)

            @wraps(function)
            async def view(**arguments: object) -> Response:
                return await handler(**arguments)

            vars(view)["handler"] = handler
            self.add_url_rule(rule, view_func=view, **options)
            return function

        return add


def _check_query(query: bytes) -> None:
    """Otherwise bytes that are not UTF-8 would reach the route as their percent signs."""
    try:
        unquote_to_bytes(query).decode()
    except UnicodeDecodeError:
        raise Invalid("The query is not UTF-8. Check your terminal's encoding.") from None
