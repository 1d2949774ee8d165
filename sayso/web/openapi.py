"""The OpenAPI document, read off the signatures of the routes that an app serves."""

import inspect
from collections.abc import Iterator
from importlib.metadata import version
from typing import Annotated, Any, cast, get_args, get_origin

from pydantic import TypeAdapter
from pydantic.alias_generators import to_camel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema
from quart import Quart

from sayso.runtime.admin import tokens
from sayso.runtime.core.records import EventType
from sayso.runtime.core.values import Json
from sayso.web import auth, uploads
from sayso.web.http import PICTURES, Answer, Bare, Bytes, Download, Events
from sayso.web.router import PLACEHOLDER, Handler, Routes

_BINARY = {"type": "string", "format": "binary"}
_OCTETS = "application/octet-stream"
_TEXT = {"type": "string"}
_EVENT = {
    "type": "object",
    "description": "Each event of the stream. Its `data` is JSON with `runId` and `sessionId`.",
    "properties": {"id": _TEXT, "event": {"enum": get_args(EventType)}, "data": _TEXT},
    "required": ["event", "data"],
}
_TENANT = {
    "name": "X-Tenant",
    "in": "header",
    "description": "The tenant to act in. Only the admin token may name another than its own.",
    "schema": {"type": "string", "pattern": f"^{tokens.NAME.pattern}$"},
}


class _Plain(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        if schema.get("default") is None:  # It only says that the field may be left out.
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)


class _Schemas:
    """Gathers the models that it meets."""

    def __init__(self) -> None:
        self.named: Json = {}

    def of(self, kind: Any, *, inline: bool = False) -> Json:
        found, named = TypeAdapter.json_schemas(
            [(0, "validation", TypeAdapter(kind))],
            ref_template="#/components/schemas/{model}",
            schema_generator=_Plain,
        )
        definitions, schema = named.get("$defs", {}), found[0, "validation"]
        if inline:
            schema = definitions.pop(schema["$ref"].rpartition("/")[2])
        for name, definition in definitions.items():
            if self.named.setdefault(name, definition) != definition:
                raise TypeError(f"Two models of the API are named {name}.")
        return schema


def document(app: Quart) -> Json:
    schemas, paths = _Schemas(), cast(dict[str, Json], {})
    for rule in app.url_map.iter_rules():
        if (handler := getattr(app.view_functions[rule.endpoint], "handler", None)) is None:
            continue
        routes = cast(Routes, app.blueprints[rule.endpoint.partition(".")[0]])
        [method] = (rule.methods or set()) - {"HEAD", "OPTIONS"}
        for path, choice, in_path in _paths(rule.rule):
            operation = _operation(handler, routes, schemas, in_path)
            operation["operationId"] = to_camel(f"{choice}_{handler.function.__name__}".strip("_"))
            paths.setdefault(path, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Sayso", "version": version("sayso")},
        "paths": paths,
        "security": [{"bearer": []}],
        "components": {
            "schemas": dict(sorted(schemas.named.items())),
            "parameters": {"tenant": _TENANT},
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _paths(rule: str) -> Iterator[tuple[str, str, list[Json]]]:
    """A rule that ends in `any(...)` is a path for each choice."""
    parameters: list[Json] = []
    for found in PLACEHOLDER.finditer(rule):
        name, options = to_camel(found["name"]), found["options"] or ""
        if found["converter"] == "any":
            for choice in options.split(", "):
                yield rule.replace(found[0], choice), choice, parameters
            return
        schema: Json = {"type": "string", "minLength": 1}
        if found["converter"] == "int":
            schema = {"type": "integer", "minimum": 0}
            schema |= {"maximum": int(options.removeprefix("max="))} if options else {}
        parameters.append({"name": name, "in": "path", "required": True, "schema": schema})
        rule = rule.replace(found[0], f"{{{name}}}")
    yield rule, "", parameters


def _operation(handler: Handler, routes: Routes, schemas: _Schemas, in_path: list[Json]) -> Json:
    summary, _, more = (inspect.getdoc(handler.function) or "").partition("\n\n")
    given, parameters = schemas.of(handler.parameters, inline=True), list(in_path)
    for name, schema in given["properties"].items():
        place = "header" if name in handler.headers else "query"
        parameter = {"name": name, "in": place, "required": name in given.get("required", ())}
        if "anyOf" in schema:  # In a query or a header, nothing spells null.
            schema |= schema.pop("anyOf")[0]
        if "description" in schema:
            parameter["description"] = schema.pop("description")
        parameters.append(parameter | {"schema": schema})
    error = {"application/json": {"schema": schemas.of(routes.error)}}
    operation: Json = {"tags": [routes.name], "summary": summary, "parameters": parameters}
    operation["responses"] = {
        "200": {"description": "Done.", "content": _answers(handler.result, schemas)},
        "4XX": {"description": "Refused. The message names the cause.", "content": error},
        "5XX": {"description": "It cannot be done just now.", "content": error},
    }
    if more:
        operation["description"] = more
    if handler.function in auth.public:
        operation["security"] = []
    else:
        parameters.append({"$ref": "#/components/parameters/tenant"})
    if handler.body:
        operation["requestBody"] = _body(handler.body, schemas)
    return operation


def _body(kind: Any, schemas: _Schemas) -> Json:
    if kind is Bytes:
        return {"required": True, "content": {_OCTETS: {"schema": _BINARY}}}
    content = {"application/json": {"schema": schemas.of(kind)}}
    if issubclass(kind, uploads.WithFiles):
        form = schemas.of(kind, inline=True)
        files = {"type": "array", "items": _BINARY, "maxItems": uploads.MAX_FILES}
        form["properties"]["attachments"] = files
        content["multipart/form-data"] = {"schema": form | {"title": f"{form['title']}Form"}}
    required = any(field.is_required() for field in kind.model_fields.values())
    return {"required": required, "content": content}


def _answers(result: Any, schemas: _Schemas) -> Json:
    """Empty for a plain `Response`, which says nothing of itself."""
    content: Json = {}
    for one in (
        (result,) if get_origin(result) in (None, Answer, Bare, Annotated) else get_args(result)
    ):
        if get_origin(one) is Answer:
            data = schemas.of(*get_args(one))
            fields = {"code": {"const": 200}, "msg": _TEXT, "data": data}
            envelope = {"type": "object", "properties": fields, "required": list(fields)}
            content["application/json"] = {"schema": envelope}
        elif get_origin(one) is Bare:
            [kind] = get_args(one)
            content["text/plain" if kind is str else "application/json"] = {
                "schema": schemas.of(kind)
            }
        elif one is Download:
            content |= {kind: {"schema": _BINARY} for kind in (_OCTETS, *sorted(PICTURES))}
        elif one is Events:
            content["text/event-stream"] = {"schema": _EVENT}
        elif get_origin(one) is Annotated:  # Other events, with their description.
            event = {"description": get_args(one)[1], "properties": {"data": _TEXT}}
            content["text/event-stream"] = {"schema": {"type": "object"} | event}
    return content
