"""Repairs a model's mistakes in a call's tool name and arguments, where the intent is unambiguous.

This happens before the guard judges the call, so a card shows exactly what will run. Anything that
cannot be repaired is left unchanged, and the tool then tells the model what is wrong.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import orjson

from sayso.runtime.core.json_checks import deeper_than
from sayso.runtime.core.values import Json, ToolCall
from sayso.runtime.ports.tool import ToolSpec

MAX_DEPTH = 12  # The limit on nesting in values, and on references within a schema.
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_CONSTANTS = {"true": "true", "false": "false", "none": "null", "null": "null"}
_WRAPPERS = ("arguments", "parameters", "args", "input")


def repair_call(call: ToolCall, specs: Mapping[str, ToolSpec]) -> ToolCall:
    if (spec := specs.get(tool_name(call.tool, specs))) is None:
        return call
    schema, arguments = spec.parameters, call.arguments
    if len(arguments) == 1 and not schema.get("additionalProperties"):
        [(key, inner)] = arguments.items()
        declared = schema.get("properties") or ()
        if key in _WRAPPERS and declared and key not in declared and isinstance(inner, dict):
            arguments = inner
    return replace(call, tool=spec.name, arguments=_Repairer(schema).repair(arguments, schema))


def tool_name(written: str, known: Collection[str]) -> str:
    """Return the known tool that the model must have meant, or else the name as it was written."""
    if written in known:
        return written
    name = written.partition("<|")[0].strip().removesuffix("()")  # gpt-oss adds a channel token.
    name = re.sub(r"^(functions?|tools?|default_api)[.:/]|:\d+$", "", name)
    by_own_name = [tool for tool in known if "__" in tool and tool.partition("__")[2] == name]
    return _unique_near_match(name, known) or (by_own_name[0] if len(by_own_name) == 1 else written)


def _unique_near_match(written: str, known: Collection[str]) -> str | None:
    """Return the known name that differs only in case and separators, if there is exactly one."""
    if written in known:
        return written
    alike = [name for name in known if _letters(name) == _letters(written)]
    return alike[0] if len(alike) == 1 else None


def _letters(name: str) -> str:
    return re.sub(r"[-_. ]", "", name.casefold())


class _Repairer:
    """Converts values to the types and spellings that a JSON Schema asks for."""

    def __init__(self, root: Json) -> None:
        self._root = root

    def repair(self, value: Any, schema: object, depth: int = 0) -> Any:
        choices = self._choices(schema)
        if choices is None or depth > MAX_DEPTH:
            return value
        if not (matching := _of_matching_type(value, choices)):
            conversions = [
                converted
                for converted in _conversions(value)
                if _of_matching_type(converted, choices)
            ]
            if not conversions:
                return value
            matching = _of_matching_type(value := conversions[0], choices)
        if len(matching) > 1:
            return value
        [schema] = matching
        if isinstance(value, dict):
            return self._repair_object(value, schema, depth + 1)
        if isinstance(value, list):
            return [self.repair(item, schema.get("items"), depth + 1) for item in value]
        if isinstance(value, str) and isinstance(names := schema.get("enum"), list):
            alike = [n for n in names if isinstance(n, str) and n.casefold() == value.casefold()]
            return alike[0] if len(alike) == 1 else value
        return value

    def _repair_object(self, value: Json, schema: Json, depth: int) -> Json:
        if not isinstance(properties := schema.get("properties"), dict):
            return value
        open_ended = schema.get("additionalProperties") or schema.get("patternProperties")
        result: Json = {}
        for key, item in value.items():
            name = None if open_ended else _unique_near_match(key, properties)
            name = key if name is None or name in value or name in result else name
            choices = self._choices(properties.get(name))
            unset = item is None and choices is not None and not _of_matching_type(None, choices)
            # Drop a null that means "not given".
            if not unset or name in schema.get("required", ()):
                result[name] = self.repair(item, properties.get(name), depth)
        return result

    def _choices(self, schema: object, depth: int = 0) -> list[Json] | None:
        """Return the schema's alternatives, each with one `type`. None if it may allow any type."""
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return None
        if isinstance(reference := schema.get("$ref"), str):
            target: Any = self._root if reference.startswith("#") else None
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            return self._choices(target, depth + 1)
        if types := _types(schema):
            return [schema | {"type": kind} for kind in types]
        if isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
            return self._choices(parts[0], depth + 1)
        alternatives = schema.get("anyOf") or schema.get("oneOf")
        if not isinstance(alternatives, list):
            return None
        choices: list[Json] = []
        for alternative in alternatives:
            if (found := self._choices(alternative, depth + 4)) is None:
                return None
            choices += found
        return choices


def _types(schema: Json) -> list[Any]:
    types = schema.get("type")
    if not types and isinstance(values := schema.get("enum"), list):
        types = list(dict.fromkeys(_TYPES[type(value)] for value in values))
    if not isinstance(types, list):
        types = [types] if types else []
    return [*types, "null"] if types and schema.get("nullable") else types


def _of_matching_type(value: object, choices: list[Json]) -> list[Json]:
    kind = _TYPES[type(value)]
    return [c for c in choices if c["type"] == kind or (c["type"], kind) == ("number", "integer")]


def _conversions(value: object) -> list[object]:
    """Return what a value of the wrong type may have been meant as, the most likely first."""
    if isinstance(value, str):
        text = value.strip()
        try:
            parsed = orjson.loads(_CONSTANTS.get(text.lower(), text))
        except orjson.JSONDecodeError:
            # With a separator or a bracket, it is unclear whether this is one item or several.
            return [] if not text or re.search(r"[,;，；、\[\n]", text) else [[value]]
        if isinstance(parsed, float) and text.lstrip("-").isdigit():
            return []  # An integer that is too long to parse without losing digits.
        if isinstance(parsed, list | dict):
            return [] if deeper_than(parsed, MAX_DEPTH) else [parsed]
        whole = _conversions(parsed) if isinstance(parsed, float) else []
        return [parsed] if parsed is None else [parsed, *whole, [value]]
    if isinstance(value, float):
        return [int(value)] if value.is_integer() and abs(value) < 2**53 else []
    if isinstance(value, int) and not isinstance(value, bool):
        return [str(value), [value]]
    return [[value]] if isinstance(value, dict) else []
