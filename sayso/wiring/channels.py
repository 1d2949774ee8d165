"""Build the configured channels. Built-in platforms and plug-ins are built in the same way."""

import asyncio
from importlib import import_module

from sayso.channels.port import Abilities, Channel
from sayso.channels.runner import ChannelRunner
from sayso.config import Settings
from sayso.config.channels import ChannelSettings
from sayso.datadir import CannotStart
from sayso.runtime.core import diagnostics
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import FIRST_AGENT, Person
from sayso.runtime.engine import Engine
from sayso.runtime.execution.chat_tools import ChatTool
from sayso.runtime.schedules.triggers import Trigger


async def new_channel(name: str, settings: Settings) -> Channel:
    entry = settings.channels[name]
    _require_extra(name, entry)
    if entry.spec.module:  # Importing an SDK can take seconds, so keep it off the event loop.
        await asyncio.to_thread(import_module, entry.spec.module)
    return create_channel(name, entry, settings.server.public_url)


def new_runner(engine: Engine, channel: Channel, settings: Settings) -> ChannelRunner:
    """Build a channel's runner. These settings must already be in force in the engine."""
    runner = ChannelRunner(engine, channel, settings.channels[channel.name].overhear)
    runner.inbound.bot_messages.listen_for(triggers(channel.name, settings))
    return runner


def connection_settings(name: str, settings: Settings) -> object:
    """The settings that a channel must reconnect for. Its people, chats and agents are not."""
    if (entry := settings.channels.get(name)) is None:
        return None
    bots = {(trigger.chat, trigger.bot) for trigger in triggers(name, settings)}
    return entry.type, entry.options, entry.overhear, settings.languages[name], bots


def connect_chat_tools(engine: Engine) -> None:
    """Give the chat tools their channels. The toolbox is built before the engine exists."""
    for tool in engine.config.tools.values():
        if isinstance(tool, ChatTool):
            tool.channels, tool.people = engine.node.channels, engine.config.people


def triggers(channel: str, settings: Settings) -> list[Trigger]:
    """Return the triggers that listen in this channel's chats."""
    found = []
    for name, entry in settings.triggers.items():
        own_channel, _, chat = entry.chat.partition(":")
        if own_channel == channel:
            persons_channel, _, user = entry.person.partition(":")
            of_chat = settings.channels[channel].chats.get(chat)
            agent = entry.agent or (of_chat and of_chat.agent) or settings.channels[channel].agent
            trigger = Trigger(
                name=name,
                chat=chat,
                bot=entry.bot,
                person=Person(persons_channel, user, user),
                agent=agent or FIRST_AGENT,
                prompt=entry.prompt,
            )
            found.append(trigger)
    return found


def _require_extra(name: str, entry: ChannelSettings) -> None:
    if entry.spec.extra and (missing := diagnostics.missing_extra(*entry.spec.extra)):
        raise CannotStart(f"channels.{name} needs {missing}")


def create_channel(name: str, entry: ChannelSettings, public_url: str | None = None) -> Channel:
    _require_extra(name, entry)
    try:
        channel = entry.spec.create(name, entry.options, public_url)
        if not isinstance(channel, Channel):
            raise TypeError("it is not a sayso.Channel")
        if not isinstance(getattr(channel, "abilities", None), Abilities):
            raise TypeError("it declares no abilities")
    except Exception as error:
        cause = Secrets(entry.secrets).mask(f"{type(error).__name__}: {error}")
        raise CannotStart(f"channels.{name}: the type {entry.type} is broken: {cause}") from None
    channel.name = name
    return channel
