"""Tries a model, a channel or an MCP server, for `sayso doctor`, `sayso init` and the console."""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import replace
from logging.handlers import BufferingHandler
from urllib.parse import urlsplit
from urllib.request import getproxies

import aiohttp

from sayso import datadir
from sayso.channels.port import ChannelError
from sayso.config import Settings, SettingsError
from sayso.config.models import ModelSettings
from sayso.config.registry import LocalProvider
from sayso.runtime.core.diagnostics import Finding
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import Message
from sayso.runtime.models.adaptations import Adaptations
from sayso.runtime.models.router import Silent
from sayso.runtime.ports.model import KeyRefused, ModelError, Request
from sayso.runtime.ports.tool import ToolSpec
from sayso.runtime.tools.toolbox import Toolbox
from sayso.wiring import channels, mcp, models, people
from sayso.wiring.guard import BadRule

Findings = AsyncIterator[Finding]

TIMEOUT_SECONDS = 60
TEST_REQUEST = Request(
    [Message("system", "You are being tested."), Message("user", "Call the tool ping now.")],
    [ToolSpec("ping", "Shows that tools work.", {"type": "object", "properties": {}})],
)


@contextlib.contextmanager
def warnings_of(part: str) -> Iterator[list[logging.LogRecord]]:
    """Capture the warnings that a module of `sayso.wiring` logs."""
    logger, handler = logging.getLogger(f"sayso.wiring.{part}"), BufferingHandler(10_000)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


async def model(settings: Settings, name: str) -> Findings:
    entry = settings.models[name]
    if isinstance(provider := entry.spec, LocalProvider):
        yield provider.diagnose()
        return
    client = provider.create(entry, None)
    try:
        with warnings_of("models") as logged:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                reply = await client.complete(TEST_REQUEST, Silent())
                await models.FactFinder(entry, Adaptations())(load=True)
    except KeyRefused as error:
        yield Finding("problem", str(error), key="api_key")
    except ModelError as error:
        fix = f"Check the model's name, and that {entry.address} is right and can be reached."
        if getproxies().keys() & {"all", urlsplit(entry.address).scheme}:
            fix += " A proxy is set: to go round it, list the host in NO_PROXY."
        explained = re.search("cannot call tools|Responses API|needs a workspace", str(error))
        yield Finding("problem", str(error), None if explained else fix)
    except TimeoutError:
        text = f"{client.name} did not answer within {TIMEOUT_SECONDS} s."
        yield Finding("problem", text, "If its server is still loading it, try again.")
    else:
        if reply.message.calls:
            yield Finding("ok", Text("{model} answers, and calls tools.", model=client.name))
        else:
            text = f"{client.name} answers, but did not call the tool that it was told to call."
            yield Finding("warning", text, "Choose a model that is trained to call tools.")
        for record in logged:
            yield Finding("warning", record.getMessage())
    finally:
        await client.close()


async def list_models(entry: ModelSettings, seconds: float) -> list[str]:
    """Return the names of the models at an entry's server. Raises `Invalid` with the reason."""
    url, headers = entry.hosted.listing(entry)
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(seconds), trust_env=True) as http,
            # A redirect could carry the key to another server.
            http.get(
                url, headers=headers, params=entry.endpoint.query, allow_redirects=False
            ) as response,
        ):
            if response.status in (401, 403):
                raise Invalid("The server refused the key.", field="api_key")
            names = [str(model["id"]) for model in (await response.json())["data"]]
    except (aiohttp.ClientConnectionError, TimeoutError):
        raise Invalid("The server could not be reached.", field="base_url") from None
    except (aiohttp.ClientError, ValueError, LookupError, TypeError):
        why = "The server gave no list of models. Check the address, or type the model's name."
        raise Invalid(why, field="base_url") from None
    return sorted(filter(str.isprintable, names))


async def channel(settings: Settings, name: str, *, alone: bool) -> Findings:
    client = channels.create_channel(name, settings.channels[name])
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            async for finding in client.check(alone=alone):
                yield finding
            for group in people.platform_groups(settings, name):
                yield await client.check_group(group)
    except (ChannelError, TimeoutError) as error:
        fix = "Check the network, and any proxy or api_base that is set."
        yield Finding("problem", f"{str(error).rstrip('.') or 'No answer came'}.", fix)
    finally:
        await client.close()


async def mcp_server(settings: Settings, name: str, secrets: Secrets, fix: str | None) -> Findings:
    """`fix` is the advice for a server that does not work."""
    server = mcp.server(name, settings, Toolbox(), secrets)
    await server.probe()
    state, *flaws = server.conditions()
    if state.problem:
        yield Finding("problem", Text("It is not working: {problem}", problem=state.problem), fix)
        return
    yield Finding("ok", Text("It answers: {about}.", about=state.about))
    for flaw in flaws:
        yield Finding("warning", f"{flaw.name} is left out: {flaw.problem}")
    for rule in mcp.unmatched_rules(settings, server):
        advice = f"`sayso mcp list {name}` shows its tools."
        yield Finding("warning", f"{rule.name} ({rule.about}): {rule.problem}.", advice)


async def collect(findings: Findings) -> list[Finding]:
    """Collect a check's findings. An error becomes a finding, so that other checks continue."""
    found = []
    try:
        async for finding in findings:
            found.append(finding)
    except (datadir.CannotStart, SettingsError, BadRule) as error:
        found.append(Finding("problem", str(error)))
    except Exception as error:
        found.append(Finding("problem", f"The check failed: {type(error).__name__}: {error}"))
    return found


def masked(findings: Iterable[Finding], secrets: Secrets) -> list[Finding]:
    mask = secrets.mask
    return [replace(f, text=mask(f.text), fix=f.fix and mask(f.fix)) for f in findings]
