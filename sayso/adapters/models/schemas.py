"""Adapts JSON Schemas to what providers accept. Arguments are still validated by the original."""

from collections.abc import Iterator
from typing import Any

from sayso.runtime.core.values import Json

_CHOICES = ("anyOf", "oneOf", "allOf")
_TYPES = ("string", "integer", "number", "boolean", "array", "object")
_BY_NAME = ("properties", "$defs", "definitions")
# These are dropped to save tokens, because models follow them without being told.
_IMPLIED = (("additionalProperties", False), ("minLength", 1))
_MAX_DEPTH = 8
_MAX_REFERENCES = 200  # Mutually recursive references would otherwise expand exponentially.


def for_tool(schema: Json) -> Json:
    """Make the schema an object with properties and no alternatives, as providers require."""
    schema = _strip(schema)
    top = _resolve_ref(schema, schema)
    properties = dict(_as_dict(top.get("properties")))
    required = _strings(top.get("required"))
    for keyword in _CHOICES:
        for branch in _branches(top, keyword):
            branch = _resolve_ref(branch, schema)
            for name, value in _as_dict(branch.get("properties")).items():
                properties.setdefault(name, value)
            if keyword == "allOf":
                required += [
                    name for name in _strings(branch.get("required")) if name not in required
                ]
    kept = {key: value for key, value in top.items() if key not in (*_CHOICES, "enum", "not")}
    kept |= {"type": "object", "properties": properties}
    if required or "required" in kept:
        kept["required"] = required
    return kept


def simplify(schema: Json) -> Json:
    """Reduce a schema to what any server accepts: types, descriptions, properties, items, enums."""
    references = 0

    def simplify_node(node: Json, depth: int) -> Json:
        nonlocal references
        references += "$ref" in node
        node = _resolve_ref(node, schema) if references <= _MAX_REFERENCES else {}
        for keyword in _CHOICES:
            if branches := [b for b in _branches(node, keyword) if b.get("type") != "null"]:
                node = _resolve_ref(branches[0], schema) | node
        result: Json = {"type": _type(node)}
        if isinstance(node.get("description"), str):
            result["description"] = node["description"]
        choices = _strings([node["const"]] if "const" in node else node.get("enum"))
        if choices and result["type"] == "string":
            result["enum"] = choices
        below = node if depth < _MAX_DEPTH else {}
        if result["type"] == "array":
            result["items"] = simplify_node(_as_dict(below.get("items")), depth + 1)
        if result["type"] == "object" and (properties := _as_dict(below.get("properties"))):
            result["properties"] = {
                k: simplify_node(_as_dict(v), depth + 1) for k, v in properties.items()
            }
            if required := [name for name in _strings(node.get("required")) if name in properties]:
                result["required"] = required
        return result

    return simplify_node(for_tool(schema), 0)


def is_strict(schema: Json) -> bool:
    """Whether OpenAI can enforce the schema: each object requires exactly its properties."""
    return schema.get("type") == "object" and all(
        node.get("additionalProperties") is False
        and set(_strings(node.get("required"))) == set(_as_dict(node.get("properties")))
        for node in _objects(schema)
    )


def has_open_object(schema: Json) -> bool:
    """Whether any object allows keys that it does not list. Making it strict would forbid them."""
    return any(
        node.get("additionalProperties", not node.get("properties")) is not False
        or "patternProperties" in node
        for node in _objects(schema)
    )


def _strip(node: Any) -> Any:
    """Remove the keywords that schema generators add, and add the `items` that OpenAI requires."""
    if isinstance(node, list):
        return [_strip(item) for item in node]
    if not isinstance(node, dict):
        return node
    lean = {key: value for key, value in node.items() if key not in ("$schema", "title")}
    lean = {key: value for key, value in lean.items() if (key, value) not in _IMPLIED}
    for key in lean.keys() & {*_CHOICES, "items", "prefixItems", "additionalProperties"}:
        lean[key] = _strip(lean[key])
    for key in lean.keys() & _BY_NAME:
        lean[key] = {name: _strip(value) for name, value in _as_dict(lean[key]).items()}
    if "array" in (lean.get("type"), *_strings(lean.get("type"))):
        lean.setdefault("items", {})
    return lean


def _objects(node: object) -> Iterator[Json]:
    if isinstance(node, dict):
        kind = node.get("type")
        if kind == "object" or "object" in _strings(kind):
            yield node
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _objects(child)


def _resolve_ref(node: Json, root: Json) -> Json:
    """Follow a node's `$ref` into the same schema, one level deep."""
    if not isinstance(reference := node.get("$ref"), str):
        return node
    target = root
    for step in reference.split("/")[1:]:
        target = _as_dict(target.get(step))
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
    return [_as_dict(branch) for branch in branches] if isinstance(branches, list) else []


def _as_dict(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _strings(value: Any) -> list[str]:
    return [name for name in value if isinstance(name, str)] if isinstance(value, list) else []
