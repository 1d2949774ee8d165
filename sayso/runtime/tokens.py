"""Sign-in links and browser sessions. Only a token's hash is stored."""

import hashlib
import secrets
import time
from typing import Literal

from sayso.runtime.ports.store import Below, Tx
from sayso.runtime.records import Token
from sayso.runtime.values import WEB, Person

Kind = Literal["link", "browser"]
ADMIN = Person(WEB, "admin", "admin", "admin")  # Whoever holds the admin token.
LIFETIME: dict[Kind, int] = {"link": 3600, "browser": 30 * 86_400}


def issue(tx: Tx, person: Person, kind: Kind) -> str:
    secret, now = secrets.token_urlsafe(32), time.time()
    tx.tokens.delete(expires_at=Below(now))
    token = Token(
        hash=_hash(secret),
        tenant=person.tenant,
        kind=kind,
        person=person,
        person_id=person.id,
        expires_at=now + LIFETIME[kind],
    )
    tx.tokens.add(token)
    return secret


def holder(tx: Tx, secret: str, kind: Kind) -> Person | None:
    token = tx.tokens.get(hash=_hash(secret), kind=kind)
    return token.person if token and token.expires_at > time.time() else None


def is_ours(tx: Tx, secret: str) -> bool:
    return bool(tx.tokens.count(hash=_hash(secret)))


def revoke(tx: Tx, secret: str) -> bool:
    return bool(tx.tokens.delete(hash=_hash(secret)))


def sign_in(tx: Tx, link: str) -> str | None:
    """Trade a link's token, once, for a browser's."""
    person = holder(tx, link, "link")
    return issue(tx, person, "browser") if person and revoke(tx, link) else None


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
