"""Validates JSON against a JSON Schema, and checks its size, in bounded time.

Schemas come from users and from MCP servers, so they are not trusted. `jsonschema` is imported only
when a schema is used, which keeps it out of the start-up time.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import orjson
from pydantic_core import SchemaError, SchemaValidator, core_schema

from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.values import Json

MAX_SCHEMA_BYTES = 50_000
MATCH_SECONDS = 0.1


def check_schema(schema: Json) -> None:
    """Raise `Invalid` unless this is a usable `outputSchema` for an agent."""
    import jsonschema

    try:
        if len(orjson.dumps(schema)) > MAX_SCHEMA_BYTES:
            raise Invalid(
                Text("outputSchema is over {limit} bytes.", limit=f"{MAX_SCHEMA_BYTES:,}")
            )
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise Invalid(
            Text("outputSchema is not a JSON Schema: {error}.", error=error.message[:200])
        ) from None
    except (RecursionError, OverflowError, TypeError, AttributeError, ValueError):
        raise Invalid("outputSchema is nested too deeply, or holds an unusable value.") from None


def extract_valid_json(reply: str, schema: Json) -> str:
    """Return the JSON in a model's reply, without any code fence around it.

    Raises `ValueError` if the reply does not match the schema, and `Invalid` if the schema is
    unusable.
    """
    import jsonschema
    import referencing.exceptions

    fenced = re.fullmatch(r"```\w*\n(.*)```", reply.strip(), re.DOTALL)
    text = (fenced[1] if fenced else reply).strip()
    validator = bounded_validator(schema, jsonschema.validators.validator_for(schema))
    try:
        violation = jsonschema.exceptions.best_match(validator.iter_errors(orjson.loads(text)))
    except (referencing.exceptions.Unresolvable, RecursionError):
        raise Invalid(
            "The agent's outputSchema has a $ref that leads outside it, or in a circle."
        ) from None
    except re.error as error:
        raise Invalid(
            Text(
                "In the agent's outputSchema, the pattern {pattern} cannot be read, or takes too "
                "long to match.",
                pattern=error,
            )
        ) from None
    if violation:
        raise ValueError(f"at {violation.json_path}, {violation.message[:300]}")
    return text


def bounded_validator(schema: Json, draft: Any) -> Any:
    """Build a validator for this draft of JSON Schema that matches patterns in bounded time.

    The validator raises `re.error` for a pattern that is malformed or too slow.
    """
    import jsonschema
    import referencing

    def pattern(_: object, expression: str, value: object, __: object) -> Iterator[Exception]:
        if isinstance(value, str) and not _matches(expression, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {expression!r}")

    def pattern_properties(
        validator: Any, patterns: Json, value: Any, _: object
    ) -> Iterator[Exception]:
        for expression, name in _matching_keys(patterns, value):
            yield from validator.descend(value[name], patterns[expression], path=name)

    def additional_properties(validator: Any, rule: object, value: object, parent: Json) -> Any:
        named = {
            name: True for _, name in _matching_keys(parent.get("patternProperties", {}), value)
        }
        known = {"properties": parent.get("properties", {}) | named}
        return draft.VALIDATORS["additionalProperties"](validator, rule, value, known)

    keywords = {
        "pattern": pattern,
        "patternProperties": pattern_properties,
        "additionalProperties": additional_properties,
    }
    bounded = jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]
    # A `$ref` to a root with `$schema` would switch back to the library's unbounded keywords.
    without_draft = {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
    # With an empty registry, the library fetches no `$ref` from the network.
    return bounded(without_draft, registry=referencing.Registry())


def _matching_keys(patterns: Json, value: object) -> list[tuple[str, str]]:
    """Return each pair of a pattern and an object's key that the pattern matches."""
    names = value if isinstance(value, dict) else ()
    return [(pattern, name) for pattern in patterns for name in names if _matches(pattern, name)]


def _matches(expression: str, text: str) -> bool:
    """Match with pydantic's engine, which takes linear time, or else with a timeout.

    Python's `re` could block the gateway for hours on a hostile pattern.
    """
    import regex

    with contextlib.suppress(SchemaError):  # Its engine has no lookaround or backreferences.
        return SchemaValidator(core_schema.str_schema(pattern=expression)).isinstance_python(text)
    try:
        return bool(regex.search(expression, text, timeout=MATCH_SECONDS))
    except (regex.error, TimeoutError):
        raise re.error(repr(expression[:200])) from None


def has_more_values_than(data: bytes, values: int) -> bool:
    """Whether a JSON document holds more than this many values, found without parsing it.

    Outside strings, each value follows a comma or an opening bracket, so those are counted.
    """
    if len(data) <= values:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    # A key and a string value have four quotes between them, which bounds the split.
    outside = b"".join(unescaped.split(b'"', 4 * values)[::2])
    return sum(map(outside.count, b",[{")) > values


def deeper_than(value: object, levels: int) -> bool:
    """Whether lists and objects are nested more than this many levels deep."""
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(deeper_than(item, levels - 1) for item in items)
