"""Gives access to the people whom an identity provider has signed in.

Such a person is `web:USER`, and holds an API token whose secret nobody has. So every rule about
roles, agents and removal treats them like anyone else who has a token. The token outlasts their
browser session, so that their schedules and votes do not end each evening.
"""

from dataclasses import replace

from sayso.runtime.admin import tokens
from sayso.runtime.approvals import grants
from sayso.runtime.approvals.guard import Guard
from sayso.runtime.audit.chain import SAYSO
from sayso.runtime.core.errors import Forbidden, Refused
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Token
from sayso.runtime.core.values import DEFAULT_TENANT, OPERATOR, SSO, WEB, Json, Person, Role
from sayso.runtime.people import groups, identity
from sayso.runtime.ports.single_sign_on import Identity, SingleSignOn
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.runs import decisions
from sayso.runtime.unit_of_work import UnitOfWork

ACCESS_SECONDS = 30 * 86_400  # How long after their last sign-in someone keeps their access.
_GROUP_PREFIX = groups.platform_group(SSO, "")
_NAMED_GROUPS = 10


def sign_in(work: UnitOfWork, who: Identity, sso: SingleSignOn, guard: Guard) -> str | Refused:
    """Store a person's role and groups, and return the secret of their browser session.

    A refusal is returned and not raised, because it is audited and may have ended their access.
    """
    tx, role = work.tx, sso.role_for(who.groups)
    person = Person(WEB, who.user, who.name, role or "member")
    identity.lock_membership(tx, DEFAULT_TENANT)
    identity.lock_as_subject(tx, DEFAULT_TENANT, person.id)
    earlier, subject = (
        identity.sign_on_token(tx, DEFAULT_TENANT, person.id),
        f"{sso.issuer} {who.subject}",
    )
    if refusal := _why_not_theirs(tx, person, subject, earlier):
        work.audit("sign_in_refused", SAYSO, person=person.id, reason=refusal)
        return Forbidden(refusal)

    group_ids = [_GROUP_PREFIX + group for group in who.groups] if role else []
    groups.replace_groups_of(tx, person.id, group_ids, work.now + sso.session_seconds)
    if earlier:
        _set_role(work, earlier, role)
    if role:
        tx.tokens.delete(tenant=DEFAULT_TENANT, person_id=person.id, subject=Above(""))
        seconds = max(ACCESS_SECONDS, sso.session_seconds)
        tokens.issue_unseen(tx, person, seconds, subject)
    if earlier:
        grants.drop_lapsed(work, guard)
        decisions.recount(work, DEFAULT_TENANT)
    if role is None:
        work.audit("sign_in_refused", SAYSO, person=person.id, reason="No group gives a role.")
        return Forbidden(_no_role(who))
    work.audit("signed_in", person, role=role)
    return tokens.issue(tx, person, "browser", sso.session_seconds)


def apply_settings(work: UnitOfWork) -> None:
    """Give everyone the role that the settings now give to their groups, or end their access."""
    tx, sso = work.tx, work.config.single_sign_on
    live: Json = {"tenant": DEFAULT_TENANT, "subject": Above(""), "expires_at": Above(work.now)}
    if tx.tokens.count(**live):
        identity.lock_membership(tx, DEFAULT_TENANT)
    for token in tx.tokens.find(**live):
        role = None
        if sso and _issuer(token.subject or "") == sso.issuer:
            known = groups.of(tx, DEFAULT_TENANT, token.person_id, last_known=True)
            theirs = [group for group in known if group.startswith(_GROUP_PREFIX)]
            role = sso.role_for([group.removeprefix(_GROUP_PREFIX) for group in theirs])
        _set_role(work, token, role)


def _set_role(work: UnitOfWork, token: Token, role: Role | None) -> None:
    """Change a role, or end the access. The person's browsers must then sign in again."""
    if role == token.person.role or not token.expires_at:
        return
    tx = work.tx
    identity.lock_as_subject(tx, token.tenant, token.person_id)
    tx.tokens.delete(tenant=token.tenant, person_id=token.person_id, kind=tuple(tokens.LIFETIME))
    if role:
        tx.tokens.update({"hash": token.hash}, person=replace(token.person, role=role))
    else:
        tx.tokens.update({"hash": token.hash}, expires_at=0)
        groups.forget_person(tx, token.tenant, token.person_id)
    work.audit("role_changed", SAYSO, person=token.person_id, role=role)


def _why_not_theirs(tx: Tx, person: Person, subject: str, earlier: Token | None) -> str | None:
    if person.id == OPERATOR.id or not tokens.NAME.fullmatch(person.user):
        return Text(
            "{user} cannot be a user's name in Sayso. Ask an admin to set [sso] user_claim.",
            user=repr(person.user[:100]),
        )
    if identity.is_removed(tx, DEFAULT_TENANT, person.id):
        return "You no longer have access. An admin can give it back."
    known = earlier.subject if earlier else None
    if known and known != subject and _issuer(known) == _issuer(subject):
        return Text(
            "{user} has signed in before from another account at your provider. If that account "
            "is gone, an admin can erase {id}.",
            user=person.user,
            id=person.id,
        )
    return None


def _issuer(subject: str) -> str:
    return subject.partition(" ")[0]


def _no_role(who: Identity) -> str:
    if not who.groups:
        return Text(
            "Your provider names no groups for {user}, so you have no role here. If it should, "
            "ask an admin to check [sso] groups_claim and scopes.",
            user=who.user,
        )
    return Text(
        "{user} is in no group that may use Sayso. Your provider names these: {groups}.",
        user=who.user,
        groups=", ".join(sorted(who.groups)[:_NAMED_GROUPS]),
    )
