"""The members of a channel, as its chat code needs them. `admin.membership` manages members."""

from collections.abc import Collection
from dataclasses import replace

from sayso.runtime.core.records import Member
from sayso.runtime.core.values import DEFAULT_TENANT, Person
from sayso.runtime.people import groups, identity
from sayso.runtime.ports.store import Tx
from sayso.runtime.unit_of_work import UnitOfWork


def add_first_admin(work: UnitOfWork, person: Person) -> bool:
    """Make the person an admin of their channel. Return False if the channel has an admin."""
    identity.lock_membership(work.tx, person.tenant)
    if not work.people.needs_first_admin(work.tx, person.channel):
        return False
    admin = Member(tenant=person.tenant, channel=person.channel, user=person.user, role="admin")
    work.tx.members.put(replace(admin, name=person.name))
    return True


def named_users(tx: Tx, people: identity.People, channel: str) -> list[str]:
    """Return the users who have access by name rather than through `*`, with admins first."""
    if (roster := people.rosters.get(channel)) is None:
        return []
    stored = {member.user for member in tx.members.find(tenant=DEFAULT_TENANT, channel=channel)}
    stored |= identity.users_in(tx, channel, roster.admin_groups | roster.allowed_groups)
    users = sorted((stored | roster.admins | roster.allow) - {"*"})
    roles = {user: people.role(tx, channel, user) for user in users}
    return sorted((user for user in users if roles[user]), key=lambda user: roles[user] != "admin")


def is_named(tx: Tx, person: Person, names: Collection[str]) -> bool:
    """Whether the person is among these people, or in one of these groups."""
    return person.id in names or (
        groups.any_among(names) and not groups.of(tx, person.tenant, person.id).isdisjoint(names)
    )


def revoke_link_code(tx: Tx, code_hash: str) -> None:
    """Revoke a `/link` code that others have seen, no matter who made it."""
    tx.tokens.delete(kind="join", hash=code_hash)


def has_enabled_agent(tx: Tx, name_or_id: str) -> bool:
    """Return whether the agent that a chat's settings name can answer."""
    enabled = tx.agents.find(tenant=DEFAULT_TENANT, enabled=True)
    return any(agent.is_named(name_or_id) for agent in enabled)
