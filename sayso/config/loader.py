"""Load the settings. Anything unclear stops the start, and never falls back to a default."""

import contextlib
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from sayso.config import env_file, mcp_file, registry, schema
from sayso.config.channels import ChannelSettings
from sayso.config.endpoints import endpoint
from sayso.config.fields import UnknownKey, normalize_key
from sayso.config.mcp import McpServer
from sayso.config.models import ModelSettings
from sayso.config.registry import HostedProvider
from sayso.config.schema import Sources
from sayso.config.services import telemetry_from_variables
from sayso.config.shell import Shell

DEFAULT_FILE = Path("sayso.toml")
MAX_FILE_BYTES = 2**20

Environment = Mapping[str, str]
ChannelClasses = Mapping[str, type] | None  # The channel types that an embedding program adds.


class SettingsError(Exception):
    """Public. The settings are invalid. The message names the file, the key and the likely fix."""


def load(
    path: Path | None = None,
    environment: Environment | None = None,
    channels: ChannelClasses = None,
) -> schema.Settings:
    """Load a settings file. Without a `path`, load `./sayso.toml` if it exists."""
    if path is None and DEFAULT_FILE.exists():
        path = DEFAULT_FILE
    folder = path.absolute().parent if path else Path.cwd()
    variables = variables_for(folder, environment)
    origin = str(path or "the environment")
    settings = parse(read(path) if path else "", variables, folder, origin, channels)
    settings.sources.settings_file = (path or DEFAULT_FILE).absolute()
    settings.sources.load_again = partial(load, path and path.absolute(), environment, channels)
    return settings


def from_table(table: Mapping[str, Any], channels: ChannelClasses = None) -> schema.Settings:
    """Load settings that a program gives as a dict.

    A bot token in the program's environment does not start a channel.
    """
    variables = variables_for(Path.cwd())
    specs = registry.built_in_channels().values()
    tokens = {name for spec in specs for name in spec.variables.values()}
    implied = {name: value for name, value in variables.items() if name not in tokens}
    with explain_errors("the settings"):
        return _validate(_expand(dict(table), variables, ""), implied, Path.cwd(), channels)


def variables_for(folder: Path, environment: Environment | None = None) -> Environment:
    """The variables that a settings file in this folder can refer to."""
    return variables_in(_env_files(folder), environment)


def variables_in(files: Iterable[Path], environment: Environment | None = None) -> Environment:
    """Merge `.env` files with the environment, which wins. An empty value counts as not set."""
    environment = os.environ if environment is None else environment
    variables: dict[str, str] = {}
    for source in (*(dotenv(file, environment) for file in files), environment):
        variables |= {name: value.strip() for name, value in source.items() if value.strip()}
    return variables


def _env_files(folder: Path) -> list[Path]:
    """Where two files set one variable, the later file wins."""
    return [Path(".env"), folder / ".env"]


def parse(
    text: str, variables: Environment, folder: Path, origin: str, channels: ChannelClasses = None
) -> schema.Settings:
    with explain_errors(origin):
        if re.search(r"(?:\.[\w-]++){200}", text):  # tomllib takes quadratic time over such a key.
            raise RecursionError
        return _validate(_expand(tomllib.loads(text), variables, ""), variables, folder, channels)


def _validate(
    table: dict[str, Any], variables: Environment, folder: Path, channels: ChannelClasses
) -> schema.Settings:
    sources = Sources(env_files=[file.absolute() for file in _env_files(folder)])
    named = _get(table, "models") or _enabled_providers(variables) or variables.get("SAYSO_MODEL")
    sources.has_model = bool(named)
    _apply_variables(variables, table)
    _add_mcp_file(variables, table, folder, sources)
    context = {"folder": folder, "channels": channels or {}, "sources": sources}
    return schema.Settings.model_validate(table, context=context)


@contextlib.contextmanager
def explain_errors(origin: str) -> Iterator[None]:
    """Turn any error from reading or validating the settings into a `SettingsError`."""
    try:
        yield
    except ValidationError as error:
        lines = (f"{origin}: {explain(detail)}" for detail in error.errors())
        raise SettingsError("\n".join(lines)) from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(
            f"{origin}: not valid TOML: {error}. Text needs straight quotes and plain spaces."
        ) from None
    except RecursionError:
        raise SettingsError(f"{origin}: it is nested too deeply.") from None
    except ValueError as error:
        raise SettingsError(f"{origin}: {error}") from None


def read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SettingsError(f"{path}: it is over the limit of 1 MiB. Is it the right file?")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path}: it is not UTF-8. Save it with that encoding.") from None


def dotenv(path: Path, environment: Environment = os.environ) -> Environment:
    if not path.is_file():
        return {}
    try:
        values = env_file.values_in(read(path), environment)
    except ValueError as error:
        raise SettingsError(f"{path}: {error}.") from None
    return {name: value for key, value in values.items() if value for name in (key, key.upper())}


def _expand(value: Any, variables: Environment, key: str) -> Any:
    """Replace each `${NAME}` with that variable's value. `$${NAME}` becomes a literal `${NAME}`."""

    def substitute(found: re.Match[str]) -> str:
        if found[1]:
            return found[0][1:]
        if not re.fullmatch(r"\w+", found[2]):
            raise ValueError(
                f"{key}: {found[0]} is not of the form ${{NAME}}. "
                "To keep the text as it is, double the dollar sign."
            )
        if found[2] not in variables:
            raise ValueError(f"{key}: {found[2]} is not set. Set it in the environment or in .env.")
        return variables[found[2]]

    if isinstance(value, dict):
        return {k: _expand(v, variables, f"{key}.{k}".lstrip(".")) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_expand(item, variables, key) for item in value]
    return re.sub(r"\$(\$)?\{(\w[^{}]*)\}", substitute, value) if isinstance(value, str) else value


def _key_in(table: dict[str, Any], name: str) -> str:
    """The key with this name, in the spelling that the file uses."""
    return next((key for key in table if normalize_key(key) == name), name)


def _get(table: dict[str, Any], name: str) -> Any:
    return table.get(_key_in(table, name))


def _set_default(table: dict[str, Any], name: str, value: Any) -> Any:
    """Like `dict.setdefault`, except that the key ignores case and None is never stored."""
    if value is None:
        return _get(table, name)
    return table.setdefault(_key_in(table, name), value)


def _tables(parent: Any) -> dict[str, dict[str, Any]]:
    """The values of `parent` that are tables. Validation reports any other value later."""
    items = parent.items() if isinstance(parent, dict) else ()
    return {name: value for name, value in items if isinstance(value, dict)}


def _apply_variables(variables: Environment, table: dict[str, Any]) -> None:
    """Apply the well-known variables. Each turns a feature on, or supplies a missing key."""
    for key in ("data_dir", "database_url", "redis_url", "log_level", "log_format"):
        _set_default(table, key, variables.get(f"SAYSO_{key.upper()}"))
    # The C library obeys a TZ in the environment, but does not see one that is only in .env.
    if (zone := variables.get("TZ")) and zone != os.environ.get("TZ", "").strip():
        _set_default(table, "timezone", zone.removeprefix(":"))
    if isinstance(telemetry := _set_default(table, "telemetry", {}), dict):
        for key, value in telemetry_from_variables(variables).items():
            _set_default(telemetry, key, value)
    if isinstance(server := _set_default(table, "server", {}), dict):
        for key in ("admin_token", "host", "public_url"):
            _set_default(server, key, variables.get(f"SAYSO_{key.upper()}"))
    if isinstance(channels := _set_default(table, "channels", {}), dict):
        _fill_channels(variables, channels)
    _fill_models(variables, _set_default(table, "models", {}))


def _add_mcp_file(
    variables: Environment, table: dict[str, Any], folder: Path, sources: Sources
) -> None:
    path, own = _get(table, "mcp_file"), _set_default(table, "mcp", {})
    if isinstance(path, str) and isinstance(own, dict):
        path = folder / Path(path.strip()).expanduser()
        table[_key_in(table, "mcp")] = mcp_file.merge_servers(path, own, variables, folder, sources)


def _fill_models(variables: Environment, models: Any) -> None:
    enabled = _enabled_providers(variables)
    if models == {}:
        models["default"] = {"provider": enabled[0] if enabled else registry.local_provider().name}
        models |= {provider: {"provider": provider} for provider in enabled[1:]}
    for name, model in _tables(models).items():
        wanted = variables.get("SAYSO_MODEL", "")
        if name == "default" and wanted and wanted.lower() not in enabled:
            _set_default(model, "name", wanted)
        chosen = _set_default(model, "provider", _implied_provider(name, model, enabled))
        if provider := registry.hosted_providers().get(str(chosen).strip().lower()):
            _fill_hosted(variables, name, model, provider)


def _enabled_providers(variables: Environment) -> list[str]:
    """The providers that the environment turns on. The first serves the default model."""
    hosted, default = registry.hosted_providers(), registry.default_provider()
    enabled = [name for name, provider in hosted.items() if provider.key_variable in variables]
    wanted = variables.get("SAYSO_MODEL", "").lower()
    enabled.sort(key=lambda name: not wanted.startswith(hosted[name].model_prefix))
    if default.url_variable in variables:  # That server may need no key, and may serve any model.
        enabled = [default.name, *(name for name in enabled if name != default.name)]
    return sorted(enabled, key=lambda name: name != wanted)


def _implied_provider(name: str, model: dict[str, Any], enabled: list[str]) -> str:
    """The provider of a table that names none.

    The environment plays no part if the table has an `api_key`, so that the key is never sent to
    a provider that was guessed.
    """
    hosted, default = registry.hosted_providers(), registry.default_provider().name
    if address := _get(model, "base_url"):
        return next((p.name for p in hosted.values() if p.recognizes(str(address))), default)
    if name.lower() in hosted:
        return name.lower()
    if _get(model, "api_key") or default in enabled or not enabled:
        return default
    return enabled[0]


def _fill_hosted(
    variables: Environment, name: str, model: dict[str, Any], provider: HostedProvider
) -> None:
    variable, url_from_environment = provider.key_variable, variables.get(provider.url_variable)
    if not _get(model, "region"):
        _set_default(model, "base_url", url_from_environment)
    address = _base_url(_get(model, "base_url") or provider.addresses[0])
    # The environment's key goes only to the environment's server, or else to the provider's own.
    meant_for = _base_url(url_from_environment or provider.addresses[0])
    if address == meant_for or {address, meant_for} <= set(provider.addresses):
        _set_default(model, "api_key", variables.get(variable))
    if address in provider.addresses and _get(model, "api_key") is None:
        fix = f"or a base_url, or set {variable}"
        if variable in variables:
            fix = f"of its own, since {variable} is for the server in {provider.url_variable}"
        raise ValueError(f"models.{name}: give it an api_key {fix}.")
    _set_default(model, "name", provider.default_model)


def _base_url(address: object) -> str:
    try:
        return endpoint(str(address)).url
    except ValueError:  # Validation reports the bad address later.
        return str(address)


def _fill_channels(variables: Environment, channels: dict[str, Any]) -> None:
    """A platform's variables add a channel for it, or complete its only channel."""
    specs, types = registry.built_in_channels(), {}
    for name, channel in _tables(channels).items():
        implied = name.lower() if name.lower() in specs else None
        types[name] = str(_set_default(channel, "type", implied)).strip().lower()
    for platform, spec in specs.items():
        names = [name for name, kind in types.items() if kind == platform]
        if not names and (present := variables.keys() & spec.variables.values()):
            if missing := set(spec.variables.values()) - present:
                raise ValueError(f"{min(present)} is set, so set {min(missing)} too.")
            channels.setdefault(platform, {"type": platform})
            names = [platform]
        if len(names) == 1 and isinstance(channels[names[0]], dict):
            for key, variable in spec.variables.items():
                _set_default(channels[names[0]], key, variables.get(variable))


def _tables_with_key(key: str) -> list[str]:
    """Where in the file a misplaced key belongs."""
    keys_by_place: dict[str, Iterable[str]] = {
        "at the top of the file, before any [table]": schema.Settings.model_fields,
        "under [server]": schema.Server.model_fields,
        "under [models.NAME]": [*ModelSettings.model_fields, *registry.provider_option_keys()],
        "under [channels.NAME]": [*ChannelSettings.model_fields, *registry.channel_option_keys()],
        "under [[guard]]": schema.GuardRule.model_fields,
        "under [shell]": Shell.model_fields,
        "under [mcp.NAME]": McpServer.model_fields,
        "under [limits]": schema.LimitSettings.model_fields,
    }
    return [place for place, keys in keys_by_place.items() if key in keys]


def explain(detail: ErrorDetails) -> str:
    steps = [f"[{step + 1}]" if isinstance(step, int) else f".{step}" for step in detail["loc"]]
    text = detail["msg"].removeprefix("Value error, ")
    if isinstance(unknown := detail.get("ctx", {}).get("error"), UnknownKey):
        steps.append(f".{unknown.key}")
        if unknown.elsewhere and (places := _tables_with_key(unknown.key.lower())):
            text = f"it belongs {' or '.join(places)}"
    elif detail["type"] == "missing":
        text = "it is missing. Add it"
    elif detail["type"] in ("dict_type", "model_type"):
        text = "it should be a [table] of keys"
    elif detail["type"] == "list_type":
        text = 'it should be a list, like ["one", "two"] or, for rules, [[guard]]'
    where = "".join(steps).lstrip(".")
    return f"{where + ': ' if where else ''}{text}{'' if text[-1] in '.?' else '.'}"
