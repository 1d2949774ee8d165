"""Assemble a gateway from its parts, start it and stop it."""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from sayso import datadir
from sayso.adapters.backups import LocalBackups
from sayso.adapters.cron import CronCalendar
from sayso.adapters.telemetry.metrics import Metrics
from sayso.channels.runner import ChannelRunner
from sayso.config import Settings
from sayso.runtime.admin import first_workspace, tokens
from sayso.runtime.approvals import call_audit, own_schedules
from sayso.runtime.core.faults import Faults
from sayso.runtime.core.limits import Limits
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.engine import Engine
from sayso.runtime.ports.tool import Tool
from sayso.runtime.unit_of_work import Configuration
from sayso.web.listener import HttpServer, Port
from sayso.wiring import backends, channels, mcp, models, services
from sayso.wiring.guard import agent_references, guard, warn_of_unknown_agents
from sayso.wiring.instructions import instructions_reader
from sayso.wiring.people import people
from sayso.wiring.shell import connect_shell
from sayso.wiring.tools import toolbox
from sayso.wiring.workspaces import build_workspaces, snapshots_of

log = logging.getLogger(__name__)

Say = Callable[[str], None]
FLUSH_SECONDS = 5  # How long shutdown waits for the outbox to be sent.


@dataclass(frozen=True, slots=True)
class Gateway:
    engine: Engine
    channels: list[ChannelRunner]
    url: str | None  # None if the port is taken, or if HTTP is not served.


@dataclass(frozen=True, slots=True)
class HostOptions:
    """The options of a program that embeds the gateway."""

    tools: Sequence[Tool]
    http: bool


STANDALONE = HostOptions(tools=(), http=True)


@contextlib.asynccontextmanager
async def running(
    settings: Settings, secrets: Secrets, say: Say, guest: HostOptions = STANDALONE
) -> AsyncIterator[Gateway]:
    """Run a gateway for the length of an `async with`.

    Shutdown drains the runs, flushes the outbox and then disconnects. Until it disconnects, clicks
    and `/stop` still work, and new messages are stored for the next start.
    """
    async with contextlib.AsyncExitStack() as stack:
        backend = await stack.enter_async_context(backends.open_backends(settings, secrets, say))
        secrets.add(admin_token := datadir.admin_token(settings))
        port = stack.enter_context(_reserve_port(settings, guest.http))
        engine = await stack.enter_async_context(
            _open_engine(settings, secrets, say, backend, guest.tools)
        )
        connect_shell(engine)
        channels.connect_chat_tools(engine)
        # Import every SDK before any connects, or a slow import would make others miss deadlines.
        runners = [await channels.add_channel(engine, name, settings) for name in settings.channels]
        servers = mcp.server_tasks(settings, engine, port.number, say)
        metrics = await stack.enter_async_context(services.open_telemetry(settings, engine))
        for runner in runners:
            stack.push_async_callback(runner.channel.close)
        await _start(engine, settings, datadir.node_name(port.number), admin_token)

        faults = engine.node.faults
        tasks = [engine.run(), *(_run_mcp_server(faults, server) for server in servers)]
        tasks += [_find_facts(engine, name) for name in settings.models]
        if backend.redis and not settings.postgres:
            tasks.append(faults.supervise("sweep", engine.sweep))
        if guest.http:
            web = partial(_create_web_server, settings, engine, backend, metrics, admin_token)
            tasks.append(faults.supervise("the web server", partial(port.serve, web)))
        await stack.enter_async_context(_background_tasks(*tasks))

        stack.push_async_callback(port.stop)
        stack.push_async_callback(_flush_outboxes, runners)
        stack.push_async_callback(engine.drain, settings.server.drain)
        url = settings.server.url(port.number) if guest.http and not port.problem else None
        yield Gateway(engine, runners, url)


async def _flush_outboxes(runners: Sequence[ChannelRunner]) -> None:
    await asyncio.gather(*(runner.flush(FLUSH_SECONDS) for runner in runners))


@contextlib.contextmanager
def _reserve_port(settings: Settings, http: bool) -> Iterator[Port]:
    """Reserve the HTTP port. If it is taken, chat channels that need no webhook run without it."""
    port = Port(settings.server.host, settings.server.port)
    if (webhooks := settings.webhook_channels) and not http:
        raise datadir.CannotStart(f"channels.{webhooks[0]} has a webhook, so pass http=True.")
    if (personal := mcp.personal_names(settings)) and not http:
        raise datadir.CannotStart(
            f"People sign in to mcp.{personal[0]} in a browser, so pass http=True."
        )
    with port if http else contextlib.nullcontext():
        if port.problem:
            if webhooks or personal or not settings.channels:
                raise datadir.CannotStart(port.problem)
            log.error("%s The chat channels go on.", port.problem)
        yield port


@contextlib.asynccontextmanager
async def _open_engine(
    settings: Settings,
    secrets: Secrets,
    say: Say,
    backend: backends.Backends,
    program_tools: Sequence[Tool],
) -> AsyncIterator[Engine]:
    tools = toolbox(settings, program_tools)
    knowledge = services.knowledge_service(settings, backend.store, backend.node, tools)
    search = services.conversation_index(backend.store, backend.node, tools)
    rules = guard(settings, tools)
    workspaces = build_workspaces(settings)
    async with models.open_models(settings, tools, say) as router:
        say(f"Data: {settings.data_dir}")
        config = Configuration(
            limits=Limits(
                **dict(settings.limits),
                approval_timeout=settings.approvals.timeout,
                max_file_bytes=settings.files.max_bytes,
            ),
            secrets=secrets,
            cipher=datadir.cipher(settings),
            people=people(settings),
            workspaces=workspaces,
            snapshots=snapshots_of(tools),
            models=router,
            tools=tools,
            calendar=CronCalendar(settings.timezone),
            languages=settings.languages,
            timezone=ZoneInfo(settings.timezone) if settings.timezone else None,
            read_instructions=instructions_reader(settings),
            check_schedule=partial(own_schedules.check, rules, tools),
        )
        yield Engine(
            config,
            store=backend.store,
            queue=backend.queue,
            node=backend.node,
            guard=rules,
            unpacker=services.unpacker(settings, backend.store, workspaces),
            knowledge=knowledge,
            search=search,
            backups=LocalBackups(settings.data_dir),
            agent_references=agent_references(settings),
        )


async def _start(engine: Engine, settings: Settings, node: str, admin_token: str) -> None:
    await engine.node.join(node)
    await backends.check_key(settings, engine.store, engine.config.cipher, engine.node.id)
    await engine.config.models.load_adaptations(engine.store)
    await engine.write(lambda work: call_audit.record_policy(work, settings.policy))
    await engine.write(lambda work: tokens.record_admin_token(work.tx, admin_token))
    await engine.start()
    for name, workspace in settings.workspaces.items():
        if workspace.first_agent:
            await engine.write(partial(first_workspace.assign, name=name))
    warn_of_unknown_agents(settings, await engine.read(lambda tx: tx.agents.find()))


def _create_web_server(
    settings: Settings,
    engine: Engine,
    backend: backends.Backends,
    metrics: Metrics,
    admin_token: str,
) -> HttpServer:
    from sayso.web import app, server

    quart_app = app.create_app(engine, admin_token)
    quart_app.config.update(
        METRICS_TOKEN=settings.telemetry.token, HOOKED=settings.webhook_channels
    )
    quart_app.extensions.update(metrics=metrics.render, redis=backend.redis)
    return server.UvicornServer(quart_app)


async def _find_facts(engine: Engine, model: str) -> None:
    """Look up a model's window and price in the background, so that the start does not wait."""
    with engine.node.faults.isolate("looking up a model", math.inf):
        await engine.config.models.find_facts(model, load=False)


async def _run_mcp_server(faults: Faults, server: Coroutine[Any, Any, None]) -> None:
    """Run an MCP server's task, which reconnects by itself. Its death does not stop the rest."""
    with faults.isolate("an MCP server", math.inf):
        await server


@contextlib.asynccontextmanager
async def _background_tasks(*work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run background tasks. Each survives its own errors, so only `Fatal` stops the gateway."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in work]
            yield
            for task in tasks:
                task.cancel()
    except ExceptionGroup as errors:
        # Unwrap the group, so that the caller gets the original error.
        error: Exception = errors
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None
