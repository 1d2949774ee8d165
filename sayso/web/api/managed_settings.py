"""Routes with which the operator manages models, MCP servers, channels and guard rules."""

import re
from typing import Annotated, Any, Literal, cast

import orjson
from pydantic import ConfigDict, Field
from quart import current_app

from sayso.runtime.admin.stored_settings import require_operator
from sayso.runtime.core.errors import Invalid, NotFound
from sayso.runtime.core.i18n import Text, translate
from sayso.runtime.core.records import SettingKind
from sayso.runtime.core.values import Json
from sayso.runtime.ports.managed_settings import Draft, ManagedSettings, ShownEntry, TypedCall
from sayso.web.auth import authenticated
from sayso.web.etags import IfMatch
from sayso.web.http import Body, Envelope, envelope
from sayso.web.router import Routes
from sayso.web.schemas import Schema

routes = Routes("entries", "/api/v1")

_KIND = "/settings/<any(models, mcp, channels, guard):kind>"
# The keys that a form sends as text: lists with commas, and tables with one entry on each line.
_LISTS = {
    "mcp": ("tools", "tenants"),
    "channels": ("admins", "allow"),
    "guard": ("approvers", "escalate.to", "person", "agent", "channel", "chat", "tenant"),
}
_TABLES = ("headers", "parameters", "match")
_ASKER = ("person", "agent", "tenant", "chat")
_PAIR = re.compile(r"([\w.-]+) *[=:] *(.*)")
Short = Annotated[str, Field(max_length=200)]


class EntryTable(Body):
    """The keys of the entry's table, as the settings file spells them, beside these two."""

    model_config = ConfigDict(extra="allow")

    discard_secrets: bool = Field(False, description="Discard the secrets that are stored.")
    position: int | None = Field(
        None, ge=1, description="A rule's place among the console's rules. Default: the last."
    )


class CallToTry(Body):
    tool: Short
    arguments: Json | Annotated[str, Field(max_length=100_000)] = ""
    person: Short | None = None
    agent: Short | None = None
    tenant: Short | None = None
    chat: Short | None = None


class RuleTrial(Body):
    call: CallToTry
    rule: EntryTable | None = Field(None, description="A rule to try as if it had been saved.")
    name: str = Field("draft", description="That rule's name. It stands in for a rule of the name.")


class SettingsEntry(Schema):
    name: str
    source: Literal["file", "console"]
    values: dict[str, Any]
    secrets: list[str]
    version: str | None
    in_force: bool
    problem: str | None
    number: int | None
    claim_code: str | None


class TestFinding(Schema):
    status: Literal["ok", "warning", "problem"]
    text: str
    fix: str | None


class TestResult(Schema):
    ok: bool
    findings: list[TestFinding]


class TrialVerdict(Schema):
    action: Literal["allow", "ask", "deny"]
    rule: int | None
    rule_name: str | None
    explanation: list[str]


def managed() -> ManagedSettings:
    return cast(ManagedSettings, current_app.extensions["managed_settings"])


async def find_entry(kind: SettingKind, name: str) -> ShownEntry:
    for entry in await managed().entries(authenticated(), kind):
        if (entry.source, entry.name) == ("console", name):
            return entry
    raise NotFound("The console has no entry with this name.")


@routes.get(_KIND)
async def list_entries(kind: SettingKind) -> Envelope[list[SettingsEntry]]:
    """List the entries of the settings file, and then those of the console. For the operator."""
    return envelope([_view(entry) for entry in await managed().entries(authenticated(), kind)])


@routes.post(f"{_KIND}/<name>")
async def add_entry(kind: SettingKind, name: str, body: EntryTable) -> Envelope[SettingsEntry]:
    """Add an entry, and put it in force on every node. For the operator."""
    await managed().add(authenticated(), _draft(kind, name, body))
    return await _respond(kind, name)


@routes.put(f"{_KIND}/<name>")
async def replace_entry(
    kind: SettingKind, name: str, body: EntryTable, version: IfMatch = None
) -> Envelope[SettingsEntry]:
    """Replace an entry. For the operator.

    A secret that the body leaves out is kept, unless an address has changed.
    """
    await managed().replace(authenticated(), _draft(kind, name, body), version)
    return await _respond(kind, name)


@routes.delete(f"{_KIND}/<name>")
async def remove_entry(kind: SettingKind, name: str, version: IfMatch = None) -> Envelope[None]:
    """Remove an entry and its secrets. For the operator."""
    await managed().remove(authenticated(), kind, name, version)
    return envelope()


@routes.post("/settings/<any(models, mcp, channels):kind>/<name>/test")
async def test_entry(kind: SettingKind, name: str, body: EntryTable) -> Envelope[TestResult]:
    """Connect as if this entry had been saved, and save nothing. For the operator."""
    found = await managed().test(authenticated(), _draft(kind, name, body))
    findings = [{"status": f.status, "text": translate(f.text), "fix": f.fix} for f in found]
    return envelope({"ok": all(f.status != "problem" for f in found), "findings": findings})


@routes.post("/settings/models/<name>/available")
async def list_available_models(name: str, body: EntryTable) -> Envelope[list[str]]:
    """List the models at this entry's server, and save nothing. For the operator."""
    return envelope(await managed().list_models(authenticated(), _draft("models", name, body)))


@routes.post("/guard/try")
async def try_call(body: RuleTrial) -> Envelope[TrialVerdict]:
    """Judge a call by the guard's rules, without running it. For the operator."""
    require_operator(authenticated())
    asked = {key: text.strip() for key, text in body.call if key in _ASKER and text}
    arguments = _table_from("call.arguments", body.call.arguments)
    call = TypedCall(body.call.tool.strip(), arguments, **asked)
    draft = _draft("guard", body.name, body.rule) if body.rule else None
    found = await managed().try_call(authenticated(), call, draft)
    verdict = {"action": found.action, "rule": found.rule, "ruleName": found.rule_name}
    return envelope(verdict | {"explanation": found.explanation})


async def _respond(kind: SettingKind, name: str) -> Envelope[SettingsEntry]:
    response = envelope(_view(entry := await find_entry(kind, name)))
    response.set_etag(entry.version or "")
    return response


def _view(entry: ShownEntry) -> Json:
    return {
        "name": entry.name,
        "source": entry.source,
        "values": entry.values,
        "secrets": entry.secrets,
        "version": entry.version,
        "inForce": entry.in_force,
        "problem": entry.problem,
        "number": entry.number,
        "claimCode": entry.claim_code,
    }


def _draft(kind: SettingKind, name: str, body: EntryTable) -> Draft:
    """Read a body. A blank value counts as absent, and `price.input` is a key inside `price`."""
    require_operator(authenticated())
    table: Json = {}
    for key, given in (body.model_extra or {}).items():
        value = given.strip() if isinstance(given, str) else given
        if isinstance(value, str) and key in _LISTS.get(kind, ()):
            value = [item.strip() for item in re.split("[,，\n]", value) if item.strip()]
        elif isinstance(value, str) and key in _TABLES:
            value = _table_from(key, value)
        if value in (None, "", [], {}):
            continue
        outer, dot, inner = key.partition(".")
        if dot and isinstance(table.setdefault(outer, {}), dict):
            table[outer][inner] = value
        else:
            table[key] = value
    return Draft(kind, name, table, body.discard_secrets, body.position)


def _table_from(key: str, text: Json | str) -> Json:
    """Read JSON, or lines of `NAME=VALUE`. An error quotes nothing, as the text may be secret."""
    if isinstance(text, dict):
        return text
    if text.lstrip().startswith("{"):
        try:
            return cast(Json, orjson.loads(text))
        except orjson.JSONDecodeError:
            raise Invalid("This is not JSON.", field=key) from None
    table: Json = {}
    for number, line in enumerate(text.split("\n"), 1):
        pair = _PAIR.fullmatch(line.strip())
        if line.strip() and (not pair or pair[1] in table):
            why = Text("Write line {number} as NAME=VALUE, with a name of its own.", number=number)
            raise Invalid(why, field=key)
        table |= {pair[1]: pair[2]} if pair else {}
    return table
