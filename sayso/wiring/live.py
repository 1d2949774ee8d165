"""`LiveSettings` holds the settings in force, and replaces them while the gateway runs.

A change has two halves. The first builds everything that the new settings need, and may fail. The
second puts it in force. So settings with an error change nothing.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from sayso.config import Settings, SettingsError, changes
from sayso.config.loader import explain_errors
from sayso.datadir import CannotStart
from sayso.runtime.admin import first_workspace, stored_settings
from sayso.runtime.admin.stored_settings import REVISION, Stored
from sayso.runtime.approvals import call_audit
from sayso.runtime.audit.chain import SAYSO
from sayso.runtime.core import clock
from sayso.runtime.core.errors import Conflict, Forbidden, Invalid, Refused, StoreUnavailable
from sayso.runtime.core.records import StoredSetting
from sayso.runtime.core.tasks import TaskSet
from sayso.runtime.core.values import Person, new_id
from sayso.runtime.engine import Engine
from sayso.runtime.ports.cluster import Poll
from sayso.runtime.ports.model import Model
from sayso.runtime.ports.settings import Reloaded, SettingsStatus
from sayso.runtime.ports.store import get_preference, put_preference
from sayso.runtime.unit_of_work import UnitOfWork
from sayso.wiring import channels, mcp, models, tools
from sayso.wiring.configuration import configuration
from sayso.wiring.guard import BadRule, agent_references, checked_rules, warn_of_unknown_agents
from sayso.wiring.http_needs import require_http
from sayso.wiring.models import LoadedModel
from sayso.wiring.running_channels import RunningChannels
from sayso.wiring.running_servers import RunningServers
from sayso.wiring.shell import connect_shell
from sayso.wiring.stored_entries import combined

log = logging.getLogger(__name__)

T = TypeVar("T")
RELOAD_REQUEST = "settings/reload"  # A preference. Each new value asks every node to reload.


class LiveSettings:
    """Implements `Reloader`. Call `open` before the engine starts, and `start` after it."""

    def __init__(
        self,
        engine: Engine,
        file: Settings,
        stored: Stored,
        loaded_models: dict[str, LoadedModel],
        port: int | None,
        say: Callable[[str], None],
    ) -> None:
        """`port` is that of the HTTP server, or None if there is none."""
        self.file, self.stored, self._loaded_at = file, stored, clock.now()
        self.tasks = TaskSet()
        self.channels = RunningChannels(engine)
        self._servers = RunningServers(engine, self.tasks, port or 0, say)
        self._engine, self._models, self._say = engine, loaded_models, say
        self._has_http = port is not None
        self._lock = asyncio.Lock()
        self._last_request: str | None = None
        self._last_read: Settings | None = None  # The file, if the last reload could parse it.
        self._refused_revision: str | None = None  # Of stored entries that failed on this node.
        self.current = self.combine(stored.entries)  # The file's settings with the console's.

    def combine(self, entries: Sequence[StoredSetting], file: Settings | None = None) -> Settings:
        cipher = self._engine.config.cipher
        return combined(file or self.file, entries, cipher, has_http=self._has_http)

    # The start and the stop

    async def open(self) -> None:
        toolbox = self._engine.config.tools
        toolbox.report(
            "models", lambda: models.refused_tools(self._engine.config.models.by_name, toolbox)
        )
        self._connect_tools()
        await self.channels.open(self.current)
        self._servers.switch(self.current, self._servers.build(self.current))

    async def start(self) -> None:
        read_request = partial(get_preference, name=RELOAD_REQUEST)
        self._last_request = await self._engine.read(read_request)
        self._engine.node.on_poll(self._follow_other_nodes)
        await self._settle()

    async def close(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            for each in self._models.values():
                stack.push_async_callback(each.model.close)
            await self.channels.close()

    # As a `Reloader`

    async def status(self, by: Person) -> SettingsStatus:
        _require_default_admin(by)
        keys, problem = [], self._engine.node.settings_problem
        try:
            with self._as_invalid():
                keys = changes.differences(self.file, wanted := await self._read_file())
            is_untried = not self._last_read or changes.differences(self._last_read, wanted)
            if is_untried and not self._refused_revision:
                problem = None  # It was about an earlier version of the file.
        except Invalid as error:
            problem = str(error)
        except Conflict:
            pass  # There is no file.
        file, found = self.current.sources.settings_file, _sorted_out(keys)
        return SettingsStatus(
            str(file) if file else None,
            self._loaded_at,
            found.changed,
            found.needs_restart,
            problem,
        )

    async def reload(self, by: Person) -> Reloaded:
        _require_default_admin(by)
        return await self._in_turn(partial(self._reload, by, everywhere=True))

    def reload_soon(self) -> None:
        """Reload this node alone, in the background. The outcome is printed or logged."""
        self.tasks.add(object(), self._reload_unattended)

    # The entries that are set in the console

    async def change_stored(
        self,
        edit: Callable[[Stored], Sequence[StoredSetting]],
        store: Callable[[UnitOfWork, Stored, Stored], None],
    ) -> None:
        """Put the entries that `edit` returns in force, and have the other nodes follow.

        `store` is the job that writes them. It is given the entries before and after.
        """

        async def change() -> None:
            def record(work: UnitOfWork) -> None:
                store(work, before, after)
                work.tx.after_commit(partial(self._engine.node.publish, "look"))

            after = Stored.new(edit(before := await self._engine.read(stored_settings.read)))
            await self._apply(self.file, after, record)

        await self._in_turn(change)

    async def catch_up(self) -> None:
        """Apply any change that another node has stored. A failure becomes this node's problem."""

        async def apply() -> None:
            stored = await self._engine.read(stored_settings.read)
            if not self._is_news(stored.revision):
                return
            try:
                await self._apply(self.file, stored, lambda _: None)
            except Invalid as error:
                log.error("A change from the console is not in force on this node. %s", error)
                self._refused_revision, node.settings_problem = stored.revision, str(error)

        node = self._engine.node
        if self._is_news(await self._engine.read(partial(get_preference, name=REVISION))):
            await self._in_turn(apply)

    def _is_news(self, revision: str | None) -> bool:
        return revision not in (None, self.stored.revision, self._refused_revision)

    async def _catch_up_unattended(self) -> None:
        """The next poll tries again after an error."""
        faults = self._engine.node.faults
        with (
            faults.isolate("the console's settings"),
            contextlib.suppress(Conflict, StoreUnavailable),
        ):
            await self.catch_up()

    # A reload

    async def _reload_unattended(self) -> None:
        try:
            await self._in_turn(partial(self._reload, SAYSO, everywhere=False))
        except (Refused, StoreUnavailable) as error:
            log.error("The settings were not reloaded, so the earlier ones hold. %s", error)
        except Exception as error:
            self._engine.node.faults.report("reloading the settings", error)

    def _follow_other_nodes(self, poll: Poll) -> None:
        request = poll.settings.get(RELOAD_REQUEST)
        if request != self._last_request and not self._lock.locked():
            self._last_request = request
            self.reload_soon()
        elif self._is_news(poll.settings.get(REVISION)) and not self._lock.locked():
            self.tasks.add(object(), self._catch_up_unattended)

    async def _in_turn(self, change: Callable[[], Awaitable[T]]) -> T:
        """Make one change at a time, in a task that goes on if its caller leaves."""
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        async def make() -> None:
            try:
                async with self._lock:
                    if self._engine.node.dispatcher.draining:
                        raise Conflict("Sayso is stopping. The next start reads the settings.")
                    result = await change()
                if not outcome.done():
                    outcome.set_result(result)
            except Exception as error:
                if not outcome.done():
                    outcome.set_exception(error)
            finally:
                outcome.cancel()

        self.tasks.add(outcome, make)
        return await outcome

    async def _reload(self, by: Person | str, *, everywhere: bool) -> Reloaded:
        def record(work: UnitOfWork) -> None:
            if found.changed:
                work.audit("settings_reloaded", by, keys=found.changed)
            if everywhere:
                put_preference(work.tx, RELOAD_REQUEST, request)
                work.tx.after_commit(partial(setattr, self, "_last_request", request))
                work.tx.after_commit(partial(node.publish, "look"))

        node, request, self._last_read = self._engine.node, new_id(), None
        try:
            with self._as_invalid():
                self._last_read = wanted = await self._read_file()
                found = _sorted_out(changes.differences(self.file, wanted))
                with explain_errors(self._origin):
                    file = changes.reloadable_part(self.file, wanted)
            stored = await self._engine.read(stored_settings.read)
            if found.changed or stored.revision != self.stored.revision:
                await self._apply(file, stored, record)
            else:
                await self._engine.write(record)
        except (Invalid, StoreUnavailable) as error:
            node.settings_problem = str(error)
            raise
        node.settings_problem = None
        with contextlib.suppress(OSError):  # Nobody may be reading the output any longer.
            for line in found.lines():
                self._say(line)
        return found

    async def _read_file(self) -> Settings:
        if (load := self.current.sources.load_again) is None:
            raise Conflict("A program gave these settings, so there is no file to reload.")
        return await asyncio.to_thread(load)

    async def _apply(
        self, file: Settings, stored: Stored, record: Callable[[UnitOfWork], None]
    ) -> None:
        """Put whole new settings in force, together with the job that records the change.

        Raises `Invalid`, or the job's error, and then changes nothing.
        """
        engine, running = self._engine, self._engine.config
        settings = self.combine(stored.entries, file)
        for secret in settings.secrets:
            running.secrets.add(secret)
        async with contextlib.AsyncExitStack() as on_error:
            with self._as_invalid():
                require_http(settings, has_http=self._has_http)
                built_in = await asyncio.to_thread(tools.tools_from_settings, settings)
                known = tools.after_take_over(running.tools, built_in)
                rules = checked_rules(settings, mcp.without_servers_tools(self.current, known))
                servers = self._servers.build(settings)
                new_channels = await self.channels.build(settings)
                for channel in new_channels.values():
                    on_error.push_async_callback(channel.close)
                loaded = await models.load_models(settings, self._say, self._models)
                for model in _models_only_in(loaded, self._models):
                    on_error.push_async_callback(model.close)
                config = configuration(
                    settings,
                    secrets=running.secrets,
                    cipher=running.cipher,
                    guard=engine.guard,
                    models=models.router(loaded),
                    tools=running.tools,
                    built_in=built_in,
                )
            await config.models.load_adaptations(engine.store)
            await engine.write(record)
            on_error.pop_all()

        # Nothing is awaited in this paragraph, so no run or message sees half of the change.
        unused = _models_only_in(self._models, loaded)
        self.current, self._models, self._loaded_at = settings, loaded, clock.now()
        self.file, self.stored = file, stored
        if self._refused_revision:
            self._refused_revision = engine.node.settings_problem = None
        tools.take_over(running.tools, built_in)
        engine.reconfigure(config, rules, agent_references(settings))
        self._connect_tools()
        self._servers.switch(settings, servers)
        self.tasks.add(object(), partial(self._close_when_unused, unused))

        await engine.write_with_retry(partial(call_audit.record_policy, settings=settings.policy))
        await engine.write_with_retry(engine.store_settings)
        await self.channels.switch(settings, new_channels)
        await self._settle()
        await engine.wake_unfinished()

    def _connect_tools(self) -> None:
        connect_shell(self._engine)
        channels.connect_chat_tools(self._engine)

    async def _settle(self) -> None:
        """Do what follows both the start and each change."""
        engine, settings = self._engine, self.current
        for name, workspace in settings.workspaces.items():
            if workspace.first_agent:
                await engine.write_with_retry(partial(first_workspace.assign, name=name))
        if settings.coding_agents:
            from sayso.wiring import coding_agents

            await coding_agents.settle(engine, settings)
        warn_of_unknown_agents(settings, await engine.read(lambda tx: tx.agents.find()))
        for (kind, name), problem in settings.from_console.problems.items():
            log.warning("%s.%s, which was set in the console: %s", kind, name, problem)
        for name in settings.models:
            self.tasks.add(object(), partial(self._find_facts, name))

    async def _find_facts(self, model: str) -> None:
        """Look up a model's window and price in the background, so that nothing waits for it."""
        with self._engine.node.faults.isolate("looking up a model", math.inf):
            await self._engine.config.models.find_facts(model, load=False)

    async def _close_when_unused(self, unused: Iterable[Model]) -> None:
        try:
            await self._engine.node.dispatcher.wait_for_workers()
        finally:
            for model in unused:
                with self._engine.node.faults.isolate("closing a model"):
                    await model.close()

    @property
    def _origin(self) -> str:
        return str(self.current.sources.settings_file or "the settings")

    @contextlib.contextmanager
    def _as_invalid(self) -> Iterator[None]:
        """Turn each error that would stop a start into `Invalid`."""
        mask = self._engine.config.secrets.mask
        try:
            yield
        except BadRule as error:
            raise Invalid(mask(f"{self._origin}: {error}")) from None
        except (SettingsError, CannotStart) as error:
            raise Invalid(mask(str(error))) from None


def _require_default_admin(by: Person) -> None:
    if not by.hosts:
        raise Forbidden("All tenants share the settings, so only the default one's admins may.")


def _sorted_out(keys: list[str]) -> Reloaded:
    later = list(filter(changes.needs_restart, keys))
    return Reloaded([key for key in keys if key not in later], later)


def _models_only_in(these: dict[str, LoadedModel], others: dict[str, LoadedModel]) -> list[Model]:
    return [each.model for name, each in these.items() if others.get(name) is not each]
