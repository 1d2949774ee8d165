"""Sayso: an agent with real tools in your chats, acting only on someone's say-so."""
