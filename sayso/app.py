"""Assemble a gateway from its parts, start it and stop it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from sayso import datadir
from sayso.adapters.audit_search.index import StoredAuditIndex
from sayso.adapters.backups import LocalBackups
from sayso.adapters.telemetry.metrics import Metrics
from sayso.channels.runner import ChannelRunner
from sayso.config import Settings
from sayso.runtime.admin import tokens
from sayso.runtime.approvals import call_audit
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.engine import Engine
from sayso.runtime.ports.tool import Tool
from sayso.web.listener import HttpServer, Port
from sayso.wiring import backends, models, services
from sayso.wiring.configuration import configuration
from sayso.wiring.guard import agent_references, guard
from sayso.wiring.http_needs import why_http_is_needed
from sayso.wiring.live import LiveSettings
from sayso.wiring.stored_entries import combined
from sayso.wiring.tools import toolbox

log = logging.getLogger(__name__)

Say = Callable[[str], None]
FLUSH_SECONDS = 5  # How long shutdown waits for the outbox to be sent.


@dataclass(frozen=True, slots=True)
class Gateway:
    engine: Engine
    settings: LiveSettings
    url: str | None  # None if the port is taken, or if HTTP is not served.

    @property
    def channels(self) -> list[ChannelRunner]:
        return list(self.settings.channels.runners.values())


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
        has_http = guest.http and not port.problem
        file, stored = settings, backend.stored
        settings = combined(file, stored.entries, datadir.cipher(file), has_http=has_http)
        for secret in settings.secrets:
            secrets.add(secret)
        engine, loaded_models = await _build_engine(settings, secrets, say, backend, guest.tools)
        http_port = port.number if has_http else None
        live = LiveSettings(engine, file, stored, loaded_models, http_port, say)
        stack.push_async_callback(live.close)
        await live.open()
        metrics = await stack.enter_async_context(services.open_telemetry(settings, engine))
        await _start(engine, settings, datadir.node_name(port.number), admin_token)
        await live.start()

        faults = engine.node.faults
        tasks = [engine.run(), live.tasks.run()]
        if backend.brokers and not settings.postgres:
            tasks.append(faults.supervise("sweep", engine.sweep))
        if guest.http:
            web = partial(_create_web_server, live, engine, backend, metrics, admin_token)
            tasks.append(faults.supervise("the web server", partial(port.serve, web)))
        await stack.enter_async_context(_background_tasks(*tasks))

        stack.push_async_callback(port.stop)
        stack.push_async_callback(live.channels.flush, FLUSH_SECONDS)
        stack.push_async_callback(lambda: engine.drain(live.current.server.drain))
        yield Gateway(engine, live, settings.server.url(port.number) if has_http else None)


@contextlib.contextmanager
def _reserve_port(settings: Settings, http: bool) -> Iterator[Port]:
    """Reserve the HTTP port. If it is taken, chat channels that need no webhook run without it."""
    port = Port(settings.server.host, settings.server.port)
    if (why := why_http_is_needed(settings)) and not http:
        raise datadir.CannotStart(f"{why}, so pass http=True.")
    with port if http else contextlib.nullcontext():
        if port.problem:
            if why or not settings.channels:
                raise datadir.CannotStart(port.problem)
            log.error("%s The chat channels go on.", port.problem)
        yield port


async def _build_engine(
    settings: Settings,
    secrets: Secrets,
    say: Say,
    backend: backends.Backends,
    program_tools: Sequence[Tool],
) -> tuple[Engine, dict[str, models.LoadedModel]]:
    """Build the engine and its models, which the caller must close."""
    tools = toolbox(settings, program_tools)
    knowledge = services.knowledge_service(settings, backend.store, backend.node, tools)
    search = services.conversation_index(backend.store, backend.node, tools)
    rules, cipher = guard(settings, tools), datadir.cipher(settings)
    loaded_models = await models.load_models(settings, say, {})
    models.announce(loaded_models, say)
    say(f"Data: {settings.data_dir}")
    config = configuration(
        settings,
        secrets=secrets,
        cipher=cipher,
        guard=rules,
        models=models.router(loaded_models),
        tools=tools,
        built_in=tools,
    )
    engine = Engine(
        config,
        store=backend.store,
        queue=backend.queue,
        node=backend.node,
        guard=rules,
        unpacker=services.unpacker(settings, backend.store, config.workspaces),
        knowledge=knowledge,
        search=search,
        audit_index=StoredAuditIndex(backend.store),
        backups=LocalBackups(settings.data_dir),
        agent_references=agent_references(settings),
    )
    return engine, loaded_models


async def _start(engine: Engine, settings: Settings, node: str, admin_token: str) -> None:
    await engine.node.join(node)
    await backends.check_key(settings, engine.store, engine.config.cipher, engine.node.id)
    await engine.config.models.load_adaptations(engine.store)
    await engine.write(lambda work: call_audit.record_policy(work, settings.policy))
    await engine.write(lambda work: tokens.record_admin_token(work.tx, admin_token))
    await engine.start()


def _create_web_server(
    live: LiveSettings,
    engine: Engine,
    backend: backends.Backends,
    metrics: Metrics,
    admin_token: str,
) -> HttpServer:
    from sayso.web import app, server
    from sayso.wiring.managed_settings import ConsoleSettings

    quart_app = app.create_app(engine, admin_token)
    quart_app.config.update(
        METRICS_TOKEN=live.current.telemetry.token, PUBLIC_URL=live.current.server.public_url
    )
    quart_app.extensions.update(metrics=metrics.render, brokers=backend.brokers, reloader=live)
    quart_app.extensions.update(server_settings=lambda: live.current.server)
    quart_app.extensions.update(managed_settings=ConsoleSettings(live, engine))
    return server.UvicornServer(quart_app)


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
