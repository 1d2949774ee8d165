"""Who may chat on each channel, and who may decide there."""

from collections.abc import Mapping
from dataclasses import dataclass

from sayso.runtime.ports.store import Tx
from sayso.runtime.records import Session
from sayso.runtime.tokens import ADMIN
from sayso.runtime.values import DEFAULT_TENANT, WEB, Person, Role


@dataclass(frozen=True, slots=True)
class Roster:
    """A channel's people, from the settings. Without `admins`, a one-time code makes one."""

    admins: frozenset[str] = frozenset()
    allow: frozenset[str] = frozenset()  # "*" is anyone.


class People:
    def __init__(self, rosters: Mapping[str, Roster]) -> None:
        self._rosters = rosters

    def admins(self, tx: Tx, channel: str) -> frozenset[str]:
        if (roster := self._rosters.get(channel)) is None:
            return frozenset()
        if roster.admins:
            return roster.admins
        claimed = tx.members.find(tenant=DEFAULT_TENANT, channel=channel, role="admin")
        return frozenset(member.user for member in claimed)

    def deciders(self, tx: Tx, channel: str) -> frozenset[str]:
        """The ids of those who decide for this channel where a rule names nobody."""
        return frozenset({ADMIN.id, *(f"{channel}:{user}" for user in self.admins(tx, channel))})

    def role(self, tx: Tx, channel: str, user: str) -> Role | None:
        """None for a stranger."""
        if user in self.admins(tx, channel):
            return "admin"
        allow = self._rosters.get(channel, Roster()).allow
        return "member" if user in allow or "*" in allow else None

    def has_access(self, tx: Tx, person: Person) -> bool:
        """Whether someone who was let in earlier still would be."""
        return person.channel == WEB or self.role(tx, person.channel, person.user) is not None


def sees(person: Person, session: Session) -> bool:
    return person.tenant == session.tenant and (
        person.role == "admin" or person.id == session.owner
    )
