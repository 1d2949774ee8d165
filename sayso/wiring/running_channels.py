"""Connects and disconnects the channels, as the settings change."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

from sayso.channels.port import Channel
from sayso.channels.runner import ChannelRunner
from sayso.config import Settings
from sayso.runtime.engine import Engine
from sayso.wiring import channels


class RunningChannels:
    """The runner of each channel in the settings."""

    def __init__(self, engine: Engine) -> None:
        self.runners: dict[str, ChannelRunner] = {}
        self._engine = engine
        self._settings: Settings | None = None
        self._on_start: Callable[[ChannelRunner], None] | None = None

    async def build(self, settings: Settings) -> dict[str, Channel]:
        """Build the channels that are new or must reconnect, without connecting any."""
        built, running = {}, self._settings
        async with contextlib.AsyncExitStack() as on_error:
            for name in settings.channels:
                wanted = channels.connection_settings(name, settings)
                if not running or channels.connection_settings(name, running) != wanted:
                    built[name] = await channels.new_channel(name, settings)
                    on_error.push_async_callback(built[name].close)
            on_error.pop_all()
        return built

    async def open(self, settings: Settings) -> None:
        """Give the engine its channels, before it starts.

        Every SDK is imported first, or a slow import would make a connected channel miss deadlines.
        """
        for name, channel in (await self.build(settings)).items():
            self.runners[name] = channels.new_runner(self._engine, channel, settings)
            self._engine.add_channel(name, self.runners[name])
        self._settings = settings

    async def switch(self, settings: Settings, built: dict[str, Channel]) -> None:
        """Connect the channels from `build`, and disconnect those that are no longer used."""
        self._settings = settings
        names = dict.fromkeys((*self.runners, *built))
        await asyncio.gather(*(self._switch(name, settings, built.get(name)) for name in names))

    def on_start(self, callback: Callable[[ChannelRunner], None]) -> None:
        """Call back for each runner now, and whenever this node starts one later."""
        self._on_start = callback
        for runner in self.runners.values():
            runner.on_start = partial(callback, runner)
            callback(runner)

    async def flush(self, seconds: float) -> None:
        await asyncio.gather(*(runner.flush(seconds) for runner in self.runners.values()))

    async def close(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            for runner in self.runners.values():
                stack.push_async_callback(runner.channel.close)

    async def _switch(self, name: str, settings: Settings, channel: Channel | None) -> None:
        earlier, runner = self.runners.get(name), None
        if earlier and channel is None and name in settings.channels:
            earlier.inbound.bot_messages.listen_for(channels.triggers(name, settings))
            await earlier.roster_changed()
            return
        if channel:
            self.runners[name] = runner = channels.new_runner(self._engine, channel, settings)
            runner.on_start = partial(self._on_start, runner) if self._on_start else None
        else:
            del self.runners[name]
        try:
            await self._engine.node.replace_channel(name, runner)
        finally:
            if earlier:
                await earlier.channel.close()
