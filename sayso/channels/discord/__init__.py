"""Discord, on discord.py, by its gateway."""

from sayso.channels.discord.channel import DiscordChannel

__all__ = ["DiscordChannel"]
