"""A server's list of tools. A flaw in one of them costs only that one."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any

import jsonschema
import orjson
from jsonschema.protocols import Validator
from mcp.client import Client, MCPMessage, SendNext

from sayso.runtime.core import json_checks
from sayso.runtime.core.json_checks import deeper_than
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import Json, well_formed

MAX_TOOLS, MAX_PAGES = 2000, 500
MAX_NAME, MAX_DESCRIPTION, MAX_SCHEMA_BYTES, MAX_DEPTH = 128, 2000, 100_000, 64
_DRAFTS: tuple[Any, ...] = (
    jsonschema.Draft202012Validator,
    jsonschema.Draft7Validator,
    jsonschema.Draft4Validator,
)


class Unusable(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Definition:
    name: str
    description: str
    schema: Json
    validator: Validator
    read_only: bool  # These two are the server's own word.
    idempotent: bool


class Lister:
    """Middleware that takes the entries as they came, since the SDK refuses all of them for one."""

    def __init__(self) -> None:
        self._entries: list[Any] = []
        self._asker: object = None

    async def __call__(self, message: MCPMessage[Any], call_next: SendNext) -> Json:
        result = await call_next(message)
        if message.method != "tools/list" or not isinstance(entries := result.get("tools"), list):
            return result
        if asyncio.current_task() is self._asker:  # Not a listing that the SDK makes for itself.
            self._entries += entries
        return result | {"tools": [_for_sdk(entry) for entry in entries if name_of(entry)]}

    async def entries(self, client: Client) -> list[Any]:
        self._entries, self._asker, cursor = [], asyncio.current_task(), None
        for _ in range(MAX_PAGES):
            page = await client.list_tools(cursor=cursor)
            if len(self._entries) > MAX_TOOLS:
                break
            if not (cursor := page.next_cursor):
                return self._entries
        raise Unusable(f"it lists over {MAX_TOOLS:,} tools, or over {MAX_PAGES} pages of them")


def name_of(entry: object) -> str:
    name = entry.get("name") if isinstance(entry, dict) else None
    return well_formed(name) if isinstance(name, str) else ""


def define(entry: Any, secrets: Secrets) -> Definition:
    name = name_of(entry)
    if not (0 < len(name) <= MAX_NAME and name.isprintable()):
        raise Unusable(f"its name is not 1 to {MAX_NAME} printable characters")
    text = entry.get("description") or entry.get("title")
    about = secrets.mask(well_formed(text)).strip() if isinstance(text, str) else ""
    hints = entry["annotations"] if isinstance(entry.get("annotations"), dict) else {}
    schema = _schema(entry.get("inputSchema") or {})
    read_only, idempotent = (hints.get(key) is True for key in ("readOnlyHint", "idempotentHint"))
    validator, shown = _validator(schema), secrets.mask_json(schema)
    return Definition(name, about[:MAX_DESCRIPTION], shown, validator, read_only, idempotent)


def _schema(given: object) -> Json:
    if deeper_than(given, MAX_DEPTH):
        raise Unusable(f"its schema is nested over {MAX_DEPTH} levels deep")
    if len(text := well_formed(json.dumps(given, ensure_ascii=False))) > MAX_SCHEMA_BYTES:
        raise Unusable(f"its schema is over {MAX_SCHEMA_BYTES:,} characters")
    try:
        repaired = json.dumps(json.loads(text, object_hook=_without_slips))
        schema = orjson.loads(repaired)  # What it reads, it can also write into a request.
    except ValueError:
        raise Unusable("its schema holds NaN or Infinity") from None
    if not isinstance(schema, dict) or "object" not in str(schema.get("type", "object")):
        raise Unusable("its schema does not describe an object")
    return schema


def _without_slips(node: Json) -> Json:
    """Servers write null for a keyword that they leave out, and "required": true on a property."""
    if isinstance(node.get("required"), bool):
        del node["required"]
    return {k: v for k, v in node.items() if v is not None or k in ("default", "const")}


def _validator(schema: Json) -> Validator:
    """Servers often write an older draft than they name, or name none."""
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
            validator: Validator = json_checks.validator_of(schema, draft)
            return validator
    raise Unusable(f"its schema is invalid: {faults[0]}")


def _for_sdk(entry: Json) -> Json:
    """The SDK reads the properties, for those that a server wants repeated in headers."""
    schema = entry.get("inputSchema")
    found = schema.get("properties") if isinstance(schema, dict) else None
    items = found.items() if isinstance(found, dict) else ()
    properties = {name: value for name, value in items if isinstance(value, dict)}
    return {"name": name_of(entry), "inputSchema": {"type": "object", "properties": properties}}
