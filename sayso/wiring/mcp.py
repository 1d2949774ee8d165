"""Build the clients of the configured MCP servers."""

from collections.abc import Coroutine, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sayso import datadir
from sayso.config import Settings, SettingsError
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.tools.toolbox import SourceStatus, Toolbox, is_named

if TYPE_CHECKING:
    from mcp.client.oauth import UserAuth

    from sayso.adapters.mcp.server import McpServer
    from sayso.adapters.mcp.transport import Endpoint


def server_tasks(
    settings: Settings, toolbox: Toolbox, secrets: Secrets
) -> list[Coroutine[Any, Any, None]]:
    """One coroutine for each enabled server, which keeps that server connected."""
    names = [name for name, entry in settings.mcp.items() if entry.enabled]
    clients = [server(name, settings, toolbox, secrets) for name in names]
    for client in clients:
        toolbox.report(partial(unmatched_rules, settings, client))
    return [client.run() for client in clients]


def prefixes(settings: Settings) -> list[str]:
    """The prefix of each server's tool names."""
    return [f"{name}__" for name in settings.mcp]


def server(name: str, settings: Settings, toolbox: Toolbox, secrets: Secrets) -> "McpServer":
    from sayso.adapters.mcp.server import McpServer, source
    from sayso.adapters.mcp.tool import McpSettings

    entry = settings.mcp[name]
    terms = McpSettings(
        name,
        tuple(entry.tools),
        frozenset(entry.tenants),
        entry.trust_hints,
        entry.forward_token,
        entry.timeout,
        entry.start_timeout,
        local=not entry.url,
    )
    client = McpServer(terms, _endpoint(name, settings, secrets), toolbox, secrets)
    toolbox.expect(source(name))
    toolbox.report(client.conditions)
    return client


def account(name: str, settings: Settings, secrets: Secrets) -> "UserAuth | None":
    """A server's OAuth account. None if it has no URL, or has credentials in the settings."""
    from sayso.adapters.mcp import oauth

    entry = settings.mcp[name]
    if not entry.url or "@" in entry.url.split("/")[2]:
        return None
    if "authorization" in map(str.lower, entry.headers):
        return None
    secret = entry.oauth.client_secret
    options = dict(entry.oauth) | {"client_secret": secret.get_secret_value() if secret else None}
    folder, cipher = settings.data_dir / "mcp", datadir.cipher(settings)
    try:
        return oauth.account(name, entry.url, folder, secrets, cipher, **options)
    except ValueError as error:
        raise SettingsError(f"mcp.{name}: {secrets.mask(str(error))}.") from None


def unmatched_rules(settings: Settings, server: "McpServer") -> Iterator[SourceStatus]:
    """The guard rules that name this server but match none of its tools.

    A mistyped deny rule forbids nothing, and the start cannot check it before the server connects.
    """
    for number, rule in enumerate(settings.guard, 1):
        if server.problem or not rule.tool.startswith(f"{server.settings.name}__"):
            continue
        specs = [tool.spec for name, tool in server.tools.items() if is_named(name, [rule.tool])]
        arguments = {name for spec in specs for name in spec.parameters.get("properties", ())}
        if not specs or (unknown := rule.match.keys() - arguments):
            why = f"it has no argument {min(unknown)!r}" if specs else "no such tool is offered"
            problem = f"it never matches: {why}"
            yield SourceStatus(
                "rule", f"guard[{number}]", rule.tool, problem, server.settings.tenants
            )


def _endpoint(name: str, settings: Settings, secrets: Secrets) -> "Endpoint":
    from sayso.adapters.mcp.http import HttpEndpoint
    from sayso.adapters.mcp.stdio import StdioEndpoint

    entry = settings.mcp[name]
    if entry.url:
        auth, sse = account(name, settings, secrets), entry.transport == "sse"
        return HttpEndpoint(name, entry.url, entry.headers, auth, sse=sse, timeout=entry.timeout)
    command = [
        f"{Path.home()}{word[1:]}" if word.startswith("~/") else word
        for word in (entry.command or "", *entry.args)
    ]
    return StdioEndpoint(command, entry.env, entry.cwd, secrets)
