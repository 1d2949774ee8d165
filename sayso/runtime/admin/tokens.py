"""API tokens, sign-in links, browser sessions and join codes. Only a token's hash is stored."""

import hashlib
import math
import re
import secrets
from collections.abc import Sequence

from sayso.runtime.audit import chain
from sayso.runtime.core import clock
from sayso.runtime.core.errors import Forbidden, Invalid, NotFound
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Token, TokenKind
from sayso.runtime.core.values import OPERATOR, WEB, Json, Person, Role
from sayso.runtime.people import identity
from sayso.runtime.ports.store import Below, Tx

LIFETIME: dict[TokenKind, int] = {"link": 3600, "browser": 30 * 86_400, "join": 600}
NAME = re.compile(r"[\w@][\w.@+-]{0,99}")  # The pattern for a token's user or tenant.


def issue(tx: Tx, person: Person, kind: TokenKind, seconds: float | None = None) -> str:
    """Create and store a token, and return its secret."""
    if kind in LIFETIME:  # People request these themselves, whereas an admin creates an API token.
        identity.lock_as_actor(tx, person)
    return _new_secret(tx, person, kind, seconds)


def issue_unseen(tx: Tx, person: Person, seconds: float, subject: str) -> None:
    """Store the API token that stands for a single sign-on. Its secret is thrown away."""
    _store(tx, secrets.token_urlsafe(32), person, "api", seconds, subject)


def live(tx: Tx, secret: str, kind: TokenKind) -> Token | None:
    """Return the token with this secret, unless it has expired or been revoked."""
    return live_by_hash(tx, hash_secret(secret), kind)


def live_by_hash(tx: Tx, secret_hash: str, kind: TokenKind) -> Token | None:
    token = tx.tokens.get(hash=secret_hash, kind=kind)
    return token if token and token.expires_at > clock.now() else None


def holder(tx: Tx, secret: str, kind: TokenKind) -> Person | None:
    token = live(tx, secret, kind)
    return token.person if token else None


def is_ours(tx: Tx, secret: str) -> bool:
    return bool(tx.tokens.count(hash=hash_secret(secret)))


def revoke(tx: Tx, secret: str) -> bool:
    return bool(tx.tokens.delete(hash=hash_secret(secret)))


def sign_in(tx: Tx, link: str) -> str | None:
    """Exchange a sign-in link's token for a browser session's token. A link works only once."""
    if (person := holder(tx, link, "link")) is None:
        return None
    try:
        identity.lock_as_actor(tx, person)
    except Forbidden:
        return None
    return _new_secret(tx, person, "browser") if revoke(tx, link) else None


def record_admin_token(tx: Tx, secret: str) -> None:
    """Record the admin token at start-up. If it has changed, sign out the operator's browsers."""
    identity.lock_as_subject(tx, OPERATOR.tenant, OPERATOR.id)
    if live(tx, secret, "admin"):
        return
    if tx.tokens.delete(kind="admin"):
        tx.tokens.delete(person_id=OPERATOR.id, kind=tuple(LIFETIME))
        chain.append(tx, OPERATOR.tenant, "token_revoked", chain.SAYSO, {"person": OPERATOR.id})
    revoke(tx, secret)  # It may have been someone's API token until now.
    _store(tx, secret, OPERATOR, "admin")


def create(
    tx: Tx,
    by: Person,
    user: str,
    tenant: str,
    role: Role,
    seconds: float | None = None,
    agents: Sequence[int | str] | None = None,
) -> tuple[str, Token]:
    """Create an API token, and return its secret and record. This lets a removed user in again.

    If `agents` is given, the token may use only those agents, named by id or by name.
    """
    _require_admin(by)
    for what, name in (("user", user), ("tenant", tenant)):
        if not NAME.fullmatch(name):
            raise Invalid(
                Text(
                    "A {what} is up to 100 letters, digits and . _ - + @, without spaces.",
                    what=what,
                ),
                field=what,
            )
    if not by.reaches(tenant):
        raise Forbidden(
            Text("You can make tokens only in your own tenant, {tenant}.", tenant=by.tenant),
            field="tenant",
        )
    if agents is not None and role == "admin":
        raise Invalid("An admin can use every agent, so their token names none.", field="agents")
    ids = None if agents is None else tuple(sorted({_agent_id(tx, tenant, a) for a in agents}))
    person = Person(WEB, user, user, role, tenant, ids)
    if person.id == OPERATOR.id:
        raise Invalid(
            "The user `admin` is whoever holds the admin token. Choose another name.", field="user"
        )
    identity.lock_membership(tx, tenant)
    identity.require_access(tx, by)
    tx.members.delete(tenant=tenant, channel=WEB, user=user)
    secret = issue(tx, person, "api", seconds)
    [token] = tx.tokens.find(hash=hash_secret(secret))
    facts: Json = {"token": token.id, "person": person.id, "role": role, "seconds": seconds}
    facts |= {} if ids is None else {"agents": ids}
    chain.append(tx, tenant, "token_made", by.id, facts)
    return secret, token


def list_tokens(tx: Tx, by: Person) -> list[Token]:
    _require_admin(by)
    made = tx.tokens.find(kind="api", subject=None, order="created_at")
    return [token for token in made if by.reaches(token.tenant)]


def withdraw(tx: Tx, by: Person, token_id: str) -> None:
    """Revoke an API token and the grants that depend on it, and sign out its user's browsers."""
    wanted = token_id.strip().lower()
    if not (token := next((t for t in list_tokens(tx, by) if t.id == wanted), None)):
        raise NotFound("There is no token with that id.")
    identity.lock_as_subject(tx, token.tenant, token.person_id)
    tx.tokens.update({"hash": token.hash}, expires_at=0)
    tx.tokens.delete(tenant=token.tenant, person_id=token.person_id, kind=tuple(LIFETIME))
    facts = {"token": token.id, "person": token.person_id}
    chain.append(tx, token.tenant, "token_revoked", by.id, facts)
    for grant in tx.grants.find(tenant=token.tenant, given_by=token.person_id):
        if identity.givers_tokens_lapsed(tx, grant) and tx.grants.delete(id=grant.id):
            facts = {"grant": grant.id, "tool": grant.tool}
            chain.append(tx, token.tenant, "grant_revoked", by.id, facts)


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _new_secret(tx: Tx, person: Person, kind: TokenKind, seconds: float | None = None) -> str:
    # A join code is typed into a chat, where `_` would be markup.
    secret = secrets.token_hex(10) if kind == "join" else secrets.token_urlsafe(32)
    if kind == "api":
        secret = f"sayso_{secret}"
    _store(tx, secret, person, kind, seconds)
    return secret


def _store(
    tx: Tx,
    secret: str,
    person: Person,
    kind: TokenKind,
    seconds: float | None = None,
    subject: str | None = None,
) -> None:
    now = clock.now()
    tx.tokens.delete(kind=tuple(LIFETIME), expires_at=Below(now))
    token = Token(
        hash=hash_secret(secret),
        tenant=person.tenant,
        kind=kind,
        person=person,
        person_id=person.id,
        created_at=now,
        expires_at=now + (seconds or LIFETIME.get(kind, math.inf)),
        subject=subject,
    )
    tx.tokens.add(token)


def _agent_id(tx: Tx, tenant: str, name_or_id: int | str) -> int:
    agents = tx.agents.find(tenant=tenant, order="id")
    named = [agent for agent in agents if agent.name == name_or_id]
    if found := named or [agent for agent in agents if str(agent.id) == str(name_or_id)]:
        return found[0].id
    names = ", ".join(agent.name for agent in agents) or "none"
    raise Invalid(
        Text("There is no agent {name}. There is: {names}.", name=repr(name_or_id), names=names),
        field="agents",
    )


def _require_admin(person: Person) -> None:
    if person.role != "admin":
        raise Forbidden("Only an admin can manage tokens.")
