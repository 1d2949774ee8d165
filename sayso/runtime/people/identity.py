"""People's roles on each channel, their linked accounts, and the locks that guard their rights."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import get_args

from sayso.runtime.core import clock
from sayso.runtime.core.chat_profile import NO_PROFILE, ChatProfile
from sayso.runtime.core.errors import Forbidden
from sayso.runtime.core.records import Grant, Session, Token
from sayso.runtime.core.values import (
    DEFAULT_TENANT,
    FIRST_AGENT,
    OPERATOR,
    WEB,
    Address,
    Person,
    Role,
    new_id,
)
from sayso.runtime.people import groups
from sayso.runtime.ports.store import Above, Tx, get_preference, put_preference

role_rank = get_args(Role).index  # Gives a role's rank. A higher rank has more rights.


@dataclass(frozen=True, slots=True)
class Roster:
    """Who may use a channel, from the settings.

    Without `admins`, a one-time code makes an admin.
    """

    admins: frozenset[str] = frozenset()
    allow: frozenset[str] = frozenset()  # "*" allows anyone.
    # The channel's agent and the choices for `/agent`, by id or name.
    agents: tuple[int | str, ...] = ()
    chats: Mapping[str, ChatProfile] = field(default_factory=dict)  # By the chat's id.
    # The ids of the groups in `admins` and in `allow`.
    admin_groups: frozenset[str] = frozenset()
    allowed_groups: frozenset[str] = frozenset()
    # The ids of the platform's own groups that the settings name anywhere.
    platform_groups: frozenset[str] = frozenset()


_NOBODY = Roster(agents=(FIRST_AGENT,))


class People:
    """Combines the settings' rosters with the members that were added or removed at run time."""

    def __init__(
        self, rosters: Mapping[str, Roster], groups: Mapping[str, Collection[str]] | None = None
    ) -> None:
        """`groups` holds the members of each group of the settings, by the group's id."""
        self.rosters, self.groups = rosters, groups or {}

    def roster(self, channel: str) -> Roster:
        """Return a channel's roster. One that has just left the settings has an empty one."""
        return self.rosters.get(channel, _NOBODY)

    def chat_profile(self, address: Address | None) -> ChatProfile:
        """Return the settings of the group chat at this address, or else the defaults."""
        if address is None or address.private or address.channel not in self.rosters:
            return NO_PROFILE
        return self.rosters[address.channel].chats.get(address.chat, NO_PROFILE)

    def admins(self, tx: Tx, channel: str) -> frozenset[str]:
        if (roster := self.rosters.get(channel)) is None:
            return frozenset()
        known = tx.members.find(tenant=DEFAULT_TENANT, channel=channel, role=("admin", "removed"))
        named = roster.admins | users_in(tx, channel, roster.admin_groups)
        named -= {member.user for member in known if member.role == "removed"}
        if named or roster.admin_groups:
            return named | {member.user for member in known if member.appointed}
        return frozenset(member.user for member in known if member.role == "admin")

    def store_groups(self, tx: Tx) -> None:
        """Store the groups of the settings. Call this whenever they are loaded."""
        looked_up = {name: roster.platform_groups for name, roster in self.rosters.items()}
        groups.store_settings(tx, self.groups, looked_up)

    def needs_first_admin(self, tx: Tx, channel: str) -> bool:
        """Whether a one-time code may make an admin. A group's members may not be known yet."""
        roster = self.rosters.get(channel)
        return not (roster and roster.admin_groups) and not self.admins(tx, channel)

    def deciders(
        self, tx: Tx, tenant: str, channel: str, roles: tuple[Role, ...] = ("approver", "admin")
    ) -> set[str]:
        """Return the ids of the people who decide for this channel when a rule names nobody."""
        live = tx.tokens.find(tenant=tenant, kind="api", expires_at=Above(clock.now()))
        by_token = (token.person_id for token in live if token.person.role in roles)
        return {OPERATOR.id, *by_token, *(f"{channel}:{u}" for u in self.admins(tx, channel))}

    def role(self, tx: Tx, channel: str, user: str) -> Role | None:
        """Return a person's role, or None for a stranger or someone who was removed."""
        if (roster := self.rosters.get(channel)) is None:
            return None
        member = tx.members.get(tenant=DEFAULT_TENANT, channel=channel, user=user)
        if member and member.role == "removed":
            return None
        claimed = member and member.role == "admin"
        if user in roster.admins or (claimed and user in self.admins(tx, channel)):
            return "admin"
        paired = member and not claimed
        is_allowed = paired or user in roster.allow or "*" in roster.allow
        person_id = f"{channel}:{user}"
        if roster.admin_groups and roster.admin_groups & groups.of(tx, DEFAULT_TENANT, person_id):
            return "admin"
        if not is_allowed and (wanted := roster.admin_groups | roster.allowed_groups):
            is_allowed = bool(wanted & groups.of(tx, DEFAULT_TENANT, person_id, last_known=True))
        return "member" if is_allowed else None

    def has_access(self, tx: Tx, person: Person) -> bool:
        """Whether someone who was let in earlier still has access."""
        if person.channel != WEB:
            return self.role(tx, person.channel, person.user) is not None
        if person == OPERATOR:
            return True
        # A program that embeds the engine identifies its own users, who have no tokens.
        lapsed = tokens_lapsed(tx, person.tenant, person.id, person.role)
        return not (lapsed or is_removed(tx, person.tenant, person.id))

    def with_current_role(self, tx: Tx, person: Person) -> Person | None:
        """Return a stored person with the role that they have now, or None if they lack access."""
        # On the web, the role is the highest one that a live token still allows.
        in_chat = self.role(tx, person.channel, person.user)
        for role in (person.role, "member") if person.channel == WEB else (in_chat,):
            if role and self.has_access(tx, current := replace(person, role=role)):
                return current
        return None


def users_in(tx: Tx, channel: str, group_ids: Iterable[str]) -> frozenset[str]:
    """Return the platform's ids of the channel's people who are known to be in these groups."""
    people = (person.partition(":") for person in groups.people_in(tx, DEFAULT_TENANT, group_ids))
    return frozenset(user for their_channel, _, user in people if their_channel == channel)


def lock_as_actor(tx: Tx, person: Person) -> None:
    """Take this lock before a person votes, signs in or schedules, so no removal can overlap that.

    It is a shared lock, so one person's actions do not wait for each other. Raises `Forbidden` if
    the removal came first.
    """
    tx.lock(f"people/{person.tenant}/{person.id}", shared=True)
    require_access(tx, person)


def require_access(tx: Tx, person: Person) -> None:
    """Raise `Forbidden` if the person has been removed, or their token has been revoked."""
    if person.id != OPERATOR.id and (
        is_removed(tx, person.tenant, person.id)
        or (person.channel == WEB and tokens_lapsed(tx, person.tenant, person.id, person.role))
    ):
        raise Forbidden("You no longer have access.")


def lock_as_subject(tx: Tx, tenant: str, person_id: str) -> None:
    """Take this lock before a person loses rights or data. It waits for their current actions."""
    tx.lock(f"people/{tenant}/{person_id}")


def lock_membership(tx: Tx, tenant: str) -> None:
    """Take this lock before changing a tenant's members, or the links between accounts."""
    tx.lock(f"membership/{tenant}")


def lock_quota(tx: Tx, kind: str, person: Person) -> None:
    """Take this lock before counting a person's items of this kind in order to add another."""
    tx.lock(f"{kind}/{person.tenant}/{min(accounts(tx, person.tenant, person.id))}")


def tokens_lapsed(tx: Tx, tenant: str, person_id: str, role: Role = "member") -> bool:
    """Whether someone has had tokens, but has no live token with this role or a higher one."""
    held = tx.tokens.find(tenant=tenant, person_id=person_id, kind="api")
    live = [role_rank(token.person.role) for token in held if token.expires_at > clock.now()]
    return bool(held) and max(live, default=-1) < role_rank(role)


def givers_tokens_lapsed(tx: Tx, grant: Grant) -> bool:
    """Whether the grant's giver lacks the token to approve it. A named approver needs any token."""
    role: Role = "member" if grant.policy.names else "approver"
    return tokens_lapsed(tx, grant.tenant, grant.given_by or "", role)


def is_removed(tx: Tx, tenant: str, person_id: str) -> bool:
    channel, _, user = person_id.partition(":")
    return bool(tx.members.count(tenant=tenant, channel=channel, user=user, role="removed"))


def record_erasure(tx: Tx, tenant: str) -> None:
    """Change `last_erasure`, so that open pages read their turns again."""
    put_preference(tx, f"erasure/{tenant}", new_id())


def last_erasure(tx: Tx, tenant: str) -> str | None:
    """Return a value that changes whenever one of the tenant's people is erased."""
    return get_preference(tx, f"erasure/{tenant}")


def accounts(tx: Tx, tenant: str, person_id: str) -> tuple[str, ...]:
    """Return this account's id, followed by the ids of the same person's other accounts."""
    while own := tx.accounts.get(tenant=tenant, person_id=person_id):
        linked = sorted(tx.accounts.distinct("person_id", tenant=tenant, person=own.person))
        if person_id in linked:  # Otherwise the accounts were linked anew between the two reads.
            return (person_id, *(other for other in linked if other != person_id))
    return (person_id,)


def name_of(tx: Tx, tenant: str, person_id: str) -> str | None:
    """Return an account's latest known name, unless that only repeats its id."""
    channel, _, user = person_id.partition(":")
    runs = tx.runs.find(tenant=tenant, sender_id=person_id, order="-id", limit=1)
    member = tx.members.get(tenant=tenant, channel=channel, user=user)
    names = [*(run.sender.name for run in runs), member.name if member else ""]
    if token := sign_on_token(tx, tenant, person_id):
        names.insert(0, token.person.name)
    return next((name for name in names if name not in ("", user)), None)


def sign_on_token(tx: Tx, tenant: str, person_id: str) -> Token | None:
    """Return the token that stands for an account's single sign-on, even if it has expired."""
    found = tx.tokens.find(tenant=tenant, person_id=person_id, subject=Above(""))
    return found[0] if found else None


def count_people(tx: Tx, tenant: str, person_ids: Iterable[str]) -> int:
    """Count the different people behind these accounts."""
    return len({min(accounts(tx, tenant, person_id)) for person_id in person_ids})


def can_see_session(person: Person, session: Session) -> bool:
    own = person.id == session.owner and (
        person.agents is None or session.agent_id in person.agents
    )
    return person.reaches(session.tenant) and (person.role == "admin" or own)
