"""The Discord channel, built on discord.py. It receives events from Discord's gateway."""
