"""Telegram, on aiogram, by long polling."""

from sayso.channels.telegram.channel import TelegramChannel

__all__ = ["TelegramChannel"]
