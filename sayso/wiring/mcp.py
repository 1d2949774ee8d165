"""Build the clients of the configured MCP servers."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from sayso import datadir
from sayso.config import Settings, SettingsError
from sayso.config.mcp import is_on_this_machine, is_protected
from sayso.runtime.approvals import connect_links
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.engine import Engine
from sayso.runtime.ports.tool import Tool
from sayso.runtime.tools.toolbox import SourceStatus, Toolbox, is_named

if TYPE_CHECKING:
    import httpx2
    from mcp.client.oauth import UserAuth

    from sayso.adapters.mcp.oauth import OAuthClient
    from sayso.adapters.mcp.personal import PersonalServer
    from sayso.adapters.mcp.server import McpServer
    from sayso.adapters.mcp.tool import McpSettings
    from sayso.adapters.mcp.transport import Endpoint

SET_PUBLIC_URL = "Set [server] public_url to the https address at which people reach Sayso."


def personal_names(settings: Settings) -> list[str]:
    """The enabled servers at which each person signs in."""
    return [name for name, entry in settings.mcp.items() if entry.enabled and entry.personal]


def gateway_url(name: str, settings: Settings, port: int | None = None) -> str:
    """The address that a personal server's Connect links start with."""
    url = (settings.server.public_url or settings.server.url(port)).rstrip("/")
    if not is_protected(url):
        raise SettingsError(
            f"mcp.{name}.personal: a sign-in cannot return to {url}, as that is not https. "
            f"{SET_PUBLIC_URL}"
        )
    return url


def reach_warning(settings: Settings, port: int | None = None) -> str | None:
    """Warn if Connect links cannot be opened from another device."""
    url = settings.server.public_url or settings.server.url(port)
    if not is_on_this_machine(url):
        return None
    return f"Connect links lead to {url}, so they work only in a browser on this machine."


def prefixes(settings: Settings) -> list[str]:
    """The prefix of each server's tool names, also for a stored server that is left out."""
    left_out = (name for kind, name in settings.from_console.problems if kind == "mcp")
    return [f"{name}__" for name in (*settings.mcp, *left_out)]


def without_servers_tools(settings: Settings, tools: Mapping[str, Tool]) -> dict[str, Tool]:
    """Return the tools that a start would check the rules against, before any server connects."""
    of_servers = tuple(prefixes(settings))
    return {name: tool for name, tool in tools.items() if not name.startswith(of_servers)}


def server(name: str, settings: Settings, toolbox: Toolbox, secrets: Secrets) -> "McpServer":
    from sayso.adapters.mcp.server import McpServer

    return McpServer(_terms(name, settings), _endpoint(name, settings, secrets), toolbox, secrets)


def account(name: str, settings: Settings, secrets: Secrets) -> "UserAuth | None":
    """A server's OAuth account. None if it has no URL, or has credentials in the settings."""
    from sayso.adapters.mcp import oauth

    entry = settings.mcp[name]
    if not entry.url or entry.has_credentials:
        return None
    folder, cipher = settings.data_dir / "mcp", datadir.cipher(settings)
    return oauth.account(name, oauth_client(name, settings, secrets), folder, secrets, cipher)


def oauth_client(
    name: str, settings: Settings, secrets: Secrets, port: int | None = None
) -> "OAuthClient":
    """How Sayso signs in to a remote server. Raises `SettingsError` if that cannot work."""
    from mcp.client.oauth import InMemoryOAuthStore

    from sayso.adapters.mcp.oauth import ISSUER_HASH, OAuthClient

    entry = settings.mcp[name]
    secret = entry.oauth.client_secret
    options = dict(entry.oauth) | {"client_secret": secret.get_secret_value() if secret else None}
    if entry.personal:
        base = gateway_url(name, settings, port) + connect_links.PATH
        options["redirect_uri"] = f"{base}/{ISSUER_HASH}/callback"
    client = OAuthClient(url=entry.url or "", **options)
    try:
        client.auth(InMemoryOAuthStore(), name)
    except ValueError as error:
        raise SettingsError(f"mcp.{name}: {secrets.mask(str(error))}.") from None
    return client


def http_endpoint(name: str, settings: Settings, auth: "httpx2.Auth | None") -> "Endpoint":
    from sayso.adapters.mcp.http import HttpEndpoint

    entry = settings.mcp[name]
    sse = entry.transport == "sse"
    return HttpEndpoint(name, entry.url or "", entry.headers, auth, sse=sse, timeout=entry.timeout)


async def find_redirect_uri(name: str, settings: Settings, secrets: Secrets) -> str:
    """Check that people could sign in to a personal server, and return where that returns to.

    Raises `Conflict` with the reason if they could not.
    """
    from sayso.adapters.mcp.oauth import check_sign_in

    endpoint = partial(http_endpoint, name, settings)
    client, seconds = oauth_client(name, settings, secrets), settings.mcp[name].start_timeout
    return await check_sign_in(client, endpoint, seconds)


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


def personal_server(name: str, settings: Settings, engine: Engine, port: int) -> "PersonalServer":
    from sayso.adapters.mcp.personal import PersonalServer

    return PersonalServer(
        _terms(name, settings),
        oauth_client(name, settings, engine.config.secrets, port),
        partial(http_endpoint, name, settings),
        engine,
        gateway_url(name, settings, port),
    )


def _terms(name: str, settings: Settings) -> "McpSettings":
    from sayso.adapters.mcp.tool import McpSettings

    entry = settings.mcp[name]
    return McpSettings(
        name,
        tuple(entry.tools),
        frozenset(entry.tenants),
        entry.trust_hints,
        entry.forward_token,
        entry.timeout,
        entry.start_timeout,
        local=not entry.url,
    )


def _endpoint(name: str, settings: Settings, secrets: Secrets) -> "Endpoint":
    from sayso.adapters.mcp.stdio import StdioEndpoint

    entry = settings.mcp[name]
    if entry.url:
        return http_endpoint(name, settings, account(name, settings, secrets))
    command = [
        f"{Path.home()}{word[1:]}" if word.startswith("~/") else word
        for word in (entry.command or "", *entry.args)
    ]
    return StdioEndpoint(command, entry.env, entry.cwd, secrets)
