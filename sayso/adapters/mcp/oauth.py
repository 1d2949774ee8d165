"""OAuth for MCP servers. The SDK runs the protocol; this module stores its tokens encrypted."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mcp.client.oauth import (
    AuthorizationRequiredError,
    Challenge,
    Discovery,
    FileOAuthStore,
    InMemoryOAuthStore,
    OAuthApp,
    OAuthError,
    OAuthSteps,
    OAuthStore,
    RegisteredClient,
    ServerSettings,
    StepContext,
    StoredTokens,
    StoreKey,
    UserAuth,
    issuer_hash,
)

from sayso.adapters.mcp.transport import Endpoint, describe_error, root_cause
from sayso.runtime.core.encryption import Cipher, WrongKey
from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.secrets import Secrets

# The tokens to keep masking. They change about hourly, and each makes masking slower.
KEPT_SECRETS = 12
ISSUER_HASH = "{issuer_hash}"  # In a redirect address, the SDK replaces this for each issuer.


class TokenMasks:
    """Masks the tokens that were used most recently, up to a limit."""

    def __init__(self, secrets: Secrets, limit: int) -> None:
        self._secrets, self._limit = secrets, limit
        self._known: list[str] = []

    def add(self, key: StoreKey, value: str | None) -> None:
        """Mask the secrets in one of the SDK's stored values."""
        if key.kind != "tokens" or not value:
            return
        if tokens := StoredTokens.model_validate_json(value).tokens:
            client_secret = tokens.client.client_secret if tokens.client else None
            for secret in filter(None, (tokens.access_token, tokens.refresh_token, client_secret)):
                if secret in self._known:
                    self._known.remove(secret)
                else:
                    self._secrets.add(secret)
                self._known.append(secret)
        while len(self._known) > self._limit:
            self._secrets.discard(self._known.pop(0))


class _EncryptedStore(FileOAuthStore):
    """Encrypts each stored value, and registers each token for masking before it is first sent."""

    def __init__(self, folder: Path, secrets: Secrets, cipher: Cipher) -> None:
        super().__init__(folder, encryption_key=None)
        self._folder, self._cipher = folder, cipher
        self._masks = TokenMasks(secrets, KEPT_SECRETS)

    async def get(self, key: StoreKey) -> str | None:
        if not self._folder.exists():  # Nobody has signed in yet, so skip the lookup.
            return None
        self._masks.add(key, value := self._decrypt(await super().get(key)))
        return value

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None
    ) -> bool:
        self._masks.add(key, value)
        if self._decrypt(stored := await super().get(key)) != expected:
            return False
        encrypted = None if value is None else self._cipher.encrypt(value)
        return await super().compare_and_set(key, stored, encrypted, ttl)

    def _decrypt(self, stored: str | None) -> str | None:
        """A value encrypted with another key counts as missing, which leads to a new sign-in."""
        with contextlib.suppress(WrongKey):
            return stored and self._cipher.decrypt(stored)
        return None


@dataclass(frozen=True, slots=True, kw_only=True)
class OAuthClient:
    """How Sayso presents itself to one server's authorization service."""

    url: str  # The MCP server's address.
    scopes: Sequence[str] | None
    issuer: str | None
    client_id: str | None
    client_secret: str | None = field(repr=False)
    client_metadata_url: str | None
    redirect_uri: str | None

    def auth(self, store: OAuthStore, user_id: str, steps: OAuthSteps | None = None) -> UserAuth:
        """Return the auth for one account. Raises `ValueError` if the settings cannot work."""
        client = None
        if self.issuer and self.client_id:
            client = RegisteredClient(
                issuer=self.issuer, client_id=self.client_id, client_secret=self.client_secret
            )
        settings = ServerSettings(
            client=client,
            issuer=self.issuer,
            scopes=self.scopes,
            redirect_uri=self.redirect_uri,
            allow_fixed_redirect_uri=bool(
                self.redirect_uri and ISSUER_HASH not in self.redirect_uri
            ),
        )
        app = OAuthApp(
            "Sayso",
            store=store,
            client_metadata_url=self.client_metadata_url,
            server_settings={self.url: settings},
            steps=steps,
        )
        return app.auth(self.url, user_id=user_id)


def account(
    name: str, client: OAuthClient, folder: Path, secrets: Secrets, cipher: Cipher
) -> UserAuth:
    """Return the auth for the gateway's one account at a server. It has no token until sign-in."""
    return client.auth(_EncryptedStore(folder, secrets, cipher), name)


async def find_challenge(endpoint: Endpoint, seconds: float) -> Challenge | None:
    """Try to connect. If the server refuses, return where to sign in and for which scopes."""
    try:
        async with asyncio.timeout(seconds), endpoint.connect() as client:
            await client.list_tools()
    except Exception as errors:  # Any other error appears again during or after the sign-in.
        if isinstance(error := root_cause(errors), AuthorizationRequiredError):
            return error.challenge
    return None


async def check_sign_in(
    client: OAuthClient, endpoint: Callable[[UserAuth], Endpoint], seconds: float
) -> str:
    """Read the service's metadata, and return the redirect address that a sign-in would use.

    This registers nothing. Raises `Conflict` with the reason if nobody could sign in.
    """
    found: list[Discovery] = []

    class StopAfterDiscovery(OAuthSteps):
        async def select_scopes(self, ctx: StepContext, discovery: Discovery, /) -> list[str]:
            found.append(discovery)
            raise OAuthError("The check ends here")

    auth = client.auth(InMemoryOAuthStore(), "nobody", StopAfterDiscovery())
    try:
        await auth.start_authorization(
            await find_challenge(endpoint(auth), seconds), session_id="check"
        )
    except OAuthError as error:
        if not found:
            raise Conflict(
                Text(
                    "Its sign-in service was not found: {why}.",
                    why=describe_error(error).rstrip("."),
                )
            ) from None
    server = found[0].authorization_server
    uses_document = bool(
        client.client_metadata_url
        and not client.client_id
        and server.client_id_metadata_document_supported
        and server.authorization_response_iss_parameter_supported
    )
    redirect = (client.redirect_uri or "").replace(
        ISSUER_HASH, "cimd" if uses_document else issuer_hash(server.issuer)
    )
    if not (client.client_id or uses_document or server.registration_endpoint):
        raise Conflict(
            Text(
                "{issuer} registers no clients by itself. Register one there with the redirect "
                "address {redirect}, and give its issuer, client_id and client_secret under oauth.",
                issuer=server.issuer,
                redirect=redirect,
            )
        )
    return redirect
