"""Every check that these settings call for, side by side."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from sayso import datadir
from sayso.adapters.store.database import UnusableDatabase
from sayso.adapters.store.sqlite import SqliteStore
from sayso.cli.setup import checks
from sayso.cli.setup.checks import Findings
from sayso.config import Settings, SettingsError
from sayso.config.knowledge import Knowledge
from sayso.runtime.core.diagnostics import Finding
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import DEFAULT_TENANT, Json
from sayso.runtime.node.hub import Hub
from sayso.runtime.node.local import LocalNode
from sayso.runtime.tools.toolbox import Toolbox
from sayso.web.listener import Port
from sayso.wiring import knowledge, mcp, tools
from sayso.wiring.guard import BadRule, guard

ANSWER_SECONDS = 5


@dataclass(frozen=True)
class Running:
    """What is known of a gateway that may be at work."""

    locked: bool  # Some process holds the data.
    anywhere: bool  # That one, or a node elsewhere.
    health: Json | None  # What `/readyz` says, if a Sayso answers on the port.

    def says(self, kind: str, name: str) -> str | None:
        state: str | None = (self.health or {}).get(kind, {}).get(name)
        return state if self.locked else None


async def examine(
    settings: Settings, folder: Path, secrets: Secrets
) -> AsyncIterator[tuple[str, list[Finding]]]:
    """Each part's name and findings, in a fixed order."""
    running = Running(*await asyncio.to_thread(_locked, settings), await _health(settings))
    parts = {
        ".env": _each(checks.dotenv(folder / ".env")),
        "data": _each(checks.data(settings)),
        "database": checks.postgres(settings),
        "redis": checks.redis(settings),
        "server": _each(_port(settings, running)),
        "sandbox": _each(checks.sandbox(settings)),
        "extras": _each(checks.absent_extras(settings)),
        "tools": _tools(settings),
        "knowledge": checks.embeddings(settings),
        **{f"models.{name}": checks.model(settings, name) for name in settings.models},
        **{f"channels.{name}": _channel(settings, name, running) for name in settings.channels},
        **{f"mcp.{name}": _mcp(settings, name, running, secrets) for name in settings.mcp},
    }
    async with asyncio.TaskGroup() as group:
        tasks = {part: group.create_task(gathered(found)) for part, found in parts.items()}
        for part, task in tasks.items():
            yield part, await task


async def gathered(findings: Findings) -> list[Finding]:
    """A check that breaks is a finding too, and the others go on."""
    found = []
    try:
        async for finding in findings:
            found.append(finding)
    except (datadir.CannotStart, SettingsError, BadRule) as error:
        found.append(Finding("problem", str(error)))
    except Exception as error:
        found.append(Finding("problem", f"The check failed: {type(error).__name__}: {error}"))
    return found


async def _each(findings: Iterable[Finding]) -> Findings:
    for finding in findings:
        yield finding


def _locked(settings: Settings) -> tuple[bool, bool]:
    """Whether it is running here, and anywhere. The data's own checks tell of what goes wrong."""
    if settings.postgres:
        from sayso.adapters.store.postgres import database

        try:
            nodes = database.nodes(settings.postgres)
        except UnusableDatabase:
            return False, True  # Nodes may hold the channels, which must not be disturbed.
        return datadir.node_name(settings.server.port) in nodes, bool(nodes)
    with contextlib.suppress(OSError, datadir.CannotStart):
        return (here := settings.database.exists() and datadir.locked(settings)), here
    return False, False


async def _health(settings: Settings) -> Json | None:
    timeout = aiohttp.ClientTimeout(ANSWER_SECONDS)
    url = f"{settings.server.url()}/readyz"
    with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
        async with aiohttp.request("GET", url, timeout=timeout, allow_redirects=False) as response:
            health: Json = (await response.json())["data"]
            return health if "store" in health and "channels" in health else None
    return None


def _port(settings: Settings, running: Running) -> Iterator[Finding]:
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
    # The sandbox and the embeddings have their own checks, and must not end this one.
    unconfined = settings.shell.model_copy(update={"sandbox": "off"})
    settings = settings.model_copy(update={"shell": unconfined, "knowledge": Knowledge()})
    with contextlib.redirect_stdout(sys.stderr):  # A tool's file may print as it loads.
        toolbox = tools.toolbox(settings)
    conditions = toolbox.conditions(DEFAULT_TENANT)
    for one in conditions:
        if one.problem:
            fix = "Correct it, or take it away. Until then Sayso runs without it."
            yield Finding("problem", f"{one.name} ({one.kind}) is broken: {one.problem}", fix)
    if settings.skills_dir:
        count = sum(one.kind == "skill" and not one.problem for one in conditions)
        yield Finding("ok" if count else "warning", f"Skills in {settings.skills_dir}: {count}.")
    unused = SqliteStore(Path(":memory:"))
    knowledge.library(
        settings, unused, LocalNode(Hub(Secrets()), 1), toolbox
    )  # Rules may name its tool.
    await unused.close()
    with checks.warnings_of("guard") as logged:
        guard(settings, toolbox)
    for record in logged:
        yield Finding("warning", record.getMessage())
    yield Finding("ok", f"Tools: {len(toolbox)}. Guard rules: {len(settings.guard)}.")


async def _channel(settings: Settings, name: str, running: Running) -> Findings:
    faulty = False
    alone = not (running.anywhere or running.health)
    async for finding in checks.channel(settings, name, alone=alone):
        faulty |= finding.status == "problem"
        yield finding
    state = running.says("channels", name)
    if state == "ok":
        yield Finding("ok", "The running gateway is connected.")
    elif state and not faulty:
        fix = "If that has been put right, restart it."
        yield Finding("problem", f"The running gateway says: {state}.", fix)
    elif running.locked and running.health and not state:
        yield Finding("warning", "The running gateway does not have this channel.", "Restart it.")


async def _mcp(settings: Settings, name: str, running: Running, secrets: Secrets) -> Findings:
    if not settings.mcp[name].enabled:
        return
    if running.says("mcp", name) == "ok":  # A second copy could fight the first for its files.
        yield Finding("ok", "The running gateway is connected.")
        return
    server = mcp.server(name, settings, Toolbox(), secrets)
    await server.probe()
    state, *flaws = server.conditions()
    if state.problem:
        fix = f"Correct [mcp.{name}], or set enabled = false there."
        yield Finding("problem", f"It is not working: {state.problem}", fix)
        return
    yield Finding("ok", f"It answers: {state.about}.")
    for flaw in flaws:
        yield Finding("warning", f"{flaw.name} is left out: {flaw.problem}")
    for rule in mcp.idle_rules(settings, server):
        fix = f"`sayso mcp list {name}` shows its tools."
        yield Finding("warning", f"{rule.name} ({rule.about}): {rule.problem}.", fix)
