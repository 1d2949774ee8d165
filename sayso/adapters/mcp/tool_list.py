"""Fetches and validates an MCP server's tool list. An invalid tool does not affect the others."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jsonschema
import orjson
from jsonschema.protocols import Validator
from mcp.client import Client, MCPMessage, SendNext

from sayso.runtime.core import json_checks
from sayso.runtime.core.json_checks import deeper_than
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import Json, fix_surrogates
from sayso.runtime.tools.toolbox import is_named

MAX_TOOLS, MAX_PAGES = 2000, 500
MAX_NAME, MAX_DESCRIPTION, MAX_SCHEMA_BYTES, MAX_DEPTH = 128, 2000, 100_000, 64
_DRAFTS: tuple[Any, ...] = (
    jsonschema.Draft202012Validator,
    jsonschema.Draft7Validator,
    jsonschema.Draft4Validator,
)


class UnusableTool(Exception):
    """A tool, or a whole tool list, cannot be used. The message gives the reason."""


@dataclass(frozen=True, slots=True)
class Definition:
    name: str
    description: str
    schema: Json
    validator: Validator
    read_only: bool  # This and `idempotent` are the server's own unverified hints.
    idempotent: bool
    draft: str  # The address of the JSON Schema draft that accepts the schema.

    def to_json(self) -> Json:
        return {name: getattr(self, name) for name in self.__slots__ if name != "validator"}

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        """Rebuild a definition quickly, without checking its schema again."""
        draft = jsonschema.validators.validator_for({"$schema": stored["draft"]}, _DRAFTS[0])
        return cls(**stored, validator=json_checks.bounded_validator(stored["schema"], draft))


class ToolLister:
    """SDK middleware that collects the raw tool entries.

    The SDK itself would reject the whole list if one entry were invalid.
    """

    def __init__(self) -> None:
        self._entries: list[Any] = []
        self._listing_task: object = None

    async def __call__(self, message: MCPMessage[Any], call_next: SendNext) -> Json:
        result = await call_next(message)
        if message.method != "tools/list" or not isinstance(entries := result.get("tools"), list):
            return result
        # Ignore the listings that the SDK requests for itself.
        if asyncio.current_task() is self._listing_task:
            self._entries += entries
        return result | {"tools": [_for_sdk(entry) for entry in entries if name_of(entry)]}

    async def entries(self, client: Client) -> list[Any]:
        self._entries, self._listing_task, cursor = [], asyncio.current_task(), None
        for _ in range(MAX_PAGES):
            page = await client.list_tools(cursor=cursor)
            if len(self._entries) > MAX_TOOLS:
                break
            if not (cursor := page.next_cursor):
                return self._entries
        raise UnusableTool(f"it lists over {MAX_TOOLS:,} tools, or over {MAX_PAGES} pages of them")


def name_of(entry: object) -> str:
    name = entry.get("name") if isinstance(entry, dict) else None
    return fix_surrogates(name) if isinstance(name, str) else ""


def parse_all(
    entries: list[Any], globs: Sequence[str], secrets: Secrets
) -> tuple[list[Definition], dict[str, str]]:
    """Return the usable tools that the globs select, and why each other selected tool is not."""
    definitions: dict[str, Definition] = {}
    flaws = {}
    # Sort by name, because a provider's prompt cache needs the request's prefix to be stable.
    for entry in sorted(entries, key=name_of):
        if is_named(name := name_of(entry), globs):
            try:
                definitions.setdefault(name, parse_definition(entry, secrets))
            except UnusableTool as flaw:
                flaws[name[:MAX_NAME]] = str(flaw)
    return list(definitions.values()), flaws


def parse_definition(entry: Any, secrets: Secrets) -> Definition:
    name = name_of(entry)
    if not (0 < len(name) <= MAX_NAME and name.isprintable()):
        raise UnusableTool(f"its name is not 1 to {MAX_NAME} printable characters")
    text = entry.get("description") or entry.get("title")
    about = secrets.mask(fix_surrogates(text)).strip() if isinstance(text, str) else ""
    hints = entry["annotations"] if isinstance(entry.get("annotations"), dict) else {}
    schema = _parse_schema(entry.get("inputSchema") or {})
    read_only, idempotent = (hints.get(key) is True for key in ("readOnlyHint", "idempotentHint"))
    draft, shown = _draft_of(schema), secrets.mask_json(schema)
    validator, draft_id = (
        json_checks.bounded_validator(schema, draft),
        draft.ID_OF(draft.META_SCHEMA),
    )
    return Definition(
        name, about[:MAX_DESCRIPTION], shown, validator, read_only, idempotent, draft_id
    )


def _parse_schema(given: object) -> Json:
    if deeper_than(given, MAX_DEPTH):
        raise UnusableTool(f"its schema is nested over {MAX_DEPTH} levels deep")
    if len(text := fix_surrogates(json.dumps(given, ensure_ascii=False))) > MAX_SCHEMA_BYTES:
        raise UnusableTool(f"its schema is over {MAX_SCHEMA_BYTES:,} characters")
    try:
        repaired = json.dumps(json.loads(text, object_hook=_repair_node))
        # Parsing with orjson proves that it can also serialize the schema.
        schema = orjson.loads(repaired)
    except ValueError:
        raise UnusableTool("its schema holds NaN or Infinity") from None
    if not isinstance(schema, dict) or "object" not in str(schema.get("type", "object")):
        raise UnusableTool("its schema does not describe an object")
    return schema


def _repair_node(node: Json) -> Json:
    """Remove two common mistakes: null for an omitted keyword, and `"required": true`."""
    if isinstance(node.get("required"), bool):
        del node["required"]
    return {k: v for k, v in node.items() if v is not None or k in ("default", "const")}


def _draft_of(schema: Json) -> Any:
    """Return the first JSON Schema draft that accepts the schema.

    Servers often write an older draft than the one they declare, or declare none.
    """
    faults = []
    named: Any = jsonschema.validators.validator_for(
        {"$schema": str(schema.get("$schema"))}, _DRAFTS[0]
    )
    for draft in dict.fromkeys((named, *_DRAFTS)):
        try:
            draft.check_schema(schema, format_checker=None)
        except jsonschema.SchemaError as fault:
            faults.append(f"at {fault.json_path}, {fault.message}"[:200])
        else:
            return draft
    raise UnusableTool(f"its schema is invalid: {faults[0]}")


def _for_sdk(entry: Json) -> Json:
    """Reduce an entry to what the SDK needs: the properties, some of which it sends as headers."""
    schema = entry.get("inputSchema")
    found = schema.get("properties") if isinstance(schema, dict) else None
    items = found.items() if isinstance(found, dict) else ()
    properties = {name: value for name, value in items if isinstance(value, dict)}
    return {"name": name_of(entry), "inputSchema": {"type": "object", "properties": properties}}
