"""Anthropic, and any server that is compatible with its Messages API."""
