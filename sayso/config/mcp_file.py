"""Import MCP servers from a JSON file of Claude Desktop, Cursor or VS Code.

Each server becomes an [mcp.NAME] table. Only its connection settings and whether it is enabled are
imported. The other program's trust and approval settings are ignored.
"""

import difflib
import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sayso.config import env_file
from sayso.config.mcp import McpServer
from sayso.config.schema import Sources
from sayso.runtime.core.values import Json

MAX_BYTES = 8 * 2**20
_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_KEYS = {key: key for key in ("command", "args", "env", "cwd", "url", "headers", "envfile")}
_KEYS |= {"serverurl": "url", "httpurl": "url", "includetools": "tools"}


def merge_servers(
    path: Path, own: Json, variables: Mapping[str, str], folder: Path, sources: Sources
) -> Json:
    """Merge the file's servers with the settings' `own` tables.

    A table with the same name as one of the file's servers adds its keys to that server.
    """
    servers: Json = {}
    try:
        for title, entry in _read_entries(path).items():
            name = re.sub(r"[^a-zA-Z0-9-]+", "_", title)[-40:].strip("_")
            if name in servers or not name:
                raise ValueError(f"{title!r} needs a name of its own, in letters and digits")
            if isinstance(added := own.get(name, {}), dict):
                servers[name] = _import_server(
                    name, entry, _lowercase_keys(added), path, variables, folder, sources
                )
        for name in own.keys() - servers.keys():
            _check_not_misspelled(name, _lowercase_keys(own[name]), servers)
    except (OSError, UnicodeDecodeError, RecursionError, ValueError) as error:
        why = {
            UnicodeDecodeError: "it is not UTF-8. Save it with that encoding",
            json.JSONDecodeError: f"not valid JSON: {error}",
            RecursionError: "it is nested too deeply",
        }.get(type(error), getattr(error, "strerror", error))
        raise ValueError(f"mcp_file: {path}: {why}.") from None
    return own | servers


def _check_not_misspelled(name: str, table: Json, servers: Json) -> None:
    """Refuse a near miss: `enabled = false` under a misspelled name would leave the server on."""
    spellings = {known.lower(): known for known in servers}
    close = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0.8)
    if close and not table.keys() & {"command", "url"}:
        raise ValueError(f"it has no server {name!r}. Write [mcp.{spellings[close[0]]}]")


def _is_enabled(name: str, given: Json, added: Json) -> bool:
    def flag(table: Json, key: str, default: bool) -> bool:
        try:
            return TypeAdapter(bool).validate_python(table.get(key, default))
        except ValidationError:
            raise ValueError(f"{name}.{key}: {table[key]!r} is neither true nor false") from None

    if "enabled" in added:
        return flag(added, "enabled", True)
    return flag(given, "enabled", True) and not flag(given, "disabled", False)


def _read_entries(path: Path) -> Json:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError("it is over the limit of 8 MiB")
    text = path.read_text(encoding="utf-8-sig")
    # Those editors allow comments and trailing commas. Replace them with spaces, so that an error
    # has the right line and column.
    for extra in (r"//.*|/\*[\s\S]*?(?:\*/|\Z)", r",(?=\s*+[}\]])"):
        text = re.sub(f"{_STRING}|{extra}", lambda m: m[1] or re.sub(".", " ", m[0]), text)
    top = _lowercase_keys(json.loads(text, object_pairs_hook=_refuse_duplicates))
    for found in (
        top.get("mcpservers"),
        top.get("servers"),
        _lowercase_keys(top.get("mcp")).get("servers"),
    ):
        if isinstance(found, dict):
            return found
    raise ValueError('it has no "mcpServers" or "servers" object')


def _import_server(
    name: str,
    entry: object,
    added: Json,
    path: Path,
    variables: Mapping[str, str],
    folder: Path,
    sources: Sources,
) -> Json:
    given = _lowercase_keys(entry)
    if not _is_enabled(name, given, added):
        return added | {"enabled": False}
    if (given.get("disabledtools") or given.get("excludetools")) and "tools" not in added:
        raise ValueError(
            f"{name}: Sayso cannot leave out single tools. "
            f"Add [mcp.{name}] with tools = [...], and list the tools to offer"
        )
    project = path.parent.parent if path.parent.name in (".vscode", ".cursor") else path.parent
    known = {**variables, "workspaceFolder": str(project), "userHome": str(Path.home())}
    known |= {"workspaceFolderBasename": project.name, "pathSeparator": "/", "/": "/"}
    imported = {_KEYS[key]: value for key, value in given.items() if key in _KEYS and value}
    try:
        table = _expand({key: imported[key] for key in imported.keys() - added.keys()}, known)
        if "url" in table and str(given.get("type", given.get("transport"))).lower() == "sse":
            table["transport"] = "sse"
        if isinstance(command := table.get("command"), str):
            table["cwd"] = project / Path(str(table.get("cwd", ""))).expanduser()
            # The command may be a whole command line.
            if "args" not in table and not (table["cwd"] / command).exists():
                table["command"], *table["args"] = shlex.split(command) or [""]
        if (dotenv := table.pop("envfile", None)) and isinstance(table.get("env", {}), dict):
            if not (dotenv := project / str(dotenv)).is_file():
                raise ValueError(f"its envFile {dotenv} does not exist")
            sources.mcp_env_files.append(dotenv)
            from_file = env_file.values_in(dotenv.read_text(encoding="utf-8-sig"), variables)
            table["env"] = from_file | table.get("env", {})
        # The added keys are validated with the other settings, so that their errors name that file.
        connection = {key: added[key] for key in added.keys() & {"command", "url"}}
        McpServer.model_validate(table | connection, context={"folder": folder})
    except ValueError as error:
        where, why = name, str(error)
        if isinstance(error, ValidationError):
            fault = error.errors()[0]
            where = ".".join(map(str, (name, *fault["loc"])))
            why = fault["msg"].removeprefix("Value error, ")
        advice = f"To leave the server out, add [mcp.{name}] with enabled = false"
        raise ValueError(f"{where}: {why}. {advice}") from None
    return {**table, **added}


def _expand(value: Any, known: Mapping[str, str]) -> Any:
    def substitute(found: re.Match[str]) -> str:
        name, has_default, default = found[2].partition(":-")
        if found[1] == "input:":  # VS Code would prompt for this value.
            name = re.sub(r"\W", "_", name).upper()
        if name not in known and not has_default:
            raise ValueError(f"{name} is not set. Set it in the environment or in .env")
        return known.get(name, default)

    if isinstance(value, dict):
        return {key: _expand(item, known) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_expand(item, known) for item in value]
    if isinstance(value, str):
        return re.sub(r"\$\{(env:|input:)?([^{}]+)\}", substitute, value)
    return value


def _lowercase_keys(table: object) -> Json:
    return {k.strip().lower(): v for k, v in table.items()} if isinstance(table, dict) else {}


def _refuse_duplicates(pairs: list[tuple[str, Any]]) -> Json:
    table: Json = {}
    for key, value in pairs:
        if table.setdefault(key, value) != value:
            raise ValueError(f"{key!r} is given twice. Keep one")
    return table
