"""Generates the OpenAPI document from the signatures of the app's routes."""

import inspect
from collections.abc import Iterator
from importlib.metadata import version
from typing import Annotated, Any, get_args, get_origin

from pydantic import TypeAdapter
from pydantic.alias_generators import to_camel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema
from quart import Quart

from sayso.runtime.admin import tokens
from sayso.runtime.core.values import Json
from sayso.web import auth, event_schemas, tickets, uploads
from sayso.web.csv_files import CsvFile
from sayso.web.http import PICTURES, Bare, Bytes, Download, Envelope, EventStream
from sayso.web.router import PLACEHOLDER, Handler, Routes

_BINARY = {"type": "string", "format": "binary"}
_OCTETS = "application/octet-stream"
_TEXT = {"type": "string"}
_TENANT = {
    "name": "X-Tenant",
    "in": "header",
    "description": "The tenant to act in. Only the admin token may name another than its own.",
    "schema": {"type": "string", "pattern": f"^{tokens.NAME.pattern}$"},
}


class _SchemaGenerator(GenerateJsonSchema):
    """Generates JSON schemas without field titles and without `null` defaults."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        # A default of None only means that the field is optional.
        if schema.get("default") is None:
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)


class _Schemas:
    """Generates schemas, and collects the named models that they refer to."""

    def __init__(self) -> None:
        self.named: Json = {}

    def of(self, kind: Any, *, inline: bool = False) -> Json:
        """Return a type's schema. With `inline`, a model is expanded instead of referenced."""
        found, named = TypeAdapter.json_schemas(
            [(0, "validation", TypeAdapter(kind))],
            ref_template="#/components/schemas/{model}",
            schema_generator=_SchemaGenerator,
        )
        definitions, schema = named.get("$defs", {}), found[0, "validation"]
        if inline:
            schema = definitions.pop(schema["$ref"].rpartition("/")[2])
        for name, definition in definitions.items():
            if self.named.setdefault(name, definition) != definition:
                raise TypeError(f"Two models of the API are named {name}.")
        return schema


def document(app: Quart) -> Json:
    schemas = _Schemas()
    paths: dict[str, Json] = {}
    for rule in app.url_map.iter_rules():
        blueprint, _, name = rule.endpoint.partition(".")
        if not isinstance(routes := app.blueprints.get(blueprint), Routes):
            continue
        handler = routes.handlers[name]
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
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "ticket": {"type": "apiKey", "in": "query", "name": tickets.PARAMETER},
            },
        },
    }


def _paths(rule: str) -> Iterator[tuple[str, str, list[Json]]]:
    """Yield a URL rule's OpenAPI path, its `any(...)` choice and its path parameters.

    A rule with `any(...)` yields one path for each choice.
    """
    parameters: list[Json] = []
    for found in PLACEHOLDER.finditer(rule):
        name, options = to_camel(found["name"]), found["options"] or ""
        if found["converter"] == "any":
            for choice in options.split(", "):
                for path, _, later in _paths(rule.replace(found[0], choice)):
                    yield path, choice, parameters + later
            return
        schema: Json = {"type": "string", "minLength": 1}
        if found["converter"] == "int":
            schema = {"type": "integer", "minimum": 0}
            schema |= {"maximum": int(options.removeprefix("max="))} if options else {}
        parameters.append({"name": name, "in": "path", "required": True, "schema": schema})
        rule = rule.replace(found[0], f"{{{name}}}")
    yield rule, "", parameters


def _operation(handler: Handler, routes: Routes, schemas: _Schemas, in_path: list[Json]) -> Json:
    summary, _, description = (inspect.getdoc(handler.function) or "").partition("\n\n")
    given, parameters = schemas.of(handler.parameters, inline=True), list(in_path)
    for name, schema in given["properties"].items():
        place = "header" if name in handler.headers else "query"
        parameter = {"name": name, "in": place, "required": name in given.get("required", ())}
        if "anyOf" in schema:  # A query parameter or a header cannot be null.
            schema |= schema.pop("anyOf")[0]
        if "description" in schema:
            parameter["description"] = schema.pop("description")
        parameters.append(parameter | {"schema": schema})
    error = {"application/json": {"schema": schemas.of(routes.error)}}
    operation: Json = {"tags": [routes.name], "summary": summary, "parameters": parameters}
    operation["responses"] = {
        "200": {"description": "Done.", "content": _response_content(handler.result, schemas)},
        "4XX": {"description": "Refused. The message names the cause.", "content": error},
        "5XX": {"description": "It cannot be done just now.", "content": error},
    }
    if description:
        operation["description"] = description
    if handler.function in auth.with_ticket:
        operation["security"] = [{"bearer": []}, {"ticket": []}]
    if handler.function in auth.public:
        operation["security"] = []
    else:
        parameters.append({"$ref": "#/components/parameters/tenant"})
    if handler.body:
        operation["requestBody"] = _request_body(handler.body, schemas)
    return operation


def _request_body(kind: Any, schemas: _Schemas) -> Json:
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


def _response_content(result: Any, schemas: _Schemas) -> Json:
    """Describe a handler's return type by media type. A plain `Response` gives an empty dict."""
    content: Json = {}
    is_union = get_origin(result) not in (None, Envelope, Bare, Annotated)
    for option in get_args(result) if is_union else (result,):
        if get_origin(option) is Envelope:
            data = schemas.of(*get_args(option))
            fields = {"code": {"const": 200}, "msg": _TEXT, "data": data}
            schema = {"type": "object", "properties": fields, "required": list(fields)}
            content["application/json"] = {"schema": schema}
        elif get_origin(option) is Bare:
            [kind] = get_args(option)
            content["text/plain" if kind is str else "application/json"] = {
                "schema": schemas.of(kind)
            }
        elif option is Download:
            content |= {kind: {"schema": _BINARY} for kind in (_OCTETS, *sorted(PICTURES))}
        elif option is CsvFile:
            content["text/csv"] = {"schema": _TEXT}
        elif option is EventStream:
            content["text/event-stream"] = {"schema": _event(schemas)}
        # A stream of other events, annotated with their description.
        elif get_origin(option) is Annotated:
            event = {"description": get_args(option)[1], "properties": {"data": _TEXT}}
            content["text/event-stream"] = {"schema": {"type": "object"} | event}
    return content


def _event(schemas: _Schemas) -> Json:
    """Describe one event of a stream. Its `data` is JSON text, whose schema depends on its type."""

    def kind(name: str, data: Any) -> Json:
        text = _TEXT | {"contentMediaType": "application/json", "contentSchema": schemas.of(data)}
        fields = {"id": _TEXT, "event": {"const": name}, "data": text}
        return {"type": "object", "properties": fields, "required": ["event", "data"]}

    if "Event" not in schemas.named:
        schemas.named["Event"] = {
            "description": "One server-sent event. Only an event that is stored has an `id`.",
            "oneOf": [kind(name, data) for name, data in event_schemas.DATA.items()],
        }
    return {"$ref": "#/components/schemas/Event"}
