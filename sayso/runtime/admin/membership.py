"""Adds and removes people, and links the accounts that belong to one person."""

import re

from sayso.runtime.admin import tokens
from sayso.runtime.approvals import grants
from sayso.runtime.core import clock, versions
from sayso.runtime.core.errors import Conflict, Forbidden, Invalid, NotFound, for_field
from sayso.runtime.core.i18n import Text, tr
from sayso.runtime.core.records import Account, Member
from sayso.runtime.core.states import UNFINISHED
from sayso.runtime.core.values import (
    DEFAULT_TENANT,
    OPERATOR,
    WEB,
    Address,
    Json,
    Person,
    Role,
    new_id,
)
from sayso.runtime.people import identity
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.runs import connections, decisions, lifecycle
from sayso.runtime.schedules import operations
from sayso.runtime.unit_of_work import Configuration, UnitOfWork

_PLATFORM_ID = re.compile(r"[\w@][\w.@+=/:\[\]-]{0,254}")  # It may end in a server's name and port.

MAX_ACCOUNTS = 10


def require_admin(person: Person) -> None:
    if person.role != "admin":
        raise Forbidden("Only an admin can manage people.")


def manages_channel(admin: Person, channel: str) -> bool:
    """Whether an admin manages this channel's people.

    An admin with a token manages all channels.
    """
    return admin.channel in (WEB, channel)


def list_people(
    tx: Tx, by: Person, people: identity.People, after: str = "", limit: int | None = None
) -> list[Json]:
    """List the people whom this admin manages, in order of id."""
    require_admin(by)
    ids = {f"{member.channel}:{member.user}" for member in tx.members.find(tenant=by.tenant)}
    ids.update(tx.tokens.distinct("person_id", tenant=by.tenant, kind="api"))
    if by.tenant == DEFAULT_TENANT:
        for name, roster in people.rosters.items():
            ids |= {f"{name}:{user}" for user in roster.admins | roster.allow - {"*"}}
            in_groups = identity.users_in(tx, name, roster.admin_groups | roster.allowed_groups)
            ids |= {f"{name}:{user}" for user in in_groups}
    listed = sorted(i for i in ids if i > after and manages_channel(by, i.partition(":")[0]))
    return [_describe(tx, by.tenant, people, person_id) for person_id in listed[:limit]]


def get_person(tx: Tx, by: Person, people: identity.People, person_id: str) -> Json:
    """Describe one account. One that Sayso does not know has no access."""
    require_admin(by)
    return _describe(tx, by.tenant, people, person_id)


def editable(person: Json) -> object:
    """Return what a person's version depends on: what a change of role or a removal affects."""
    return person["role"], person["linked"]


def is_erased(tx: Tx, tenant: str, person_id: str) -> bool:
    channel, _, user = person_id.partition(":")
    return bool(tx.members.count(tenant=tenant, channel=channel, user=user, erased=True))


def may_sign_on(tx: Tx, config: Configuration, tenant: str, person_id: str) -> bool:
    """Whether an account may be one of single sign-on. Erasing it leaves no record of that."""
    if tenant != DEFAULT_TENANT or config.single_sign_on is None:
        return False
    return bool(identity.sign_on_token(tx, tenant, person_id)) or is_erased(tx, tenant, person_id)


def _describe(tx: Tx, tenant: str, people: identity.People, person_id: str) -> Json:
    channel, _, user = person_id.partition(":")
    if person_id == OPERATOR.id:
        role: Role | None = OPERATOR.role
    elif channel == WEB:
        live = tx.tokens.find(
            tenant=tenant, person_id=person_id, kind="api", expires_at=Above(clock.now())
        )
        role = max((token.person.role for token in live), key=identity.role_rank, default=None)
    else:
        role = people.role(tx, channel, user) if tenant == DEFAULT_TENANT else None
    return {
        "id": person_id,
        "name": identity.name_of(tx, tenant, person_id),
        "role": "removed" if identity.is_removed(tx, tenant, person_id) else role or "no access",
        "linked": identity.accounts(tx, tenant, person_id)[1:],
    }


def add(work: UnitOfWork, by: Person, person_id: str) -> None:
    """Let someone chat. A person who was removed gets back the role that the settings give them."""
    channel, user = lock_for_admin(work, by, person_id)
    if channel == WEB and not may_sign_on(work.tx, work.config, by.tenant, person_id):
        raise Invalid("Someone who comes by token is let in by making them one.")
    where: Json = {"tenant": by.tenant, "channel": channel, "user": user}
    work.tx.members.delete(role="removed", **where)
    if channel != WEB and work.people.role(work.tx, channel, user) is None:
        work.tx.members.put(Member(role="member", **where))
    work.audit("person_added", by, person=person_id)


def remove(
    work: UnitOfWork, by: Person, person_id: str, version: str | None = None
) -> tuple[str, ...]:
    """Remove a person's access on each of their accounts, and return those accounts."""
    lock_for_admin(work, by, person_id)
    tx, tenant = work.tx, by.tenant
    versions.check(version, editable(get_person(tx, by, work.people, person_id)))
    ids = identity.accounts(tx, tenant, person_id)
    if by.id in ids:
        raise Conflict("You cannot remove yourself. Ask another admin.")
    ids = tuple(i for i in ids if i != OPERATOR.id and manages_channel(by, i.partition(":")[0]))
    if not ids:
        raise Conflict("The admin token's holder cannot be removed. Change that token instead.")
    for account in ids:
        work.audit("person_removed", by, person=account)
        _revoke_access(work, by, account)
    decisions.recount(work, tenant)
    return ids


def offer_link(work: UnitOfWork, person: Person) -> str:
    """Return a code to enter from the person's other account. It replaces their previous code."""
    identity.lock_quota(work.tx, "join codes", person)
    work.tx.tokens.delete(tenant=person.tenant, person_id=person.id, kind="join")
    return tokens.issue(work.tx, person, "join")


def take_link(work: UnitOfWork, person: Person, code: str) -> Person:
    """Link this account with the account that made the code. Notify and return that account."""
    code = code.strip("` ").lower()
    unknown = NotFound("That code is not known, or is over 10 minutes old. /link makes another.")
    other = tokens.holder(work.tx, code, "join")
    if other is None or other.tenant != person.tenant:
        raise unknown
    if other.id == person.id:
        raise Conflict("Give that code from your other account.")
    # The lock is taken only now, so that a wrong code locks nothing.
    identity.lock_membership(work.tx, person.tenant)
    identity.require_access(work.tx, person)
    if not tokens.revoke(work.tx, code):
        raise unknown
    _link_accounts(work, person, person.id, other.id)
    if other.channel != WEB:
        with work.language_of(address := Address(other.channel, other.user, private=True)):
            text = tr(
                "This account is now linked with `{id}`. If that is not you, tell an admin.",
                id=person.id,
            )
        work.post(address, text)
    return other


def link(work: UnitOfWork, by: Person, one: str, other: str) -> None:
    """Link two accounts because an admin says that they belong to one person."""
    with for_field("personId"):
        lock_for_admin(work, by, one)
    with for_field("account"):
        lock_for_admin(work, by, other)
        if one == other:
            raise Invalid("Name two different accounts.")
    _link_accounts(work, by, one, other)


def unlink(work: UnitOfWork, by: Person, person_id: str) -> None:
    """Unlink an account. Only another admin may, or one person could count twice in a quorum."""
    lock_for_admin(work, by, person_id)
    if len(ids := identity.accounts(work.tx, by.tenant, person_id)) == 1:
        raise NotFound(Text("{person} is not linked with another account.", person=person_id))
    if by.id in ids and by.id != OPERATOR.id:
        raise Conflict("You cannot unlink your own accounts. Ask another admin.")
    work.tx.accounts.delete(tenant=by.tenant, person_id=person_id)
    work.audit("unlinked", by, person=person_id)


def _revoke_access(work: UnitOfWork, by: Person, person_id: str) -> None:
    tx, tenant = work.tx, by.tenant
    channel, _, user = person_id.partition(":")
    identity.lock_as_subject(tx, tenant, person_id)
    tx.members.put(Member(tenant=tenant, channel=channel, user=user, role="removed"))
    tx.tokens.delete(tenant=tenant, person_id=person_id, kind=tuple(tokens.LIFETIME))
    tx.tokens.update({"tenant": tenant, "person_id": person_id}, expires_at=0)
    # Stop the runs first, because a run can gain a grant or a schedule until its session is locked.
    for run in tx.runs.find(tenant=tenant, sender_id=person_id, status=UNFINISHED):
        if (run := work.lock_run(run.id, run.session_id)).status in UNFINISHED:
            lifecycle.cancel(
                work, run, Text("Stopped, as {name} no longer has access.", name=run.sender.name)
            )
    for grant in tx.grants.find(tenant=tenant):
        if person_id in (grant.person_id, grant.given_by):
            grants.drop(work, by, grant)
    operations.remove_all_of(work, tenant, person_id)
    connections.remove_all_of(work, tenant, person_id)


def _link_accounts(work: UnitOfWork, by: Person, one: str, other: str) -> None:
    tx, tenant, person = work.tx, by.tenant, new_id()
    ids = sorted({*identity.accounts(tx, tenant, one), *identity.accounts(tx, tenant, other)})
    if len(ids) > MAX_ACCOUNTS:
        raise Conflict(Text("One person can have {limit} accounts at most.", limit=MAX_ACCOUNTS))
    tx.accounts.delete(tenant=tenant, person_id=tuple(ids))
    tx.accounts.add(*(Account(tenant=tenant, person_id=i, person=person) for i in ids))
    work.audit("linked", by, accounts=ids)
    decisions.recount(work, tenant)


def lock_for_admin(work: UnitOfWork, by: Person, person_id: str) -> tuple[str, str]:
    """Check that an admin may change this person, and lock the tenant's membership for that."""
    require_admin(by)
    identity.lock_membership(work.tx, by.tenant)
    identity.require_access(work.tx, by)  # Otherwise two admins could remove each other.
    channel, _, user = person_id.partition(":")
    channels = [WEB, *(work.people.rosters if by.tenant == DEFAULT_TENANT else ())]
    pattern = tokens.NAME if channel == WEB else _PLATFORM_ID
    if channel not in channels or not pattern.fullmatch(user):
        raise Invalid(
            Text(
                "A person is CHANNEL:ID, where CHANNEL is one of: {choices}.",
                choices=", ".join(channels),
            )
        )
    if not manages_channel(by, channel):
        raise Forbidden(Text("You manage only the people of {channel}.", channel=by.channel))
    return channel, user
