"""The [triggers.NAME] tables."""

import re
from collections.abc import Mapping

from sayso.config.channels import ChannelSettings
from sayso.config.fields import Table, Text


class TriggerSettings(Table):
    chat: Text
    bot: Text
    person: Text
    prompt: Text = "Look into this message. Say what it means, and what should be done."
    agent: Text | None = None


def check_triggers(
    triggers: Mapping[str, TriggerSettings], channels: Mapping[str, ChannelSettings]
) -> None:
    """Refuse a trigger that could never fire, or that repeats another."""
    seen: dict[tuple[str, str], str] = {}
    for name, trigger in triggers.items():
        where = f"triggers.{name}"
        if not re.fullmatch(r"[\w-]{1,40}", name):
            raise ValueError(f"{where}: choose a name of letters and digits")
        for key, reference in (("chat", trigger.chat), ("person", trigger.person)):
            channel, _, platform_id = reference.partition(":")
            if channel not in channels or not re.fullmatch(r"[^\s/*#]+", platform_id):
                raise ValueError(
                    f"{where}.{key}: {reference!r} should be CHANNEL:ID, "
                    f"where CHANNEL is one of: {', '.join(channels) or 'none'}"
                )
        channel, _, user = trigger.person.partition(":")
        channels[channel].check_user_id(f"{where}.person", user)
        if trigger.agent and trigger.agent not in map(str, channels[channel].offered_agents):
            raise ValueError(
                f"{where}.agent: {trigger.person} may not use {trigger.agent!r}. "
                f"Add it to channels.{channel}.agents"
            )
        # On some platforms, a bot's id has the form of a person's.
        as_person = channels[trigger.chat.partition(":")[0]].spec.user_id_pattern
        is_id = re.fullmatch(r"[^@:]+", trigger.bot) or re.fullmatch(as_person, trigger.bot)
        if not is_id or re.search(r"[\s/*,]", trigger.bot) or not trigger.bot:
            raise ValueError(f"{where}.bot: {trigger.bot!r} is not one bot's id on the platform")
        if (other := seen.setdefault((trigger.chat, trigger.bot), name)) != name:
            raise ValueError(f"{where}: triggers.{other} names the same chat and bot")
