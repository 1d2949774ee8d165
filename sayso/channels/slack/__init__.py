"""Slack, on slack-bolt, by Socket Mode."""

from sayso.channels.slack.channel import SlackChannel

__all__ = ["SlackChannel"]
