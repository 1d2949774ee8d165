"""Choose the checks that `sayso doctor` needs for these settings, and run them concurrently."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from sayso.cli.running_gateway import ANSWER_SECONDS, RUN_RELOAD, compare_settings, find_gateways
from sayso.cli.setup import checks, coding_agents
from sayso.config import Settings
from sayso.config.services import Knowledge
from sayso.runtime.core.diagnostics import Finding
from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import DEFAULT_TENANT, Json
from sayso.web.listener import Port
from sayso.wiring import connection_checks, mcp, people, stand_ins, tools
from sayso.wiring.connection_checks import Findings, collect
from sayso.wiring.guard import guard


@dataclass(frozen=True)
class GatewayStatus:
    """What is known about a gateway that may be running with these settings."""

    locked: bool  # A gateway on this machine is using the data.
    anywhere: bool  # A gateway on any machine is using the data.
    health: Json | None  # The answer of `/readyz`, if a Sayso listens on the port.

    def state_of(self, *path: str) -> str | None:
        """Return what `/readyz` says at these keys, if the gateway is the one with this data."""
        state: Any = self.health if self.locked else None
        for key in path:
            state = (state or {}).get(key)
        return str(state) if state else None


async def examine(
    settings: Settings, folder: Path, secrets: Secrets
) -> AsyncIterator[tuple[str, list[Finding]]]:
    """Yield the name and the findings of each part, in a fixed order."""
    running = GatewayStatus(
        *await asyncio.to_thread(find_gateways, settings), await _health(settings)
    )
    parts = {
        ".env": _as_async(checks.dotenv(folder / ".env")),
        "data": _as_async(checks.data(settings)),
        "database": checks.postgres(settings),
        "redis": checks.redis(settings),
        "rocketmq": checks.rocketmq(settings, running.state_of("rocketmq")),
        "server": _as_async(_port(settings, running)),
        "settings in force": _settings_in_force(settings, running),
        "sso": checks.single_sign_on(settings),
        "sandbox": _as_async(checks.sandbox(settings)),
        "workspaces": _as_async(checks.copies(settings)),
        "extras": _as_async(checks.missing_extras(settings)),
        "tools": _tools(settings),
        "knowledge": checks.embeddings(settings),
        **{f"models.{name}": connection_checks.model(settings, name) for name in settings.models},
        "coding agents": coding_agents.overview(settings),
        **{f"coding_agents.{n}": coding_agents.trial(settings, n) for n in settings.coding_agents},
        **{f"channels.{name}": _channel(settings, name, running) for name in settings.channels},
        **{f"mcp.{name}": _mcp(settings, name, running, secrets) for name in settings.mcp},
    }
    async with asyncio.TaskGroup() as group:
        tasks = {part: group.create_task(collect(found)) for part, found in parts.items()}
        for part, task in tasks.items():
            yield part, await task


async def _as_async(findings: Iterable[Finding]) -> Findings:
    for finding in findings:
        yield finding


async def _settings_in_force(settings: Settings, running: GatewayStatus) -> Findings:
    if running.locked and running.health:
        findings = await compare_settings(settings)
        for finding in findings or [Finding("ok", "The running gateway uses these settings.")]:
            yield finding


async def _health(settings: Settings) -> Json | None:
    timeout = aiohttp.ClientTimeout(ANSWER_SECONDS)
    url = f"{settings.server.url()}/readyz"
    with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
        async with aiohttp.request("GET", url, timeout=timeout, allow_redirects=False) as response:
            health: Json = (await response.json())["data"]
            return health if "store" in health and "channels" in health else None
    return None


def _port(settings: Settings, running: GatewayStatus) -> Iterator[Finding]:
    server = settings.server
    if running.locked and running.health:
        yield Finding("ok", f"Sayso is running at {server.url()}")
        if running.health["store"] != "ok":
            yield Finding("problem", running.health["store"])
        return
    if running.health and settings.postgres and running.health["store"] != "ok":
        yield Finding("problem", f"The Sayso at {server.url()} says: {running.health['store']}")
        return
    if running.health:
        text = f"A Sayso with another data_dir is using port {server.port}."
        yield Finding("problem", text, "Stop it, or set another as [server] port.")
        return
    if running.locked:
        text = f"A Sayso is using this data, but does not answer at {server.url()}"
        yield Finding("warning", text, "It may be starting. If the port has changed, restart it.")
    with Port(server.host, server.port) as trial:
        if trial.problem:
            yield Finding("problem", trial.problem)
        elif not running.locked:
            yield Finding("ok", f"Port {server.port} is free. Sayso is not running.")


async def _tools(settings: Settings) -> Findings:
    # The sandbox and the embeddings have their own checks, and their errors must not end this one.
    unconfined = settings.shell.model_copy(update={"sandbox": "off"})
    settings = settings.model_copy(update={"shell": unconfined, "knowledge": Knowledge()})
    with contextlib.redirect_stdout(sys.stderr):  # A tool's file may print as it loads.
        toolbox = tools.toolbox(settings)
    conditions = toolbox.conditions(DEFAULT_TENANT)
    for condition in conditions:
        if condition.problem:
            text = f"{condition.name} ({condition.kind}) is broken: {condition.problem}"
            fix = "Correct it, or take it away. Until then Sayso runs without it."
            yield Finding("problem", text, fix)
    if settings.skills_dir:
        count = sum(condition.kind == "skill" and not condition.problem for condition in conditions)
        yield Finding("ok" if count else "warning", f"Skills in {settings.skills_dir}: {count}.")
    stand_ins.add_search_tools(toolbox)
    with connection_checks.warnings_of("guard") as logged:
        guard(settings, toolbox)
    for record in logged:
        yield Finding("warning", record.getMessage())
    yield Finding("ok", f"Tools: {len(toolbox)}. Guard rules: {len(settings.guard)}.")


async def _channel(settings: Settings, name: str, running: GatewayStatus) -> Findings:
    faulty = False
    alone = not (running.anywhere or running.health)
    async for finding in connection_checks.channel(settings, name, alone=alone):
        faulty |= finding.status == "problem"
        yield finding
    state = running.state_of("channels", name)
    for group in () if faulty else people.platform_groups(settings, name):
        if why := running.state_of("groups", f"{name}:{group}"):
            yield Finding("problem", f"The running gateway cannot look up {group}: {why}.")
    if state == "ok":
        yield Finding("ok", "The running gateway is connected.")
    elif state and not faulty:
        fix = "If that has been put right, restart it."
        yield Finding("problem", f"The running gateway says: {state}.", fix)
    elif running.locked and running.health and not state:
        yield Finding("warning", "The running gateway does not have this channel.", RUN_RELOAD)


async def _mcp(settings: Settings, name: str, running: GatewayStatus, secrets: Secrets) -> Findings:
    if not settings.mcp[name].enabled:
        return
    if settings.mcp[name].personal:
        try:
            redirect = await mcp.find_redirect_uri(name, settings, secrets)
        except Conflict as problem:
            fix = f"Correct [mcp.{name}], or set enabled = false there."
            yield Finding("problem", f"Nobody can sign in. {secrets.mask(str(problem))}", fix)
        else:
            yield Finding("ok", f"Each person signs in, and then returns to {redirect}")
        if warning := mcp.reach_warning(settings):
            yield Finding("warning", warning, mcp.SET_PUBLIC_URL)
        return
    # A second copy of the server could conflict with the first over its files.
    if running.state_of("mcp", name) == "ok":
        yield Finding("ok", "The running gateway is connected.")
        return
    fix = f"Correct [mcp.{name}], or set enabled = false there."
    async for finding in connection_checks.mcp_server(settings, name, secrets, fix):
        yield finding
