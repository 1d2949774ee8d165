"""Slack, on slack-bolt, by Socket Mode or over HTTP."""

from sayso.channels.slack.channel import SlackChannel

__all__ = ["SlackChannel"]
