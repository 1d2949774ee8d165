"""The port for signing people in to the console at an identity provider."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

from sayso.runtime.core.values import Role

PATH = "/login/sso"  # The page that starts a sign-in. The provider returns to its `/callback`.
ANYONE = "*"


@dataclass(frozen=True, slots=True)
class Identity:
    """Who the provider says that someone is."""

    subject: str  # The provider's own id for them, which never changes.
    user: str  # Their name in Sayso's ids, usually an email address.
    name: str
    groups: frozenset[str]


@dataclass(frozen=True, slots=True)
class Attempt:
    """A sign-in that has begun. The browser keeps it, encrypted, until it returns."""

    state: str
    nonce: str
    code_verifier: str


class IdentityProvider(Protocol):
    """Both methods raise `Conflict` with the cause if the provider fails or refuses."""

    async def begin(self) -> tuple[str, Attempt]:
        """Return the provider's address to send a browser to."""

    async def finish(self, attempt: Attempt, answer: Mapping[str, str]) -> Identity:
        """Check the query with which the browser returned, and ask the provider who it is."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SingleSignOn:
    """The provider, and the roles that the settings give to its groups."""

    provider: IdentityProvider
    issuer: str
    gateway_url: str
    session_seconds: float
    groups_by_role: Mapping[Role, Collection[str]]  # The highest role comes first.

    def role_for(self, groups: Collection[str]) -> Role | None:
        own = {ANYONE, *groups}
        return next((r for r, named in self.groups_by_role.items() if own & set(named)), None)
