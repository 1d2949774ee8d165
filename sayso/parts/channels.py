"""The chat channels."""

from sayso.channels.link import Link
from sayso.channels.port import Channel
from sayso.config.schema import ChannelSettings
from sayso.runtime.agents import FIRST_AGENT
from sayso.runtime.engine import Engine


def link(engine: Engine, name: str, settings: ChannelSettings) -> Link:
    agent = settings.agent or FIRST_AGENT
    return Link(engine, channel(name, settings), agent, settings.agents, settings.overhear)


def channel(name: str, settings: ChannelSettings) -> Channel:
    match settings.type:
        case "telegram":
            from sayso.channels.telegram import TelegramChannel

            return TelegramChannel(name, **settings.tokens, api_base=settings.api_base)
        case "slack":
            from sayso.channels.slack import SlackChannel

            return SlackChannel(name, **settings.tokens, api_base=settings.api_base)
        case "discord":
            from sayso.channels.discord import DiscordChannel

            return DiscordChannel(
                name,
                **settings.tokens,
                api_base=settings.api_base,
                gateway_url=settings.gateway_url,
            )
