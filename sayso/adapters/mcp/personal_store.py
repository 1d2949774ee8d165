"""Keeps one person's OAuth state for one MCP server in the database, which all nodes share."""

import contextlib
import math
from dataclasses import dataclass

from mcp.client.oauth import OAuthError, StoreKey

from sayso.adapters.mcp.oauth import TokenMasks
from sayso.runtime.approvals import notices
from sayso.runtime.core import clock
from sayso.runtime.core.encryption import WrongKey
from sayso.runtime.core.errors import Forbidden
from sayso.runtime.core.records import PersonalSecret
from sayso.runtime.core.values import Json, Person, digest
from sayso.runtime.engine import Engine
from sayso.runtime.people import identity
from sayso.runtime.ports.personal import CONNECTED
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.unit_of_work import UnitOfWork


@dataclass(frozen=True, slots=True)
class PersonalStore:
    """The SDK's `OAuthStore`, and Sayso's own notes about the same account. All is encrypted."""

    engine: Engine
    masks: TokenMasks
    service: str
    url: str
    person: Person
    # During a sign-in, the decision that it is for. Values are then stored only while that is
    # pending, so neither a used link nor an erased person can leave tokens behind.
    decision_id: str | None = None

    async def get(self, key: StoreKey) -> str | None:
        value = await self.engine.read(lambda tx: self.value(tx, key.kind, self._key(key)))
        self.masks.add(key, value)
        return value

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None
    ) -> bool:
        self.masks.add(key, value)
        name = self._key(key)

        def job(work: UnitOfWork) -> bool:
            self._lock(work)
            if self.decision_id and not notices.lock_pending(work, self.decision_id):
                raise OAuthError("The link has been used, or has expired", reason="link_ended")
            before = work.tx.personal_secrets.lock(**self._where(key.kind, name))
            if self._decrypt(before) != expected:
                return False
            # A refresh keeps the time of the sign-in.
            since = before.created_at if before and not self.decision_id else work.now
            self._put(work, key.kind, name, value, since, work.now + ttl if ttl else math.inf)
            return True

        try:
            return await self.engine.write(job)
        except Forbidden as refusal:
            raise OAuthError(str(refusal).rstrip("."), reason="no_access") from None

    def value(self, tx: Tx, kind: str, key: str) -> str | None:
        return self._decrypt(tx.personal_secrets.get(**self._where(kind, key)))

    def connected_at(self, tx: Tx) -> float | None:
        found = tx.personal_secrets.get(**self._where(CONNECTED, digest(self.url)))
        return found.created_at if found else None

    def note_keys(self, tx: Tx, kind: str) -> list[str]:
        """Return the key of the note of this kind, if there is one, without reading its value."""
        live = Above(clock.now())
        return tx.personal_secrets.pluck("key", expires_at=live, **self._where(kind))

    async def save_note(
        self, kind: str, key: str, value: str | None, ttl: float = math.inf
    ) -> None:
        """Replace the note of this kind. Nothing is stored for someone who is not connected."""

        def job(work: UnitOfWork) -> None:
            self._lock(work)
            if work.tx.personal_secrets.lock(**self._where(CONNECTED, digest(self.url))):
                work.tx.personal_secrets.delete(**self._where(kind))
                self._put(work, kind, key, value, work.now, work.now + ttl)

        await self.engine.write(job)

    def _lock(self, work: UnitOfWork) -> None:
        identity.lock_as_actor(work.tx, self.person)
        # A row lock would not do, because the row may not exist yet.
        work.tx.lock(f"connections/{self.person.tenant}/{self.person.id}/{self.service}")

    def _put(
        self, work: UnitOfWork, kind: str, key: str, value: str | None, since: float, until: float
    ) -> None:
        rows, where = work.tx.personal_secrets, self._where(kind, key)
        if value is None:
            rows.delete(**where)
        else:
            encrypted = work.config.cipher.encrypt(value)
            rows.put(PersonalSecret(**where, value=encrypted, created_at=since, expires_at=until))

    def _decrypt(self, row: PersonalSecret | None) -> str | None:
        """A value encrypted with another key counts as missing, which leads to a new sign-in."""
        if row and row.expires_at > clock.now():
            with contextlib.suppress(WrongKey):
                return self.engine.config.cipher.decrypt(row.value)
        return None

    def _key(self, key: StoreKey) -> str:
        # With the address in the key, a changed `url` never gets the old server's tokens.
        return digest(self.url) if key.kind == CONNECTED else str(key)

    def _where(self, kind: str, key: str | None = None) -> Json:
        own = {"tenant": self.person.tenant, "person_id": self.person.id, "service": self.service}
        return own | {"kind": kind} | ({"key": key} if key else {})
