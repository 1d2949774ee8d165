"""The chat channels."""

import asyncio
from importlib import import_module
from typing import Any
from urllib.parse import quote

from sayso.channels import webhook
from sayso.channels.port import Abilities, Channel
from sayso.channels.runner import ChannelRunner
from sayso.config import Settings
from sayso.config.channels import ChannelSettings
from sayso.datadir import CannotStart
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import FIRST_AGENT
from sayso.runtime.engine import Engine


async def link(engine: Engine, name: str, settings: Settings) -> ChannelRunner:
    entry = settings.channels[name]
    if not entry.added:
        # On a stack of its own. How deep aiogram's import begins changes its time by a sixth,
        # as Python maps memory anew whenever a recursion crosses the end of a block of frames.
        await asyncio.to_thread(import_module, f"sayso.channels.{entry.type}")
    made = channel(name, entry, settings.server.public_url)
    runner = ChannelRunner(engine, made, entry.agent or FIRST_AGENT, entry.agents, entry.overhear)
    engine.add_channel(name, runner)
    return runner


def channel(name: str, settings: ChannelSettings, public_url: str | None = None) -> Channel:
    proxy = settings.proxy.get_secret_value() if settings.proxy else None
    shared: dict[str, Any] = {**settings.tokens, "api_base": settings.api_base, "proxy": proxy}
    match settings.type:
        case "telegram":
            from sayso.channels.telegram import TelegramChannel

            url = (public_url or "").rstrip("/") + quote(webhook.path(name))
            return TelegramChannel(name, **shared, webhook_url=url if settings.webhook else None)
        case "slack":
            from sayso.channels.slack import SlackChannel

            return SlackChannel(name, **shared)
        case "discord":
            from sayso.channels.discord import DiscordChannel

            return DiscordChannel(name, **shared, gateway_url=settings.gateway_url)
    return _added(name, settings)


def _added(name: str, settings: ChannelSettings) -> Channel:
    assert settings.added  # The settings know no other type.
    kind, options = settings.added
    try:
        made = kind(name, options)
        if not isinstance(made, Channel):
            raise TypeError("it is not a sayso.Channel")
        if not isinstance(getattr(made, "abilities", None), Abilities):
            raise TypeError("it declares no abilities")
    except Exception as error:
        fault = Secrets(settings.secrets).mask(f"{type(error).__name__}: {error}")
        raise CannotStart(f"channels.{name}: the type {settings.type} is broken: {fault}") from None
    made.name = name
    return made
