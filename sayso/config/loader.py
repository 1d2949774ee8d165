"""Read the settings. Anything unclear stops the start; nothing falls back to a default."""

import contextlib
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from sayso.config import env_file, mcp_file, schema, telemetry
from sayso.config.channels import TOKEN_VARIABLES, ChannelSettings
from sayso.config.endpoints import endpoint
from sayso.config.fields import Table, UnknownKey
from sayso.config.mcp import McpServer
from sayso.config.providers import PROVIDERS
from sayso.config.sources import Sources

DEFAULT_FILE = Path("sayso.toml")
MAX_FILE_BYTES = 2**20
_HOMES: dict[str, type[Table]] = {
    "at the top of the file, before any [table]": schema.Settings,
    "under [server]": schema.Server,
    "under [models.NAME]": schema.ModelSettings,
    "under [channels.NAME]": ChannelSettings,
    "under [[guard]]": schema.GuardRule,
    "under [shell]": schema.Shell,
    "under [mcp.NAME]": McpServer,
    "under [limits]": schema.LimitSettings,
}

Environment = Mapping[str, str]
Types = Mapping[str, type] | None  # Of channel, which a program adds.


class SettingsError(Exception):
    """Public. The text names the file, the key and the likely fix."""


def load(
    path: Path | None = None,
    environment: Environment | None = None,
    channels: Types = None,
) -> schema.Settings:
    """Without a `path`, `sayso.toml` in the working folder is read if it is there."""
    if path is None and DEFAULT_FILE.exists():
        path = DEFAULT_FILE
    folder = path.absolute().parent if path else Path.cwd()
    variables = variables_for(folder, environment)
    origin = str(path or "the environment")
    settings = parse(read(path) if path else "", variables, folder, origin, channels)
    settings.sources.settings_file = (path or DEFAULT_FILE).absolute()
    return settings


def from_table(table: Mapping[str, Any], channels: Types = None) -> schema.Settings:
    """Settings that a program gives. A bot's token in its environment starts no channel."""
    variables = variables_for(Path.cwd())
    tokens = {name for keys in TOKEN_VARIABLES.values() for name in keys.values()}
    implied = {name: value for name, value in variables.items() if name not in tokens}
    with _explained("the settings"):
        return _checked(_expand(dict(table), variables, ""), implied, Path.cwd(), channels)


def variables_for(folder: Path, environment: Environment | None = None) -> Environment:
    """Those that settings in this folder can read."""
    return variables_in(_env_files(folder), environment)


def variables_in(files: Iterable[Path], environment: Environment | None = None) -> Environment:
    """The environment wins over the files. An empty value counts as not set."""
    environment = os.environ if environment is None else environment
    variables: dict[str, str] = {}
    for source in (*(dotenv(file, environment) for file in files), environment):
        variables |= {name: value.strip() for name, value in source.items() if value.strip()}
    return variables


def _env_files(folder: Path) -> list[Path]:
    """Where two files set one variable, the later file wins."""
    return [Path(".env"), folder / ".env"]


def parse(
    text: str, variables: Environment, folder: Path, origin: str, channels: Types = None
) -> schema.Settings:
    with _explained(origin):
        if re.search(r"(?:\.[\w-]++){200}", text):  # tomllib takes quadratic time over such a key.
            raise RecursionError
        return _checked(_expand(tomllib.loads(text), variables, ""), variables, folder, channels)


def _checked(
    table: dict[str, Any], variables: Environment, folder: Path, channels: Types
) -> schema.Settings:
    _fill_from(variables, table)
    sources = Sources(env_files=[file.absolute() for file in _env_files(folder)])
    _add_mcp_file(variables, table, folder, sources)
    context = {"folder": folder, "channels": channels or {}, "sources": sources}
    return schema.Settings.model_validate(table, context=context)


@contextlib.contextmanager
def _explained(origin: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        faults = (f"{origin}: {_explain(fault)}" for fault in error.errors())
        raise SettingsError("\n".join(faults)) from None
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
    """Put the environment in for each `${NAME}`. `$${NAME}` stays as `${NAME}`."""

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
    """The key as the file spells it."""
    return next((key for key in table if key.strip().lower() == name), name)


def _default(table: dict[str, Any], name: str, value: Any) -> Any:
    if value is None:
        return table.get(_key_in(table, name))
    return table.setdefault(_key_in(table, name), value)


def _tables(parent: Any) -> dict[str, dict[str, Any]]:
    """Those of its values that are tables. The schema reports the rest."""
    items = parent.items() if isinstance(parent, dict) else ()
    return {name: value for name, value in items if isinstance(value, dict)}


def _fill_from(variables: Environment, table: dict[str, Any]) -> None:
    """A well-known variable switches its part on, and stands in for a key that is left out."""
    for key in ("data_dir", "database_url", "redis_url", "log_level", "log_format"):
        _default(table, key, variables.get(f"SAYSO_{key.upper()}"))
    # The C library obeys a TZ in the environment, but does not see one that is only in .env.
    if (zone := variables.get("TZ")) and zone != os.environ.get("TZ", "").strip():
        _default(table, "timezone", zone.removeprefix(":"))
    if isinstance(observed := _default(table, "telemetry", {}), dict):
        for key, value in telemetry.from_variables(variables).items():
            _default(observed, key, value)
    if isinstance(server := _default(table, "server", {}), dict):
        for key in ("admin_token", "host", "public_url"):
            _default(server, key, variables.get(f"SAYSO_{key.upper()}"))
    if isinstance(channels := _default(table, "channels", {}), dict):
        _fill_channels(variables, channels)
    _fill_models(variables, _default(table, "models", {}))


def _add_mcp_file(
    variables: Environment, table: dict[str, Any], folder: Path, sources: Sources
) -> None:
    path, own = _default(table, "mcp_file", None), _default(table, "mcp", {})
    if isinstance(path, str) and isinstance(own, dict):
        path = folder / Path(path.strip()).expanduser()
        table[_key_in(table, "mcp")] = mcp_file.merged(path, own, variables, folder, sources)


def _fill_models(variables: Environment, models: Any) -> None:
    keyed = _keyed_providers(variables)
    if models == {}:
        models["default"] = {"provider": keyed[0] if keyed else "embedded"}
        models |= {provider: {"provider": provider} for provider in keyed[1:]}
    for name, model in _tables(models).items():
        wanted = variables.get("SAYSO_MODEL", "")
        if name == "default" and wanted and wanted.lower() not in keyed:
            _default(model, "name", wanted)
        provider = str(_default(model, "provider", _implied_provider(name, model, keyed)))
        if (provider := provider.strip().lower()) in PROVIDERS:
            _fill_hosted(variables, name, model, provider)


def _keyed_providers(variables: Environment) -> list[str]:
    """Those that the environment switches on, the default first."""
    keyed = [name for name in PROVIDERS if f"{name.upper()}_API_KEY" in variables]
    wanted = variables.get("SAYSO_MODEL", "").lower()
    keyed.sort(key=lambda name: not wanted.startswith(PROVIDERS[name].family))
    if "OPENAI_BASE_URL" in variables:  # It may need no key, and may serve models of any name.
        keyed = ["openai", *(name for name in keyed if name != "openai")]
    return sorted(keyed, key=lambda name: name != wanted)


def _implied_provider(name: str, model: dict[str, Any], keyed: list[str]) -> str:
    """For a table that names none. A key in the file is never sent to a guessed provider."""
    if address := _default(model, "base_url", None):
        return "anthropic" if re.search(r"/v1/messages/?(\?|\s*$)", str(address)) else "openai"
    if name.lower() in PROVIDERS:
        return name.lower()
    if _default(model, "api_key", None) or "openai" in keyed or not keyed:
        return "openai"
    return keyed[0]


def _fill_hosted(variables: Environment, name: str, model: dict[str, Any], provider: str) -> None:
    known, variable = PROVIDERS[provider], f"{provider.upper()}_API_KEY"
    usual = variables.get(f"{provider.upper()}_BASE_URL")
    if not _default(model, "region", None):
        _default(model, "base_url", usual)
    address = _base(_default(model, "base_url", None) or known.addresses[0])
    # The environment's key goes to the server named beside it, or else to the provider's own.
    meant_for = _base(usual or known.addresses[0])
    if address == meant_for or {address, meant_for} <= set(known.addresses):
        _default(model, "api_key", variables.get(variable))
    if address in known.addresses and _default(model, "api_key", None) is None:
        fix = f"or a base_url, or set {variable}"
        if variable in variables:
            fix = f"of its own, since {variable} is for the server in {provider.upper()}_BASE_URL"
        raise ValueError(f"models.{name}: give it an api_key {fix}.")
    _default(model, "name", known.model)


def _base(address: object) -> str:
    try:
        return endpoint(str(address)).url
    except ValueError:  # The schema reports it.
        return str(address)


def _fill_channels(variables: Environment, channels: dict[str, Any]) -> None:
    types = {}
    for name, channel in _tables(channels).items():
        implied = name.lower() if name.lower() in TOKEN_VARIABLES else None
        types[name] = str(_default(channel, "type", implied)).strip().lower()
    for platform, keys in TOKEN_VARIABLES.items():
        names = [name for name, kind in types.items() if kind == platform]
        if not names and (present := variables.keys() & keys.values()):
            if missing := set(keys.values()) - present:
                raise ValueError(f"{min(present)} is set, so set {min(missing)} too.")
            channels.setdefault(platform, {"type": platform})
            names = [platform]
        if len(names) == 1 and isinstance(channels[names[0]], dict):
            for key, variable in keys.items():
                _default(channels[names[0]], key, variables.get(variable))


def _explain(fault: ErrorDetails) -> str:
    steps = [f"[{step + 1}]" if isinstance(step, int) else f".{step}" for step in fault["loc"]]
    text = fault["msg"].removeprefix("Value error, ")
    if isinstance(unknown := fault.get("ctx", {}).get("error"), UnknownKey):
        steps.append(f".{unknown.key}")
        homes = [home for home, kind in _HOMES.items() if unknown.key.lower() in kind.model_fields]
        if homes and unknown.elsewhere:
            text = f"it belongs {' or '.join(homes)}"
    elif fault["type"] == "missing":
        text = "it is missing. Add it"
    elif fault["type"] in ("dict_type", "model_type"):
        text = "it should be a [table] of keys"
    elif fault["type"] == "list_type":
        text = 'it should be a list, like ["one", "two"] or, for rules, [[guard]]'
    where = "".join(steps).lstrip(".")
    return f"{where + ': ' if where else ''}{text}{'' if text[-1] in '.?' else '.'}"
