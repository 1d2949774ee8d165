"""The Telegram channel, built on aiogram. It receives updates by long polling or by webhook."""
