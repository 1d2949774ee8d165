"""The gateway: the one place where the parts are wired together, started and stopped."""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from sayso import datadir
from sayso.adapters.backups import LocalBackups
from sayso.adapters.telemetry.metrics import Metrics
from sayso.channels.runner import ChannelRunner
from sayso.config import Settings
from sayso.runtime.admin import tokens
from sayso.runtime.approvals import call_audit
from sayso.runtime.core.faults import Faults
from sayso.runtime.core.limits import Limits
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.workspaces import Workspaces
from sayso.runtime.engine import Engine
from sayso.runtime.people.identity import People, Roster
from sayso.runtime.ports.tool import Tool
from sayso.runtime.unit_of_work import Configuration
from sayso.web.listener import Port, Server
from sayso.wiring import (
    backends,
    channels,
    encryption,
    files,
    knowledge,
    mcp,
    models,
    schedules,
    telemetry,
)
from sayso.wiring.agents import offered, references
from sayso.wiring.guard import guard, warn_of_unknown_agents
from sayso.wiring.tools import toolbox

log = logging.getLogger(__name__)

Say = Callable[[str], None]
FLUSH_SECONDS = 5  # For the outbox, at shutdown.


@dataclass(frozen=True, slots=True)
class Gateway:
    engine: Engine
    channels: list[ChannelRunner]
    url: str | None  # None while the port is taken, and where none is served.


@dataclass(frozen=True, slots=True)
class Guest:
    """What differs when we run inside another program."""

    tools: Sequence[Tool]
    http: bool


ON_OUR_OWN = Guest(tools=(), http=True)


@contextlib.asynccontextmanager
async def running(
    settings: Settings, secrets: Secrets, say: Say, guest: Guest = ON_OUR_OWN
) -> AsyncIterator[Gateway]:
    """Everything, started. Leaving drains the runs, flushes the outbox, then disconnects.

    Until then clicks and `/stop` work, and new messages are stored for the next start.
    """
    async with contextlib.AsyncExitStack() as stack:
        base = await stack.enter_async_context(backends.opened(settings, secrets, say))
        secrets.add(admin_token := datadir.admin_token(settings))
        port = stack.enter_context(_port(settings, guest.http))
        engine = await stack.enter_async_context(_engine(settings, secrets, say, base, guest.tools))
        # Every SDK is imported before any connects: a slow import would miss others' deadlines.
        links = [await channels.link(engine, name, settings) for name in settings.channels]
        servers = mcp.servers(settings, engine.config.tools, secrets)
        metrics = await stack.enter_async_context(telemetry.watched(settings, engine))
        for link in links:
            stack.push_async_callback(link.channel.close)
        await _start(engine, settings, datadir.node_name(port.number), admin_token)

        faults = engine.node.faults
        standing = [engine.run(), *(_contained(faults, server) for server in servers)]
        standing += [_find_facts(engine, name) for name in settings.models]
        if base.redis and not settings.postgres:
            standing.append(faults.supervise("sweep", engine.sweep))
        if guest.http:
            web = partial(_web, settings, engine, base, metrics, admin_token)
            standing.append(faults.supervise("the web server", partial(port.serve, web)))
        await stack.enter_async_context(_tasks(*standing))

        stack.push_async_callback(port.stop)
        stack.push_async_callback(lambda: asyncio.gather(*(k.flush(FLUSH_SECONDS) for k in links)))
        stack.push_async_callback(engine.drain, settings.server.drain)
        url = settings.server.url(port.number) if guest.http and not port.problem else None
        yield Gateway(engine, links, url)


@contextlib.contextmanager
def _port(settings: Settings, http: bool) -> Iterator[Port]:
    port = Port(settings.server.host, settings.server.port)
    if (hooked := settings.hooked) and not http:
        raise datadir.CannotStart(f"channels.{hooked[0]} has a webhook, so pass http=True.")
    with port if http else contextlib.nullcontext():
        if port.problem:
            if hooked or not settings.channels:
                raise datadir.CannotStart(port.problem)
            log.error("%s The chat channels go on.", port.problem)
        yield port


@contextlib.asynccontextmanager
async def _engine(
    settings: Settings, secrets: Secrets, say: Say, base: backends.Backends, own: Sequence[Tool]
) -> AsyncIterator[Engine]:
    tools = toolbox(settings, own)
    library = knowledge.library(settings, base.store, base.node, tools)
    rules = guard(settings, tools)
    rosters = {
        name: Roster(frozenset(channel.admins), frozenset(channel.allow), offered(channel))
        for name, channel in settings.channels.items()
    }
    named = {name: workspace.path for name, workspace in settings.workspaces.items()}
    served = {name: workspace.tenants for name, workspace in settings.workspaces.items()}
    workspaces = Workspaces(settings.data_dir / "workspaces", named, served)
    async with models.opened(settings, tools, say) as opened:
        say(f"Data: {settings.data_dir}")
        config = Configuration(
            limits=Limits(
                **dict(settings.limits),
                approval_timeout=settings.approvals.timeout,
                max_file_bytes=settings.files.max_bytes,
            ),
            secrets=secrets,
            cipher=datadir.cipher(settings),
            people=People(rosters),
            workspaces=workspaces,
            models=opened,
            tools=tools,
            calendar=schedules.calendar(settings),
            languages=settings.languages,
        )
        yield Engine(
            config,
            store=base.store,
            queue=base.queue,
            node=base.node,
            guard=rules,
            unpacker=files.unpacker(settings, base.store, workspaces),
            knowledge=library,
            backups=LocalBackups(settings.data_dir),
            agent_references=references(settings),
        )


async def _start(engine: Engine, settings: Settings, node: str, admin_token: str) -> None:
    await engine.node.join(node)
    await encryption.check_key(settings, engine.store, engine.config.cipher, engine.node.id)
    await engine.config.models.recall(engine.store)
    await engine.write(lambda work: call_audit.policy(work, settings.policy))
    await engine.write(lambda work: tokens.note_admin_token(work.tx, admin_token))
    await engine.start()
    warn_of_unknown_agents(settings, await engine.read(lambda tx: tx.agents.find()))


def _web(
    settings: Settings, engine: Engine, base: backends.Backends, metrics: Metrics, admin_token: str
) -> Server:
    from sayso.web import app, server

    made = app.create_app(engine, admin_token)
    made.config.update(METRICS_TOKEN=settings.telemetry.token, HOOKED=settings.hooked)
    made.extensions.update(metrics=metrics.render, redis=base.redis)
    return server.Server(made)


async def _find_facts(engine: Engine, model: str) -> None:
    """Look up a model's window and price in the background, so that the start does not wait."""
    with engine.node.faults.contained("looking up a model", math.inf):
        await engine.config.models.find_facts(model, load=False)


async def _contained(faults: Faults, server: Coroutine[Any, Any, None]) -> None:
    """An MCP server's task reconnects by itself. If it dies even so, the rest goes on."""
    with faults.contained("an MCP server", math.inf):
        await server


@contextlib.asynccontextmanager
async def _tasks(*work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Standing tasks. Each survives its own errors, so only a `Fatal` one stops the gateway."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in work]
            yield
            for task in tasks:
                task.cancel()
    except ExceptionGroup as errors:  # The caller's own error reaches it as it was raised.
        error: Exception = errors
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None
