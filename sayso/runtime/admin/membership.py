"""Let people in, remove them, and join one person's accounts."""

from sayso.runtime.admin import tokens
from sayso.runtime.approvals import grants
from sayso.runtime.core import clock
from sayso.runtime.core.errors import Conflict, Forbidden, Invalid, NotFound, about
from sayso.runtime.core.i18n import Text, tr
from sayso.runtime.core.records import Account, Member
from sayso.runtime.core.states import UNFINISHED
from sayso.runtime.core.values import DEFAULT_TENANT, OPERATOR, WEB, Address, Json, Person, new_id
from sayso.runtime.people import identity
from sayso.runtime.ports.store import Tx
from sayso.runtime.runs import decisions, lifecycle
from sayso.runtime.schedules import operations
from sayso.runtime.unit_of_work import UnitOfWork

MAX_ACCOUNTS = 10


def require_admin(person: Person) -> None:
    if person.role != "admin":
        raise Forbidden("Only an admin can manage people.")


def governs(admin: Person, channel: str) -> bool:
    """A channel's admins manage its people; an admin by token manages the whole tenant's."""
    return admin.channel in (WEB, channel)


def listed(tx: Tx, by: Person, known: identity.People) -> list[Json]:
    require_admin(by)
    ids = {f"{member.channel}:{member.user}" for member in tx.members.find(tenant=by.tenant)}
    held = tx.tokens.find(tenant=by.tenant, kind="api")
    ids |= {token.person_id for token in held}
    live = (token.person for token in held if token.expires_at > clock.now())
    by_token = {p.id: p.role for p in sorted(live, key=lambda person: identity.RANK(person.role))}
    if by.tenant == DEFAULT_TENANT:
        for name, roster in known.rosters.items():
            ids |= {f"{name}:{user}" for user in roster.admins | roster.allow - {"*"}}
    found = []
    for person_id in sorted(ids):
        channel, _, user = person_id.partition(":")
        role = by_token.get(person_id) or known.role(tx, channel, user)
        standing = "removed" if identity.removed(tx, by.tenant, person_id) else role or "no access"
        linked = identity.accounts(tx, by.tenant, person_id)[1:]
        if governs(by, channel):
            found.append({"id": person_id, "role": standing, "linked": linked})
    return found


def add(work: UnitOfWork, by: Person, person_id: str) -> None:
    """Let someone chat. One who was removed gets back what the settings give them."""
    channel, user = _managed(work, by, person_id)
    if channel == WEB:
        raise Invalid("Someone who comes by token is let in by making them one.")
    where = {"tenant": by.tenant, "channel": channel, "user": user}
    work.tx.members.delete(role="removed", **where)
    if work.people.role(work.tx, channel, user) is None:
        work.tx.members.put(Member(role="member", **where))
    work.audit("person_added", by, person=person_id)


def remove(work: UnitOfWork, by: Person, person_id: str) -> tuple[str, ...]:
    """End all that a person can do, on each of their accounts, which it returns."""
    _managed(work, by, person_id)
    tx, tenant = work.tx, by.tenant
    ids = identity.accounts(tx, tenant, person_id)
    if by.id in ids:
        raise Conflict("You cannot remove yourself. Ask another admin.")
    ids = tuple(i for i in ids if i != OPERATOR.id and governs(by, i.partition(":")[0]))
    if not ids:
        raise Conflict("The admin token's holder cannot be removed. Change that token instead.")
    for account in ids:
        work.audit("person_removed", by, person=account)
        _shut_out(work, by, account)
    decisions.recount(work, tenant)
    return ids


def _shut_out(work: UnitOfWork, by: Person, person_id: str) -> None:
    tx, tenant = work.tx, by.tenant
    channel, _, user = person_id.partition(":")
    identity.lock_as_subject(tx, tenant, person_id)
    tx.members.put(Member(tenant=tenant, channel=channel, user=user, role="removed"))
    tx.tokens.delete(tenant=tenant, person_id=person_id, kind=tuple(tokens.LIFETIME))
    tx.tokens.update({"tenant": tenant, "person_id": person_id}, expires_at=0)
    # The runs go first, because until its session is locked, a run can gain a grant or a schedule.
    for run in tx.runs.find(tenant=tenant, sender_id=person_id, status=UNFINISHED):
        if (run := work.run(run.id, run.session_id)).status in UNFINISHED:
            lifecycle.cancel(
                work, run, Text("Stopped, as {name} no longer has access.", name=run.sender.name)
            )
    for grant in tx.grants.find(tenant=tenant):
        if person_id in (grant.person_id, grant.given_by):
            grants.drop(work, by, grant)
    operations.remove_all_of(work, tenant, person_id)


def offer_link(work: UnitOfWork, person: Person) -> str:
    """A code to give from the person's other account. It replaces their last one."""
    identity.lock_quota(work.tx, "join codes", person)
    work.tx.tokens.delete(tenant=person.tenant, person_id=person.id, kind="join")
    return tokens.issue(work.tx, person, "join")


def take_link(work: UnitOfWork, person: Person, code: str) -> Person:
    """Join this account to the one that made the code, which it returns and tells."""
    code = code.strip("` ").lower()
    unknown = NotFound("That code is not known, or is over 10 minutes old. /link makes another.")
    other = tokens.holder(work.tx, code, "join")
    if other is None or other.tenant != person.tenant:
        raise unknown
    if other.id == person.id:
        raise Conflict("Give that code from your other account.")
    identity.lock_membership(
        work.tx, person.tenant
    )  # Only now, so that a wrong code locks nothing.
    identity.require_access(work.tx, person)
    if not tokens.revoke(work.tx, code):
        raise unknown
    _join(work, person, person.id, other.id)
    if other.channel != WEB:
        with work.language_of(address := Address(other.channel, other.user, private=True)):
            text = tr(
                "This account is now linked with `{id}`. If that is not you, tell an admin.",
                id=person.id,
            )
        work.post(address, text)
    return other


def link(work: UnitOfWork, by: Person, one: str, other: str) -> None:
    """An admin's word that two accounts are one person."""
    with about("personId"):
        _managed(work, by, one)
    with about("account"):
        _managed(work, by, other)
        if one == other:
            raise Invalid("Name two different accounts.")
    _join(work, by, one, other)


def unlink(work: UnitOfWork, by: Person, person_id: str) -> None:
    """By an admin and for someone else, or a person could split in two to make up a quorum."""
    _managed(work, by, person_id)
    if len(ids := identity.accounts(work.tx, by.tenant, person_id)) == 1:
        raise NotFound(Text("{person} is not linked with another account.", person=person_id))
    if by.id in ids and by.id != OPERATOR.id:
        raise Conflict("You cannot unlink your own accounts. Ask another admin.")
    work.tx.accounts.delete(tenant=by.tenant, person_id=person_id)
    work.audit("unlinked", by, person=person_id)


def _join(work: UnitOfWork, by: Person, one: str, other: str) -> None:
    tx, tenant, person = work.tx, by.tenant, new_id()
    ids = sorted({*identity.accounts(tx, tenant, one), *identity.accounts(tx, tenant, other)})
    if len(ids) > MAX_ACCOUNTS:
        raise Conflict(Text("One person can have {limit} accounts at most.", limit=MAX_ACCOUNTS))
    tx.accounts.delete(tenant=tenant, person_id=tuple(ids))
    tx.accounts.add(*(Account(tenant=tenant, person_id=i, person=person) for i in ids))
    work.audit("linked", by, accounts=ids)
    decisions.recount(work, tenant)


def _managed(work: UnitOfWork, by: Person, person_id: str) -> tuple[str, str]:
    """Check that an admin may change this person, and lock the tenant's membership for that."""
    require_admin(by)
    identity.lock_membership(work.tx, by.tenant)
    identity.require_access(work.tx, by)  # Or two admins could remove each other.
    channel, _, user = person_id.partition(":")
    channels = [WEB, *(work.people.rosters if by.tenant == DEFAULT_TENANT else ())]
    if channel not in channels or not tokens.NAME.fullmatch(user):
        raise Invalid(
            Text(
                "A person is CHANNEL:ID, where CHANNEL is one of: {choices}.",
                choices=", ".join(channels),
            )
        )
    if not governs(by, channel):
        raise Forbidden(Text("You manage only the people of {channel}.", channel=by.channel))
    return channel, user
