"""Who may chat on each channel, who may decide there, and which accounts are one person."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import get_args

from sayso.runtime.core import clock
from sayso.runtime.core.errors import Forbidden
from sayso.runtime.core.records import Grant, Session
from sayso.runtime.core.values import DEFAULT_TENANT, OPERATOR, WEB, Person, Role
from sayso.runtime.ports.store import Above, Tx

RANK = get_args(Role).index


@dataclass(frozen=True, slots=True)
class Roster:
    """A channel's people, from the settings. Without `admins`, a one-time code makes one."""

    admins: frozenset[str] = frozenset()
    allow: frozenset[str] = frozenset()  # "*" is anyone.
    agents: tuple[int | str, ...] = ()  # Its own agent and those of `/agent`, by id or by name.


class People:
    def __init__(self, rosters: Mapping[str, Roster]) -> None:
        self.rosters = rosters

    def admins(self, tx: Tx, channel: str) -> frozenset[str]:
        if (roster := self.rosters.get(channel)) is None:
            return frozenset()
        known = tx.members.find(tenant=DEFAULT_TENANT, channel=channel, role=("admin", "removed"))
        named = roster.admins - {member.user for member in known if member.role == "removed"}
        return named or frozenset(member.user for member in known if member.role == "admin")

    def deciders(
        self, tx: Tx, tenant: str, channel: str, roles: tuple[Role, ...] = ("approver", "admin")
    ) -> set[str]:
        """The ids of those who decide for this channel where a rule names nobody."""
        live = tx.tokens.find(tenant=tenant, kind="api", expires_at=Above(clock.now()))
        by_token = (token.person_id for token in live if token.person.role in roles)
        return {OPERATOR.id, *by_token, *(f"{channel}:{u}" for u in self.admins(tx, channel))}

    def role(self, tx: Tx, channel: str, user: str) -> Role | None:
        """None for a stranger, and for someone who was removed."""
        if (roster := self.rosters.get(channel)) is None:
            return None
        member = tx.members.get(tenant=DEFAULT_TENANT, channel=channel, user=user)
        if member and member.role == "removed":
            return None
        claimed = member and member.role == "admin"
        if user in roster.admins or (claimed and user in self.admins(tx, channel)):
            return "admin"
        paired = member and not claimed
        return "member" if paired or user in roster.allow or "*" in roster.allow else None

    def has_access(self, tx: Tx, person: Person) -> bool:
        """Whether someone who was let in earlier still would be."""
        if person.channel != WEB:
            return self.role(tx, person.channel, person.user) is not None
        if person == OPERATOR:
            return True
        # A program that embeds the engine names its people itself, and they have no tokens.
        lapsed = tokens_lapsed(tx, person.tenant, person.id, person.role)
        return not (lapsed or removed(tx, person.tenant, person.id))


def lock_as_actor(tx: Tx, person: Person) -> None:
    """Before a person votes, signs in or schedules. Their removal then comes before or after.

    It is a shared lock, so one person's acts do not wait for each other. Raises `Forbidden` if
    the removal came first.
    """
    tx.lock(f"people/{person.tenant}/{person.id}", shared=True)
    require_access(tx, person)


def require_access(tx: Tx, person: Person) -> None:
    """Refuse someone who was removed, or whose token was revoked, since they were let through."""
    if person.id != OPERATOR.id and (
        removed(tx, person.tenant, person.id)
        or (person.channel == WEB and tokens_lapsed(tx, person.tenant, person.id, person.role))
    ):
        raise Forbidden("You no longer have access.")


def lock_as_subject(tx: Tx, tenant: str, person_id: str) -> None:
    """Before a person loses rights or data. It waits for their acts that are under way."""
    tx.lock(f"people/{tenant}/{person_id}")


def lock_membership(tx: Tx, tenant: str) -> None:
    """Before a change to who belongs to a tenant, or to which accounts are linked."""
    tx.lock(f"membership/{tenant}")


def lock_quota(tx: Tx, kind: str, person: Person) -> None:
    """Before counting what a person has of this kind, on all their accounts, to add one more."""
    tx.lock(f"{kind}/{person.tenant}/{min(accounts(tx, person.tenant, person.id))}")


def tokens_lapsed(tx: Tx, tenant: str, person_id: str, role: Role = "member") -> bool:
    """Whether someone has had tokens, and has no live one of this role or a higher one."""
    held = tx.tokens.find(tenant=tenant, person_id=person_id, kind="api")
    live = [RANK(token.person.role) for token in held if token.expires_at > clock.now()]
    return bool(held) and max(live, default=-1) < RANK(role)


def givers_tokens_lapsed(tx: Tx, grant: Grant) -> bool:
    """Someone whom a rule names can approve with any token. Others need an approver's."""
    role: Role = "member" if grant.policy.approvers else "approver"
    return tokens_lapsed(tx, grant.tenant, grant.given_by or "", role)


def removed(tx: Tx, tenant: str, person_id: str) -> bool:
    channel, _, user = person_id.partition(":")
    return bool(tx.members.count(tenant=tenant, channel=channel, user=user, role="removed"))


def accounts(tx: Tx, tenant: str, person_id: str) -> tuple[str, ...]:
    """This id, then the same person's others."""
    while own := tx.accounts.get(tenant=tenant, person_id=person_id):
        linked = sorted(tx.accounts.distinct("person_id", tenant=tenant, person=own.person))
        if person_id in linked:  # Otherwise a link has replaced the rows between the two reads.
            return (person_id, *(other for other in linked if other != person_id))
    return (person_id,)


def heads(tx: Tx, tenant: str, person_ids: Iterable[str]) -> int:
    """How many people these accounts are."""
    return len({min(accounts(tx, tenant, person_id)) for person_id in person_ids})


def sees(person: Person, session: Session) -> bool:
    own = person.id == session.owner and (
        person.agents is None or session.agent_id in person.agents
    )
    return person.reaches(session.tenant) and (person.role == "admin" or own)
