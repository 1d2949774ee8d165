"""API routes whose handler signatures both validate requests and generate the OpenAPI document.

    @routes.post("/things/<thing_id>")
    async def change(thing_id: str, body: Change, dry_run: bool = False) -> Envelope[schemas.Thing]:
        "The summary. Further paragraphs are the description."

A parameter comes from the path if the URL rule names it, from the body (a `Body` or `Bytes`)
if it is called `body`, and from a header if it is annotated with `Header`. Any other parameter is a
query parameter, named in camelCase. A request with a query parameter that the handler does not name
is refused. The return type is `Envelope`, `Bare`, `EventStream`, `Download` or `CsvFile`, or a
union of them.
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
from quart import Blueprint, Response, g, request

from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.i18n import Text
from sayso.web import schemas
from sayso.web.http import Body, Bytes, validate

PLACEHOLDER = re.compile(r"<(?:(?P<converter>\w+)(?:\((?P<options>.*?)\))?:)?(?P<name>\w+)>")
ANY_CASE = BeforeValidator(lambda v: v.strip().lower() if isinstance(v, str) else v)


@dataclass(frozen=True)
class Header:
    """Marks a handler's parameter as a request header, inside `Annotated`."""

    name: str


class Handler:
    """Wraps a route function: reads its signature, and builds its arguments from each request."""

    def __init__(self, function: Callable[..., Awaitable[Response]], path: str) -> None:
        signature = inspect.signature(function)
        in_path = {found["name"] for found in PLACEHOLDER.finditer(path)}
        self.function, self.result = function, signature.return_annotation
        self.body: type[Body | Bytes] | None = None
        self.headers: set[str] = set()
        self._names: dict[str, str] = {}  # Maps each parameter to its name in a request.
        fields: dict[str, Any] = {}
        for name, parameter in signature.parameters.items():
            kind, default = parameter.annotation, parameter.default
            if name == "body":
                self.body = kind
            elif name not in in_path:
                header = next((m.name for m in get_args(kind) if isinstance(m, Header)), None)
                if header:
                    self.headers.add(header)
                self._names[name] = header or to_camel(name)
                named = Annotated[kind, Field(alias=self._names[name])]  # type: ignore[valid-type]
                fields[name] = (named, ... if default is parameter.empty else default)
        config = ConfigDict(defer_build=True)
        self.parameters = create_model(function.__name__, __config__=config, **fields)

    async def __call__(self, **arguments: object) -> Response:
        given = {}
        for name in self._names.values():
            source = request.headers if name in self.headers else request.args
            if (value := source.get(name, "")).strip():  # A blank value counts as absent.
                given[name] = value
        if self._names:
            _check_query(request.query_string)
            arguments |= dict(validate(self.parameters, given))
        if self.body:
            arguments["body"] = await self.body.from_request()
        return await self.function(**arguments)

    def refuse_unused_query(self) -> None:
        """Raise `Invalid` for a query parameter that would be ignored: unknown, or repeated."""
        known = [name for name in self._names.values() if name not in self.headers]
        for name, values in request.args.lists():
            if name not in known:
                raise Invalid(
                    Text(
                        "There is no query parameter {name}. This route takes: {known}.",
                        name=repr(name[:100]),
                        known=", ".join(known) or "none",
                    ),
                    field=name[:100],
                )
            if len(values) > 1:
                raise Invalid(Text("Give {name} only once.", name=name), field=name)


class Routes(Blueprint):
    """A blueprint whose routes appear in `/openapi.json`, with its name as their tag.

    Turn off `strict` for someone else's protocol, whose clients add query parameters of their own.
    """

    def __init__(
        self,
        name: str,
        prefix: str = "",
        error: type[BaseModel] = schemas.Error,
        *,
        strict: bool = True,
    ) -> None:
        super().__init__(name, __name__, url_prefix=prefix or None)
        self.error, self._strict = error, strict
        self.handlers: dict[str, Handler] = {}  # By endpoint name.

    def route(self, rule: str, **options: Any) -> Callable[[Any], Any]:
        def add(function: Callable[..., Awaitable[Response]]) -> object:
            handler = Handler(function, (self.url_prefix or "") + rule)

            @wraps(function)
            async def view(**arguments: object) -> Response:
                # Routes without a caller are for probes and webhooks, whose senders choose the URL.
                if self._strict and request.query_string and "caller" in g:
                    handler.refuse_unused_query()
                return await handler(**arguments)

            self.handlers[function.__name__] = handler
            self.add_url_rule(rule, view_func=view, **options)
            return function

        return add


def _check_query(query: bytes) -> None:
    """Reject a query that is not UTF-8, which would otherwise reach the route percent-encoded."""
    try:
        unquote_to_bytes(query).decode()
    except UnicodeDecodeError:
        raise Invalid("The query is not UTF-8. Check your terminal's encoding.") from None
