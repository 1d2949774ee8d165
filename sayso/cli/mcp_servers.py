"""Lists MCP servers, and signs in and out of them. It works with or without a running gateway."""

import asyncio
import logging
import textwrap
from collections.abc import Coroutine
from typing import Any

import typer
from mcp.client import oauth

from sayso.adapters.mcp.oauth import find_challenge
from sayso.adapters.mcp.server import McpServer
from sayso.cli.output import printable, say, say_json
from sayso.config import Settings
from sayso.runtime.core.errors import Conflict, Invalid, NotFound
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import Json
from sayso.runtime.tools.toolbox import Toolbox
from sayso.wiring import mcp

# Nothing listens at this address. The browser only has to show it, so that it can be pasted.
PASTED_REDIRECT = "http://127.0.0.1:18089/{issuer_hash}/callback"


def show(settings: Settings, only: str | None, *, as_json: bool = False) -> bool:
    """Print the servers and their tools, and return whether all of them work."""
    if only:
        _check_name(settings, only)
    elif not (settings.mcp or as_json):
        say("There are no MCP servers. Add [mcp.NAME] or mcp_file to the settings.")
    names, secrets = [only] if only else list(settings.mcp), Secrets(settings.secrets)
    enabled = [name for name in names if settings.mcp[name].enabled]
    personal = [name for name in enabled if settings.mcp[name].personal]
    servers = [
        mcp.server(name, settings, Toolbox(), secrets) for name in enabled if name not in personal
    ]
    problems: dict[str, str | None] = dict.fromkeys(personal)

    async def check_personal(name: str) -> None:
        try:
            await mcp.find_redirect_uri(name, settings, secrets)
            line = f"{name}: each person signs in, and gets the tools of their own account"
        except Conflict as problem:
            problems[name] = secrets.mask(str(problem))
            line = f"{name} is not working. {problems[name]}"
        if not as_json:
            say(printable(line))

    async def check(server: McpServer) -> None:
        await server.probe()
        if as_json:
            return
        lines = _lines(server, long=bool(only))
        lines += [
            f"  {c.name} ({c.about}): {c.problem}" for c in mcp.unmatched_rules(settings, server)
        ]
        say("\n".join(map(printable, lines)))

    async def check_all() -> None:
        await asyncio.gather(*map(check, servers), *map(check_personal, personal))

    _run(check_all())
    disabled = [name for name in names if name not in enabled]
    if as_json:
        views = list(map(_view, servers))
        for name, problem in problems.items():
            state = {"name": name, "enabled": True, "personal": True, "problem": problem}
            views.append(state | {"tools": [], "leftOut": {}})
        say_json([*views, *({"name": name, "enabled": False} for name in disabled)])
    elif disabled:
        say("\n".join(f"{name}: switched off" for name in disabled))
    return not (any(server.problem for server in servers) or any(problems.values()))


def login(settings: Settings, name: str, *, paste: bool) -> None:
    secrets = Secrets(settings.secrets)
    account = _account(settings, name, secrets)
    server = mcp.server(name, settings, Toolbox(), secrets)
    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)

    async def sign_in() -> None:
        challenge = await find_challenge(server.endpoint, server.settings.start_timeout)
        if paste:
            redirect = settings.mcp[name].oauth.redirect_uri or PASTED_REDIRECT
            request = await account.start_authorization(
                challenge, session_id=name, redirect_uri=redirect
            )
            say(f"Open this in any browser, and sign in:\n  {request.url}")
            address = typer.prompt("It ends on a page that cannot load. Paste that page's address")
            await account.finish_authorization(address.strip(), session_id=name)
        else:
            await oauth.authorize_in_browser(account, challenge)
        await server.probe()

    _run(sign_in())
    if server.problem:
        raise Invalid(f"Signed in to {name}, but {server.problem}.")
    say(f"Signed in to {name}. Tools: {len(server.tools)}.")


def logout(settings: Settings, name: str) -> None:
    account = _account(settings, name, Secrets(settings.secrets))

    async def sign_out() -> None:
        if await account.get_tokens() is None:
            say(f"{name} is not signed in.")
        elif await account.delete_tokens():
            say(f"Signed out of {name}, which revoked the tokens.")
        else:
            say(f"Signed out of {name}. It did not revoke the tokens; they are deleted here.")

    _run(sign_out())


def _run(work: Coroutine[Any, Any, None]) -> None:
    logging.disable()  # Each problem is printed instead.
    try:
        asyncio.run(work)
    except oauth.PreRegistrationRequiredError as error:
        raise Invalid(
            f"{error.issuer} registers no clients by itself. Register one there, and give its "
            "issuer, client_id, client_secret and redirect_uri under [mcp.NAME.oauth]."
        ) from None
    except oauth.OAuthError as error:
        raise Invalid(printable(f"The sign-in failed: {error}.")) from None
    finally:
        logging.disable(logging.NOTSET)


def _lines(server: McpServer, *, long: bool) -> list[str]:
    state, *flaws = server.conditions()
    if state.problem:
        return [f"{state.name} is not working: {state.problem}"]
    lines = [f"{state.name}: {state.about}"]
    for name, tool in server.tools.items():
        about = textwrap.shorten(tool.spec.description, 100, placeholder="…") if long else ""
        reads = " (reads)" if tool.spec.read_only else ""
        lines.append(f"  {name}{reads}  {about}".rstrip())
    return lines + [f"  {flaw.name} is left out: {flaw.problem}" for flaw in flaws]


def _view(server: McpServer) -> Json:
    tools = [
        {"name": name, "description": tool.spec.description, "readOnly": tool.spec.read_only}
        for name, tool in server.tools.items()
    ]
    state = {"name": server.settings.name, "enabled": True, "problem": server.problem}
    return state | {"tools": tools, "leftOut": server.flaws}


def _account(settings: Settings, name: str, secrets: Secrets) -> oauth.UserAuth:
    _check_name(settings, name)
    if settings.mcp[name].personal:
        raise Invalid(
            f"{name} has no shared account. Each person signs in from their chat, "
            "and signs out with /connections."
        )
    if (account := mcp.account(name, settings, secrets)) is None:
        raise Invalid(f"{name} takes no sign-in: that is for a url with no Authorization header.")
    return account


def _check_name(settings: Settings, name: str) -> None:
    if name not in settings.mcp:
        known = ", ".join(settings.mcp) or "none"
        raise NotFound(f"There is no MCP server called {name!r}. The servers are: {known}.")
