"""Checks the names of people and groups in `[groups]`, in rules and in the channels' lists."""

import re
from collections.abc import Mapping, Sequence

from sayso.config.channels import ChannelSettings
from sayso.runtime.core.values import GROUP, SSO, WEB

Groups = Mapping[str, Sequence[str]]
Channels = Mapping[str, ChannelSettings]
_WEB_USER = re.compile(r"[^\s*?,]+")


def check_groups(groups: Groups, channels: Channels) -> None:
    """Check the `[groups]` table, and the groups that the channels name."""
    for name, members in groups.items():
        if not re.fullmatch(r"[\w-]{1,40}", name):
            raise ValueError(f"groups.{name}: choose a name of letters and digits")
        for member in members:
            if member.startswith(GROUP):
                raise ValueError(f"groups.{name}: list the members of {member} in its place")
            check_approver(f"groups.{name}", member, groups, channels)
    check_channels_groups(groups, channels)


def check_channels_groups(groups: Groups, channels: Channels) -> None:
    for name, channel in channels.items():
        for key, listed in (("admins", channel.admins), ("allow", channel.allow)):
            for group in (entry for entry in listed if entry.startswith(GROUP)):
                members = _members(f"channels.{name}.{key}", group, groups)
                if not any(member.startswith(f"{name}:") for member in members):
                    raise ValueError(f"channels.{name}.{key}: {group} has nobody on this channel")


def check_approver(key: str, name: str, groups: Groups, channels: Channels) -> None:
    """Refuse a name that can match nobody."""
    channel, _, platform_id = name.partition(":")
    if name.startswith(GROUP):
        _members(key, name, groups)
    elif name.lstrip("@") in groups:
        raise ValueError(f'{key}: write the group {name!r} as "{GROUP}{name.lstrip("@")}"')
    elif is_platform_group(name, channels):
        return
    elif channel not in (known := {*channels, WEB}) or not platform_id:
        raise ValueError(
            f"{key}: {name!r} should be CHANNEL:ID, "
            f"where CHANNEL is one of: {', '.join(sorted(known))}"
        )
    elif "*" in platform_id or (channel == WEB and not _WEB_USER.fullmatch(platform_id)):
        raise ValueError(f"{key}: {name!r} can match nobody. Name each person, or a group")
    elif channel != WEB:
        channels[channel].check_user_id(key, platform_id)


def is_platform_group(name: str, channels: Channels) -> bool:
    """Whether `CHANNEL:ID` names a group that a platform or the identity provider keeps."""
    channel, _, platform_id = name.partition(":")
    if channel in channels:
        return channels[channel].is_group_id(platform_id)
    return channel == SSO and bool(platform_id) and "*" not in platform_id


def count_people(names: Sequence[str], groups: Groups, channels: Channels) -> int | None:
    """Count the accounts that these names stand for. None if only a platform can tell."""
    accounts = {
        member
        for name in names
        for member in (groups[name.removeprefix(GROUP)] if name.startswith(GROUP) else [name])
    }
    return None if any(is_platform_group(name, channels) for name in accounts) else len(accounts)


def _members(key: str, group: str, groups: Groups) -> Sequence[str]:
    if (members := groups.get(group.removeprefix(GROUP))) is None:
        known = ", ".join(groups) or "none"
        raise ValueError(f"{key}: there is no {group!r}. The names under [groups] are: {known}")
    return members
