"""Signs people in at an OpenID Connect provider, with Authlib. It uses the code flow with PKCE."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import BaseApp, FrameworkIntegration
from authlib.integrations.base_client.async_app import AsyncOAuth2Mixin
from authlib.integrations.base_client.async_openid import AsyncOpenIDMixin
from authlib.integrations.httpx_client import AsyncOAuth2Client

from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.values import fix_surrogates
from sayso.runtime.ports.single_sign_on import Attempt, Identity

REQUEST_SECONDS = 10
MAX_GROUPS, MAX_CHARACTERS = 1000, 500  # For one person, and for a name or an error's text.


class _Client(AsyncOAuth2Mixin[httpx2.Response], AsyncOpenIDMixin, BaseApp[Any]):
    """Authlib's client, put together as its own integrations with web frameworks do it."""

    client_cls = AsyncOAuth2Client


@dataclass(frozen=True, slots=True, kw_only=True)
class Registration:
    """How Sayso is registered at the provider, and which of its claims Sayso reads."""

    discovery_url: str
    client_id: str
    client_secret: str | None
    redirect_uri: str
    scopes: Sequence[str]
    user_claim: str
    groups_claim: str


class OpenIdProvider:
    """Implements `IdentityProvider`. It contacts the provider only when someone signs in."""

    def __init__(self, registration: Registration) -> None:
        self._registration = registration
        self._client = _Client(
            FrameworkIntegration("sso"),
            client_id=registration.client_id,
            client_secret=registration.client_secret,
            server_metadata_url=registration.discovery_url,
            client_kwargs={"code_challenge_method": "S256", "timeout": REQUEST_SECONDS},
        )

    async def begin(self) -> tuple[str, Attempt]:
        with _explain_errors():
            metadata = await self._client.load_server_metadata()
            # Some providers send groups only for this scope, and others refuse a scope they lack.
            offered = ["groups"] if "groups" in metadata.get("scopes_supported", ()) else []
            scopes = ["openid", "email", "profile", *offered, *self._registration.scopes]
            begun = await self._client.create_authorization_url(
                self._registration.redirect_uri, scope=" ".join(dict.fromkeys(scopes))
            )
        return begun["url"], Attempt(begun["state"], begun["nonce"], begun["code_verifier"])

    async def finish(self, attempt: Attempt, answer: Mapping[str, str]) -> Identity:
        if "code" not in answer:
            raise _failure(answer.get("error_description") or answer.get("error") or "no code")
        with _explain_errors():
            claims = await self._claims(attempt, answer["code"])
        name = self._registration.user_claim
        if not (isinstance(user := claims.get(name), str) and user.strip()):
            raise Conflict(
                Text("Your provider sent no {claim}. Check [sso] user_claim.", claim=name)
            )
        if name == "email" and claims.get("email_verified") in (False, "false"):
            raise Conflict("Your provider has not verified your email address. Verify it there.")
        user = _clean(user).lower() if name == "email" else _clean(user)
        shown = _clean(str(claims.get("name") or user))
        return Identity(_clean(claims["sub"]), user, shown, self._groups(claims))

    async def _claims(self, attempt: Attempt, code: str) -> dict[str, Any]:
        """Return the ID token's claims, and the userinfo endpoint's if one is missing."""
        client, registration = self._client, self._registration
        token = await client.fetch_access_token(
            registration.redirect_uri, code=code, code_verifier=attempt.code_verifier
        )
        if (claims := await client.parse_id_token(token, attempt.nonce)) is None:
            raise ValueError("it sent no ID token")
        wanted = (registration.user_claim, registration.groups_claim)
        is_complete = all(_claim(claims, name) is not None for name in wanted)
        if is_complete or "userinfo_endpoint" not in client.server_metadata:
            return dict(claims)
        token["userinfo"] = claims  # Authlib then checks that both are about the same person.
        return {**await client.userinfo(token=token), **claims}

    def _groups(self, claims: Mapping[str, Any]) -> frozenset[str]:
        listed = _claim(claims, self._registration.groups_claim) or ()
        if not isinstance(listed, list | tuple | dict):
            listed = [listed]
        if len(listed) > MAX_GROUPS:
            raise Conflict(Text("Your provider names over {limit} groups.", limit=MAX_GROUPS))
        return frozenset(_clean(str(group)) for group in listed)


def _claim(claims: Mapping[str, Any], name: str) -> Any:
    """Look up a claim. A dot leads into a nested one, unless it is part of a name such as a URL."""
    outer, _, inner = name.partition(".")
    if name not in claims and isinstance(claims.get(outer), Mapping):
        return _claim(claims[outer], inner)
    return claims.get(name)


def _clean(text: str) -> str:
    return fix_surrogates(text).replace("\0", "").strip()[:MAX_CHARACTERS]


def _failure(why: str) -> Conflict:
    return Conflict(Text("The sign-in at your provider failed: {why}", why=_clean(why)))


@contextlib.contextmanager
def _explain_errors() -> Iterator[None]:
    try:
        yield
    except httpx2.TransportError as error:
        raise _failure(f"{error.request.url.host} cannot be reached ({error!r})") from None
    except (httpx2.HTTPError, AuthlibBaseError, ValueError, RuntimeError) as error:
        raise _failure(str(error).partition("\n")[0]) from None
