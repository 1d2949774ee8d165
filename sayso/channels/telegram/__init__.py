"""Telegram, on aiogram, by long polling or by webhook."""

from sayso.channels.telegram.channel import TelegramChannel

__all__ = ["TelegramChannel"]
