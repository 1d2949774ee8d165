"""The settings as a JSON Schema, for editors. `descriptions.toml` has the words for each key."""

import tomllib
from importlib.resources import files
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from sayso.config.channels import TOKEN_VARIABLES
from sayso.config.fields import DURATION, Off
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
    words = tomllib.loads((files(__package__) / "descriptions.toml").read_text("utf-8"))
    schema = Settings.model_json_schema(
        schema_generator=_ForToml, ref_template="#/definitions/{model}"
    )
    schema["definitions"] = schema.pop("$defs")
    for table in (schema, *schema["definitions"].values()):
        name = table.pop("title")
        table.pop("description", None)
        table["additionalProperties"] = False
        for key, value in table["properties"].items():
            table["properties"][key] = _key(value, words.get(name, {}).get(key))
    _loosen_channels(schema["definitions"]["ChannelSettings"])
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",  # The one that TOML editors know.
        "description": "Sayso's settings, as `sayso schema` prints them.",
        **schema,
    }


def _loosen_channels(table: dict[str, Any]) -> None:
    """A table's name may stand for its type, and a type from another package has its own keys."""
    del table["required"], table["additionalProperties"]
    table["if"] = {"properties": {"type": {"enum": list(TOKEN_VARIABLES)}}}
    table["then"] = {"propertyNames": {"enum": list(table["properties"])}}


def _key(value: dict[str, Any], description: str | None) -> dict[str, Any]:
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
