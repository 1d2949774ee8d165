"""JSON Schemas as providers take them. Arguments are still checked against the original."""

from collections.abc import Iterator
from typing import Any

from sayso.runtime.core.values import Json

_CHOICES = ("anyOf", "oneOf", "allOf")
_TYPES = ("string", "integer", "number", "boolean", "array", "object")
_BY_NAME = ("properties", "$defs", "definitions")
# Models keep to these untold, and every request would pay for them.
_OBVIOUS = (("additionalProperties", False), ("minLength", 1))
_MAX_DEPTH = 8
_MAX_REFERENCES = 200  # References that refer to each other would otherwise multiply.


def for_tool(schema: Json) -> Json:
    """Every provider wants an object at the top, with properties and without alternatives."""
    schema = _lean(schema)
    top = _resolved(schema, schema)
    properties = dict(_table(top.get("properties")))
    required = _names(top.get("required"))
    for keyword in _CHOICES:
        for branch in _branches(top, keyword):
            branch = _resolved(branch, schema)
            for name, value in _table(branch.get("properties")).items():
                properties.setdefault(name, value)
            if keyword == "allOf":
                required += [
                    name for name in _names(branch.get("required")) if name not in required
                ]
    kept = {key: value for key, value in top.items() if key not in (*_CHOICES, "enum", "not")}
    kept |= {"type": "object", "properties": properties}
    if required or "required" in kept:
        kept["required"] = required
    return kept


def plain(schema: Json) -> Json:
    """Only types, descriptions, properties, items and choices of text: what any server takes."""
    references = 0

    def simple(node: Json, depth: int) -> Json:
        nonlocal references
        references += "$ref" in node
        node = _resolved(node, schema) if references <= _MAX_REFERENCES else {}
        for keyword in _CHOICES:
            if branches := [b for b in _branches(node, keyword) if b.get("type") != "null"]:
                node = _resolved(branches[0], schema) | node
        result: Json = {"type": _type(node)}
        if isinstance(node.get("description"), str):
            result["description"] = node["description"]
        choices = _names([node["const"]] if "const" in node else node.get("enum"))
        if choices and result["type"] == "string":
            result["enum"] = choices
        below = node if depth < _MAX_DEPTH else {}
        if result["type"] == "array":
            result["items"] = simple(_table(below.get("items")), depth + 1)
        if result["type"] == "object" and (properties := _table(below.get("properties"))):
            result["properties"] = {k: simple(_table(v), depth + 1) for k, v in properties.items()}
            if required := [name for name in _names(node.get("required")) if name in properties]:
                result["required"] = required
        return result

    return simple(for_tool(schema), 0)


def is_strict(schema: Json) -> bool:
    """OpenAI enforces a schema only if each object requires all its properties, and no more."""
    return schema.get("type") == "object" and all(
        node.get("additionalProperties") is False
        and set(_names(node.get("required"))) == set(_table(node.get("properties")))
        for node in _objects(schema)
    )


def has_open_object(schema: Json) -> bool:
    """Whether it wants keys that it does not name. Closing such an object would leave it empty."""
    return any(
        node.get("additionalProperties", not node.get("properties")) is not False
        or "patternProperties" in node
        for node in _objects(schema)
    )


def _lean(node: Any) -> Any:
    """Without what generators add, and with the `items` that OpenAI insists on."""
    if isinstance(node, list):
        return [_lean(item) for item in node]
    if not isinstance(node, dict):
        return node
    lean = {key: value for key, value in node.items() if key not in ("$schema", "title")}
    lean = {key: value for key, value in lean.items() if (key, value) not in _OBVIOUS}
    for key in lean.keys() & {*_CHOICES, "items", "prefixItems", "additionalProperties"}:
        lean[key] = _lean(lean[key])
    for key in lean.keys() & _BY_NAME:
        lean[key] = {name: _lean(value) for name, value in _table(lean[key]).items()}
    if "array" in (lean.get("type"), *_names(lean.get("type"))):
        lean.setdefault("items", {})
    return lean


def _objects(node: object) -> Iterator[Json]:
    if isinstance(node, dict):
        kind = node.get("type")
        if kind == "object" or "object" in _names(kind):
            yield node
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _objects(child)


def _resolved(node: Json, root: Json) -> Json:
    """With a reference into the same schema followed, once."""
    if not isinstance(reference := node.get("$ref"), str):
        return node
    target = root
    for step in reference.split("/")[1:]:
        target = _table(target.get(step))
    return {key: value for key, value in (target | node).items() if key != "$ref"}


def _type(node: Json) -> str:
    stated = node.get("type")
    for kind in stated if isinstance(stated, list) else [stated]:
        if kind in _TYPES:
            return str(kind)
    if "properties" in node:
        return "object"
    return "array" if "items" in node else "string"


def _branches(node: Json, keyword: str) -> list[Json]:
    branches = node.get(keyword)
    return [_table(branch) for branch in branches] if isinstance(branches, list) else []


def _table(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _names(value: Any) -> list[str]:
    return [name for name in value if isinstance(name, str)] if isinstance(value, list) else []
