"""The settings as a JSON Schema, for editors.

The descriptions come from `descriptions.toml`, and from the specs of the built-in channels and
providers.
"""

import tomllib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from sayso.config import registry
from sayso.config.fields import DURATION, Off, Table
from sayso.config.schema import Settings

_VARIABLE = {"type": "string", "pattern": r"\$\{\w+\}"}


class _ForToml(GenerateJsonSchema):
    def nullable_schema(self, schema: Any) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])  # TOML has no null: the key is left out.

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        value = super().function_before_schema(schema)
        if schema["function"]["function"] is Off.func:
            return {"anyOf": [value, {"enum": ["off", False]}]}
        return value

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    descriptions = tomllib.loads((files(__package__) / "descriptions.toml").read_text("utf-8"))
    schema = _generate(Settings)
    definitions = schema["definitions"] = schema.pop("$defs")
    _add_channels(definitions)
    _add_providers(definitions)
    for table in (schema, *definitions.values()):
        name = table.pop("title")
        table.pop("description", None)
        if "if" not in table:  # The channel table allows other keys for a plug-in's type.
            table["additionalProperties"] = False
        for key, value in table["properties"].items():
            description = value.pop("description", None) or descriptions.get(name, {}).get(key)
            table["properties"][key] = _describe_key(value, description)
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",  # The draft that TOML editors know.
        "description": "Sayso's settings, as `sayso schema` prints them.",
        **schema,
    }


def _generate(table: type[Table]) -> dict[str, Any]:
    return table.model_json_schema(schema_generator=_ForToml, ref_template="#/definitions/{model}")


def _add_channels(definitions: dict[str, Any]) -> None:
    specs, table = registry.built_in_channels(), definitions["ChannelSettings"]
    _add_options(definitions, table, {name: spec.options for name, spec in specs.items()})
    table["properties"]["type"]["description"] = (
        f"{', '.join(specs)}, or a type from another package. Default: the table's name."
    )
    del table["required"]  # The table's name may stand for its type.
    table["if"] = {"properties": {"type": {"enum": list(specs)}}}
    table["then"] = {"propertyNames": {"enum": list(table["properties"])}}


def _add_providers(definitions: dict[str, Any]) -> None:
    providers, table = registry.providers(), definitions["ModelSettings"]
    _add_options(definitions, table, {name: spec.options for name, spec in providers.items()})
    table["properties"]["provider"] |= {
        "enum": list(providers),
        "default": registry.default_provider().name,
        "description": " ".join(f"`{name}` {spec.description}" for name, spec in providers.items()),
    }


def _add_options(
    definitions: dict[str, Any], table: dict[str, Any], options: Mapping[str, type[Table]]
) -> None:
    """Add the options of each type to the table that all types share."""
    uses: dict[str, dict[str, Any]] = {}  # For each key, its schema in each type that has it.
    for name, model in options.items():
        schema = _generate(model)
        definitions |= schema.get("$defs", {})
        for key, value in schema["properties"].items():
            uses.setdefault(key, {})[name] = value
    for key, by_type in uses.items():
        texts = [value.pop("description", "") for value in by_type.values()]
        first, *others = by_type.values()
        differing = [value for value in others if value != first]
        merged = {"anyOf": [first, *differing]} if differing else first
        table["properties"][key] = merged | {"description": " ".join(dict.fromkeys(texts))}


def _describe_key(value: dict[str, Any], description: str | None) -> dict[str, Any]:
    """Add a key's description and default, and allow `${NAME}` in place of a restricted value."""
    about: dict[str, Any] = {"description": description} if description else {}
    default = value.pop("default", None)
    if default is not None and not isinstance(default, dict):
        about["default"] = f"{default:g}s" if value == DURATION else default
    if "$ref" in value:
        return about | {"allOf": [value]}  # This draft ignores whatever stands beside a $ref.
    narrow = value.keys() & {"anyOf", "enum", "pattern"}
    if not narrow and value.get("type") not in ("integer", "number", "boolean"):
        return about | value
    return about | {"anyOf": [*value.get("anyOf", [value]), _VARIABLE]}
