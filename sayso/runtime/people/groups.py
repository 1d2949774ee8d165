"""Answers whether a person is in a group. Every right that comes from a group is decided here.

All members are rows of one table, so that a transaction on any node can read them. The groups of
the settings are written as they load. A platform's groups are written by the channel, which asks
the platform just before a transaction that depends on the answer.

If the platform cannot be asked, the rows stay but are no longer `confirmed`. Such a member keeps
what they have, such as their schedules, but can decide nothing.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import partial

from sayso.runtime.core import clock
from sayso.runtime.core.records import GroupMember
from sayso.runtime.core.values import DEFAULT_TENANT, GROUP, Json, is_platform_group
from sayso.runtime.ports.store import Tx

_LOCK = "groups"


def platform_group(channel: str, group: str) -> str:
    """Return the id of a group that a channel's platform keeps."""
    return f"{GROUP}{channel}:{group}"


def any_among(names: Iterable[str]) -> bool:
    return any(name.startswith(GROUP) for name in names)


def of(tx: Tx, tenant: str, person_id: str, *, last_known: bool = False) -> frozenset[str]:
    """Return the groups that a person is in. `last_known` adds those that are not confirmed."""
    rows = tx.group_members.find(tenant=tenant, member_id=person_id)
    found = {row.group_id for row in rows if last_known or _is_confirmed(row)}
    if inner := tuple(filter(is_platform_group, found)):
        found.update(tx.group_members.pluck("group_id", tenant=tenant, member_id=inner))
    return frozenset(found)


def spelled_out(tx: Tx, tenant: str, names: Iterable[str]) -> list[str]:
    """Replace each group of the settings by its members. A platform's group stays as it is."""
    found: list[str] = []
    for name in names:
        is_ours = name.startswith(GROUP) and not is_platform_group(name)
        found += _members(tx, tenant, name) if is_ours else [name]
    return list(dict.fromkeys(found))


def people_in(tx: Tx, tenant: str, names: Iterable[str]) -> list[str]:
    """Replace each group by the people who were last known to be in it.

    A platform's group may have more members, because not every platform lists them.
    """
    found: list[str] = []
    for name in spelled_out(tx, tenant, names):
        found += _members(tx, tenant, name) if is_platform_group(name) else [name]
    return list(dict.fromkeys(found))


def store_settings(
    tx: Tx, groups: Mapping[str, Collection[str]], looked_up: Mapping[str, Collection[str]]
) -> None:
    """Store the groups of the settings, and forget those that the settings no longer name.

    `looked_up` holds the platform's groups of each channel that this node has.
    """
    tx.lock(_LOCK)
    for group in {*groups, *tx.group_members.distinct("group_id", tenant=DEFAULT_TENANT)}:
        channel = group.split(":")[1]
        if not is_platform_group(group) or group not in looked_up.get(channel, (group,)):
            store(tx, group, groups.get(group, ()))


def store(tx: Tx, group: str, members: Collection[str], only: str | None = None) -> bool:
    """Store a group's members or, with `only`, whether that one person is among them.

    Returns whether anyone has left the group.
    """
    tx.lock(_LOCK)
    where: Json = {"tenant": DEFAULT_TENANT, "group_id": group}
    asked_about: Json = {"member_id": only} if only else {}
    rows = tx.group_members.find(**where, **asked_about)
    for member in set(members) - {row.member_id for row in rows if row.confirmed}:
        tx.group_members.put(GroupMember(tenant=DEFAULT_TENANT, group_id=group, member_id=member))
    left = {row.member_id for row in rows} - set(members)
    for member in left:
        tx.group_members.delete(member_id=member, **where)
    return bool(left)


def replace_groups_of(tx: Tx, person_id: str, group_ids: Iterable[str], until: float) -> None:
    """Store all of a person's groups at once, as their sign-in at a provider reports them."""
    tx.lock(_LOCK)
    forget_person(tx, DEFAULT_TENANT, person_id)
    row = partial(GroupMember, tenant=DEFAULT_TENANT, member_id=person_id, confirmed_until=until)
    tx.group_members.add(*(row(group_id=group) for group in set(group_ids)))


def mark_unconfirmed(tx: Tx, group: str, only: str | None = None) -> None:
    """Record that the platform could not be asked about a group, or about one of its members."""
    tx.lock(_LOCK)
    where = {"tenant": DEFAULT_TENANT, "group_id": group, "confirmed": True}
    tx.group_members.update(where | ({"member_id": only} if only else {}), confirmed=False)


def forget_person(tx: Tx, tenant: str, person_id: str) -> None:
    """Delete what the platforms have said about a person. The settings are the operator's."""
    known = tuple(filter(is_platform_group, of(tx, tenant, person_id, last_known=True)))
    tx.group_members.delete(tenant=tenant, group_id=known, member_id=person_id)


def _is_confirmed(row: GroupMember) -> bool:
    return row.confirmed and (row.confirmed_until is None or row.confirmed_until > clock.now())


def _members(tx: Tx, tenant: str, group: str) -> list[str]:
    return tx.group_members.pluck("member_id", order="member_id", tenant=tenant, group_id=group)
