"""JSON Schemas, as for an agent's output. The library is imported only when there is one.

How large JSON is, in the ways that its length does not tell.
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


def conforming(reply: str, schema: Json) -> str:
    """The reply's JSON, without a code fence around it. Raises `ValueError` with its fault."""
    import jsonschema
    import referencing.exceptions

    fenced = re.fullmatch(r"```\w*\n(.*)```", reply.strip(), re.DOTALL)
    text = (fenced[1] if fenced else reply).strip()
    validator = validator_of(schema, jsonschema.validators.validator_for(schema))
    try:
        fault = jsonschema.exceptions.best_match(validator.iter_errors(orjson.loads(text)))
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
    if fault:
        raise ValueError(f"at {fault.json_path}, {fault.message[:300]}")
    return text


def validator_of(schema: Json, draft: Any) -> Any:
    """Its patterns are matched in bounded time. It raises `re.error` for one that cannot be."""
    import jsonschema
    import referencing

    def pattern(_: object, expression: str, value: object, __: object) -> Iterator[Exception]:
        if isinstance(value, str) and not _matches(expression, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {expression!r}")

    def patterned(validator: Any, patterns: Json, value: Any, _: object) -> Iterator[Exception]:
        for expression, name in _named(patterns, value):
            yield from validator.descend(value[name], patterns[expression], path=name)

    def additional(validator: Any, rule: object, value: object, around: Json) -> Any:
        named = {name: True for _, name in _named(around.get("patternProperties", {}), value)}
        known = {"properties": around.get("properties", {}) | named}
        return draft.VALIDATORS["additionalProperties"](validator, rule, value, known)

    own = {"pattern": pattern, "patternProperties": patterned, "additionalProperties": additional}
    bounded = jsonschema.validators.extend(draft, own)  # type: ignore[no-untyped-call]
    # A `$ref` to a root that names its draft would lead back to the library's own keywords.
    unnamed = {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
    # With a registry of our own, the library fetches no `$ref` from the network.
    return bounded(unnamed, registry=referencing.Registry())


def _named(patterns: Json, value: object) -> list[tuple[str, str]]:
    """Each pattern, with each of an object's keys that it matches."""
    names = value if isinstance(value, dict) else ()
    return [(one, name) for one in patterns for name in names if _matches(one, name)]


def _matches(expression: str, text: str) -> bool:
    """pydantic's engine takes linear time, where `re` could stall the gateway for hours."""
    import regex

    with contextlib.suppress(SchemaError):  # It knows no lookaround and no back-reference.
        return SchemaValidator(core_schema.str_schema(pattern=expression)).isinstance_python(text)
    try:
        return bool(regex.search(expression, text, timeout=MATCH_SECONDS))
    except (regex.error, TimeoutError):
        raise re.error(repr(expression[:200])) from None


def holds_over(data: bytes, values: int) -> bool:
    """Without parsing it: outside the strings, each value follows a comma or a bracket."""
    if len(data) <= values:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside = b"".join(unescaped.split(b'"', 4 * values)[::2])  # A key and a text have four.
    return sum(map(outside.count, b",[{")) > values


def deeper_than(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(deeper_than(item, levels - 1) for item in items)
