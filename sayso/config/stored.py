"""Combines the settings file with the entries that the operator has stored through the console.

An entry is one table of the settings. It never passes through the loader, so no variable is
expanded in it, and no key from the environment is added to it. The file always wins: it is valid
by itself, and an entry that does not fit it is reported and left out.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlsplit

from pydantic import ValidationError

from sayso.config import loader, registry
from sayso.config.channels import ChannelSettings
from sayso.config.fields import SECRET_NAME, Table, secrets_in
from sayso.config.groups import check_channels_groups
from sayso.config.mcp import McpServer, check_names, is_on_this_machine
from sayso.config.models import ModelSettings
from sayso.config.schema import FromConsole, GuardRule, Settings
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.values import SSO, WEB, Json

T = TypeVar("T", bound=Table)
_NAME = re.compile(r"[a-zA-Z0-9][\w-]{0,39}", re.ASCII)


@dataclass(frozen=True)
class Keys:
    """The keys that the console may set in a table. All others need the settings file."""

    plain: tuple[str, ...]
    secrets: tuple[str, ...] = ()
    addresses: tuple[str, ...] = ()  # They say where the secrets are sent.

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys((*self.addresses, *self.secrets, *self.plain)))


# A key is left out if it names a local file or program, or if it lets a server skip approvals
# (`trust_hints`) or receive people's own tokens (`forward_token`, `personal`).
_MODEL = ("name", "api", "fallback", "price", "parameters", "thinking", "vision")
_CHANNEL = ("agent", "admins", "allow", "language")
_SCOPES = ("person", "agent", "channel", "chat", "tenant")
_APPROVAL = ("approvers", "quorum", "self_approval", "notify", "remind", "escalate")
_KEYS = {
    "models": Keys(
        (*_MODEL, "context_tokens", "max_tokens", "timeout"),
        secrets=("api_key", "headers"),
        addresses=("provider", "base_url"),
    ),
    "mcp": Keys(("transport", "enabled", "tools", "tenants", "timeout"), ("headers",), ("url",)),
    "guard": Keys(("tool", "action", "match", "words", "contained", *_APPROVAL, *_SCOPES)),
}


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    table: Json = field(repr=False)


def keys_for(kind: str, table: Json) -> Keys:
    """Return the keys that an entry may have. A channel's depend on its type."""
    if kind != "channels":
        return _KEYS[kind]
    if (spec := registry.built_in_channels().get(str(table.get("type")))) is None:
        types = ", ".join(registry.built_in_channels())
        raise Invalid(f"type: choose from {types}. A plug-in needs the file.", field="type")
    options = spec.console_options
    return Keys(
        (*_CHANNEL, *(key for key, use in options.items() if use == "switch")),
        secrets=(*(key for key, use in options.items() if use == "secret"), "proxy"),
        addresses=("type", *(key for key, use in options.items() if use == "address"), "proxy"),
    )


def combine(file: Settings, entries: Iterable[Entry], *, has_http: bool = True) -> Settings:
    """Return the file's settings with the entries added. `from_console` has their problems."""
    models, channels, mcp = dict(file.models), dict(file.channels), dict(file.mcp)
    copies = {"models": models, "channels": channels, "mcp": mcp, "guard": list(file.guard)}
    settings = file.with_console(copies, added := FromConsole())
    adders: dict[str, Callable[[Settings, Entry, Settings], None]] = {
        "models": _add_model,
        "mcp": _add_server,
        "channels": partial(_add_channel, has_http=has_http),
    }
    # Rules come last, because they may name any of the channels.
    for entry in sorted(entries, key=lambda entry: entry.kind == "guard"):
        try:
            adders.get(entry.kind, _add_rule)(settings, entry, file)
        except Invalid as problem:
            added.problems[entry.kind, entry.name] = problem
    for name in added.names["models"]:
        if (fallback := models[name].fallback) and fallback not in models:
            models[name] = models[name].model_copy(update={"fallback": None})
            text = f"fallback: there is no model {fallback!r}."
            added.problems["models", name] = Invalid(text, field="fallback")
    return settings


def _add_model(settings: Settings, entry: Entry, file: Settings) -> None:
    if not (entry.name == "default" and file.lacks_model):
        _check_name_is_free(entry, settings.models)
    hosted = registry.hosted_providers()
    if entry.table.get("provider", registry.default_provider().name) not in [*hosted]:
        raise Invalid(f"provider: choose from {', '.join(hosted)}.", field="provider")
    model = _parse(ModelSettings, entry)
    if model.address in model.hosted.addresses and not model.api_key:
        raise Invalid("api_key: this provider needs a key.", field="api_key")
    if model.fallback == entry.name:
        raise Invalid("fallback: choose another model than this one.", field="fallback")
    settings.models[entry.name] = model
    settings.from_console.names["models"].append(entry.name)


def _add_server(settings: Settings, entry: Entry, file: Settings) -> None:
    _check_name_is_free(entry, settings.mcp)
    try:
        check_names([entry.name])
    except ValueError as error:
        raise Invalid(f"{error}.", field="entry") from None
    if "url" not in entry.table:
        raise Invalid("url: it is missing. A server with a command needs the file.", field="url")
    server = _parse(McpServer, entry)
    for name, other in file.mcp.items():
        if other.url and _place(other.url) == _place(server.url or ""):
            raise Invalid(
                f"url: this is mcp.{name} of the settings file. Under a second name, its tools "
                "would escape the rules for the first.",
                field="url",
            )
    settings.mcp[entry.name] = server
    settings.from_console.names["mcp"].append(entry.name)


def _add_channel(settings: Settings, entry: Entry, file: Settings, *, has_http: bool) -> None:
    _check_name_is_free(entry, settings.channels)
    if entry.name.casefold() == WEB:  # A rule's `channel` ignores letter case.
        raise Invalid(f"Choose another name, as {WEB} means the console and API.", field="entry")
    if entry.name == SSO:  # Its people would pass for the groups of single sign-on.
        raise Invalid(f"Choose another name, as {SSO}:NAME is a group.", field="entry")
    channel = _parse(ChannelSettings, entry)
    if channel.uses_webhook and not has_http:
        raise Invalid("webhook: this gateway serves no HTTP.", field="webhook")
    for name, other in settings.channels.items():
        if shared := _tokens(channel) & _tokens(other):
            key = next(key for key, value in entry.table.items() if str(value).strip() in shared)
            raise Invalid(f"{key}: channels.{name} already uses it.", field=key)
    for number, rule in enumerate(file.guard, 1):
        if restricted := _restricted_channel(file, rule, channel.type):
            raise Invalid(
                f"type: guard[{number}] of the settings file applies to channels.{restricted}, "
                "and a second bot would let its people around that rule. Add it to the file.",
                field="type",
            )
    try:
        alone = {entry.name: channel}
        settings.model_copy(update={"channels": alone}).check_channels()
        check_channels_groups(settings.groups, alone)
    except ValueError as error:
        if not (text := f"{error}.").startswith(prefix := f"channels.{entry.name}."):
            raise Invalid(text, field="entry") from None
        raise _with_field(text.removeprefix(prefix), entry) from None
    settings.channels[entry.name] = channel
    settings.from_console.names["channels"].append(entry.name)


def _add_rule(settings: Settings, entry: Entry, file: Settings) -> None:
    """A rule stays in force even if what it names is gone, since leaving it out would loosen it."""
    rule = _parse(GuardRule, entry)
    can_notify = (rule.notify or "").partition(":")[0] in settings.channels
    kept = rule if can_notify or not rule.notify else rule.model_copy(update={"notify": None})
    settings.guard.append(kept)
    settings.from_console.names["guard"].append(entry.name)
    try:
        settings.check_rule(len(settings.guard), rule)
        settings.model_copy(update={"guard": [rule]}).check_single_sign_on()
    except ValueError as error:
        raise _with_field(re.sub(r"^guard\[\d+\][.:] ?", "", f"{error}."), entry) from None


def _check_name_is_free(entry: Entry, taken: Iterable[str]) -> None:
    for name in taken:
        if name.casefold() == entry.name.casefold():
            raise Invalid(
                f"The name is taken: the settings have {entry.kind}.{name}.", field="entry"
            )


def check_keys(entry: Entry) -> None:
    """Refuse a bad name, and any key that the console may not set."""
    if not _NAME.fullmatch(entry.name):
        raise Invalid("Choose a name of up to 40 letters, digits, - and _.", field="entry")
    keys = keys_for(entry.kind, entry.table)
    if unknown := entry.table.keys() - set(keys):
        key, known = min(unknown)[:40], ", ".join(keys)
        raise Invalid(f"{key}: the console cannot set this key. It can set: {known}.", field=key)


def _parse(kind: type[T], entry: Entry) -> T:
    check_keys(entry)
    keys = keys_for(entry.kind, entry.table)
    for key in entry.table.keys() & {*keys.addresses, *keys.secrets}:
        if "${" in str(entry.table[key]):
            raise Invalid(f"{key}: the console expands no ${{…}}. Give the value.", field=key)
    try:
        table = kind.model_validate(entry.table)
    except ValidationError as error:
        raise _with_field(loader.explain(error.errors()[0]), entry) from None
    for key in entry.table.keys() & set(keys.addresses) - set(keys.secrets):
        if _holds_secret(str(entry.table[key])):
            raise Invalid(
                f"{key}: an address is shown again, so it cannot hold a password or a key. "
                "Give that separately, or use the settings file.",
                field=key,
            )
    return table


def _with_field(text: str, entry: Entry) -> Invalid:
    """Attribute an error to the first key that its text mentions."""
    keys = set(keys_for(entry.kind, entry.table))
    words = re.findall(r"\w+(?:\.\w+)?", text)
    return Invalid(text, field=next((w for w in words if w.partition(".")[0] in keys), None))


def _holds_secret(address: str) -> bool:
    query = parse_qsl(address.partition("?")[2])
    has_user = re.match(r"[^/]*//[^/?#]*@", address)
    return bool(has_user) or any(SECRET_NAME.search(name) for name, _ in query)


def _place(url: str) -> tuple[object, ...]:
    """Reduce an address to what tells one server from another."""
    parts = urlsplit(url)
    host = "localhost" if is_on_this_machine(url) else (parts.hostname or "").rstrip(".")
    return host, None if parts.port in (80, 443) else parts.port, parts.path.strip("/")


def _tokens(channel: ChannelSettings) -> set[str]:
    options: dict[str, Any] = dict(channel.options)
    return set(secrets_in(options | {"proxy": None}))


def _restricted_channel(file: Settings, rule: GuardRule, platform: str) -> str | None:
    """Return a channel of this platform whose people or chats the rule asks about or denies."""
    scopes = (*(rule.channel or ()), *(rule.person or ()), *(rule.chat or ()))
    named = (scope.partition(":")[0] for scope in scopes if rule.action != "allow")
    return next(
        (n for n in named if n in file.channels and file.channels[n].type == platform), None
    )
