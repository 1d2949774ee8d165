"""Console pages for the guard's rules, and the forms for a model, a server, a channel or a rule."""

import tomllib
from functools import cache
from pathlib import Path

import orjson

from sayso.runtime.admin.stored_settings import require_operator
from sayso.runtime.core.errors import NotFound
from sayso.runtime.core.records import SettingKind
from sayso.runtime.core.values import OPERATOR, Json
from sayso.runtime.people import access
from sayso.runtime.ports.managed_settings import ShownEntry
from sayso.web.api.managed_settings import find_entry, managed
from sayso.web.auth import authenticated
from sayso.web.console.pages import page
from sayso.web.http import engine


@cache
def model_presets() -> list[Json]:
    file = Path(__file__).with_name("model_presets.toml")
    return list(tomllib.loads(file.read_text("utf-8"))["preset"])


async def console_entries(kind: SettingKind) -> dict[str, ShownEntry]:
    """Return the entries that were set in the console, by name. Only the operator gets any."""
    found = await managed().entries(OPERATOR, kind) if authenticated() == OPERATOR else []
    return {entry.name: entry for entry in found if entry.source == "console"}


@page("/rules")
async def rules() -> Json:
    found = await managed().entries(authenticated(), "guard")
    return {"rules": found, "tools": list(engine().config.tools), "as_text": _as_text}


@page("/rules/edit")
async def edit_rule(name: str = "") -> Json:
    others = [other for other in await console_entries("guard") if other != name]
    return await _form("guard", name) | {"others": others, "tools": list(engine().config.tools)}


@page("/models/edit")
async def edit_model(name: str = "") -> Json:
    return await _form("models", name) | {
        "presets": model_presets(),
        "others": [other for other in engine().config.models.by_name if other != name],
        "is_first": managed().lacks_model and not name,
    }


@page("/connections/server")
async def edit_server(name: str = "") -> Json:
    return await _form("mcp", name)


@page("/connections/channel")
async def edit_channel(name: str = "", type: str = "") -> Json:
    form, types = await _form("channels", name), managed().channel_types()
    chosen = form["values"].get("type") or type or next(iter(types))
    if chosen not in types:
        raise NotFound("There is no such type of channel.")
    agents = await engine().read(lambda tx: access.usable_agents(tx, OPERATOR, enabled=True))
    own = [(str(agent.id), agent.name) for agent in agents if agent.tenant == OPERATOR.tenant]
    guide = managed().setup_guide(chosen)
    return form | {"types": types, "type": chosen, "agents": own, "guide": guide}


async def _form(kind: SettingKind, name: str) -> Json:
    """Return what every form shows. Without a name, it is the form for a new entry."""
    require_operator(authenticated())
    entry = await find_entry(kind, name) if name else ShownEntry("", "console")
    return {"kind": kind, "entry": entry, "values": entry.values, "as_text": _as_text}


def _as_text(value: object) -> str:
    """Write a value as a form's field has it, so that the API reads the same value back."""
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if not isinstance(value, dict):
        return "" if value is None else str(value)
    lines = [f"{name}={text}" for name, text in value.items()]
    is_plain = all(isinstance(text, str) and text == text.strip() for text in value.values())
    if is_plain and all(map(str.isidentifier, value)) and all(map(str.isprintable, lines)):
        return "\n".join(lines)
    return orjson.dumps(value, option=orjson.OPT_INDENT_2).decode()
