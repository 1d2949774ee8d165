"""Changes a person's role: in their tokens, or on their channel."""

from dataclasses import replace

from sayso.runtime.admin import membership
from sayso.runtime.approvals import grants
from sayso.runtime.core import clock, versions
from sayso.runtime.core.errors import Conflict, Invalid
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Member
from sayso.runtime.core.values import DEFAULT_TENANT, OPERATOR, WEB, Json, Person, Role
from sayso.runtime.people import groups, identity
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.runs import decisions
from sayso.runtime.unit_of_work import UnitOfWork


def why_fixed(tx: Tx, by: Person, people: identity.People, person_id: str) -> str | None:
    """Return why this admin cannot change the role of a person with access, or None if they can."""
    channel, _, user = person_id.partition(":")
    token = identity.sign_on_token(tx, by.tenant, person_id) if channel == WEB else None
    if token and token.expires_at > clock.now():
        return Text("Their groups at the provider of single sign-on decide their role.")
    if person_id == by.id:  # This also means that an admin always remains.
        return Text("You cannot change your own role. Ask another admin.")
    if person_id == OPERATOR.id:
        return Text("Whoever holds the admin token is an admin.")
    if channel == WEB:
        return None
    roster = people.roster(channel)
    in_groups = groups.of(tx, DEFAULT_TENANT, person_id, last_known=True)
    if user in roster.admins or roster.admin_groups & in_groups:
        return Text("The settings make them an admin, in channels.{name}.admins.", name=channel)
    if people.admins(tx, channel) == {user}:
        return Text("They are the only admin of {name}. Make another one first.", name=channel)
    return None


def change(work: UnitOfWork, by: Person, person_id: str, role: Role, version: str | None) -> Json:
    """Give one account a role, and return the person as `membership.get_person` does."""
    tx, (channel, user) = work.tx, membership.lock_for_admin(work, by, person_id)
    identity.lock_as_subject(tx, by.tenant, person_id)
    person = membership.get_person(tx, by, work.people, person_id)
    versions.check(version, membership.editable(person))
    if (before := person["role"]) == role:
        return person
    if before in ("removed", "no access"):
        raise Conflict("They have no access now. Let them in, or make them a token.", field="role")
    if why := why_fixed(tx, by, work.people, person_id):
        raise Conflict(why, field="role")
    if channel == WEB:
        _change_tokens(tx, by.tenant, person_id, before, role)
    else:
        _change_member(work, channel, user, role)
    work.audit("role_changed", by, person=person_id, role=role, before=before)
    grants.drop_lapsed_of(work, by, person_id)
    decisions.recount(work, by.tenant)
    return membership.get_person(tx, by, work.people, person_id)


def _change_tokens(tx: Tx, tenant: str, person_id: str, before: Role, role: Role) -> None:
    """Change live tokens and sign-ins. A token that was made weaker than the rest is not raised."""
    rank = identity.role_rank
    live = tx.tokens.find(tenant=tenant, person_id=person_id, expires_at=Above(clock.now()))
    changing = [t for t in live if t.person.role == before or rank(t.person.role) > rank(role)]
    if role == "admin":
        changing = [token for token in changing if token.person.agents is None]
        if not any(token.kind == "api" for token in changing):
            raise Conflict(
                "Their token is limited to some agents, and an admin's cannot be. Make a new one.",
                field="role",
            )
    for token in changing:
        tx.tokens.update({"hash": token.hash}, person=replace(token.person, role=role))


def _change_member(work: UnitOfWork, channel: str, user: str, role: Role) -> None:
    if role == "approver":
        raise Invalid(
            "A chat account is a member or an admin. To let it approve, name it in a rule.",
            field="role",
        )
    rows, key = work.tx.members, {"tenant": DEFAULT_TENANT, "channel": channel, "user": user}
    old = rows.get(**key)
    rows.delete(**key)
    # Someone whom the settings allow needs no row, which would outlast their entry there.
    if role == "admin" or work.people.role(work.tx, channel, user) is None:
        name = old.name if old else ""
        member = Member(tenant=DEFAULT_TENANT, channel=channel, user=user, role=role, name=name)
        rows.add(replace(member, appointed=role == "admin"))
