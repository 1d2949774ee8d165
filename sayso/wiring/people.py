"""Build the channels' rosters and the groups from the settings."""

from collections.abc import Iterable

from sayso.config import Settings, groups
from sayso.runtime.core.chat_profile import ChatProfile
from sayso.runtime.core.values import GROUP
from sayso.runtime.people.groups import platform_group
from sayso.runtime.people.identity import People, Roster


def people(settings: Settings) -> People:
    members = {GROUP + name: ids(settings, listed) for name, listed in settings.groups.items()}
    return People({name: _roster(settings, name) for name in settings.channels}, members)


def ids(settings: Settings, names: Iterable[str]) -> tuple[str, ...]:
    """Return the runtime's ids for the people and groups that a setting names."""
    return tuple(
        GROUP + name if groups.is_platform_group(name, settings.channels) else name
        for name in dict.fromkeys(names)
    )


def platform_groups(settings: Settings, name: str) -> list[str]:
    """Return the platform's ids for those of a channel's groups that the settings name."""
    channel = settings.channels[name]
    named = settings.named_approvers
    own = [each.partition(":")[2] for each in named if each.startswith(f"{name}:")]
    return sorted(set(filter(channel.is_group_id, (*own, *channel.admins, *channel.allow))))


def _roster(settings: Settings, name: str) -> Roster:
    channel = settings.channels[name]

    def split(listed: list[str]) -> tuple[frozenset[str], frozenset[str]]:
        ours = {each for each in listed if each.startswith(GROUP)}
        theirs = set(filter(channel.is_group_id, listed))
        group_ids = ours | {platform_group(name, each) for each in theirs}
        return frozenset(listed) - ours - theirs, frozenset(group_ids)

    (admins, admin_groups), (allow, allowed_groups) = split(channel.admins), split(channel.allow)
    looked_up = frozenset(platform_group(name, each) for each in platform_groups(settings, name))
    chats = {chat_id: ChatProfile(**dict(chat)) for chat_id, chat in channel.chats.items()}
    return Roster(
        admins, allow, channel.offered_agents, chats, admin_groups, allowed_groups, looked_up
    )
