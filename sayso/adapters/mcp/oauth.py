"""OAuth for MCP servers. The SDK runs the protocol; this module stores its tokens encrypted."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from mcp.client.oauth import (
    FileOAuthStore,
    OAuthApp,
    RegisteredClient,
    ServerSettings,
    StoredTokens,
    StoreKey,
    UserAuth,
)

from sayso.runtime.core.encryption import Cipher, WrongKey
from sayso.runtime.core.secrets import Secrets

# The tokens to keep masking. They change about hourly, and each makes masking slower.
KEPT_SECRETS = 12


class _EncryptedStore(FileOAuthStore):
    """Encrypts each stored value, and registers each token for masking before it is first sent."""

    def __init__(self, folder: Path, secrets: Secrets, cipher: Cipher) -> None:
        super().__init__(folder, encryption_key=None)
        self._folder, self._secrets, self._cipher = folder, secrets, cipher
        self._known: list[str] = []

    async def get(self, key: StoreKey) -> str | None:
        if not self._folder.exists():  # Nobody has signed in yet, so skip the lookup.
            return None
        self._register_secrets(key, value := self._decrypt(await super().get(key)))
        return value

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None
    ) -> bool:
        self._register_secrets(key, value)
        if self._decrypt(stored := await super().get(key)) != expected:
            return False
        encrypted = None if value is None else self._cipher.encrypt(value)
        return await super().compare_and_set(key, stored, encrypted, ttl)

    def _decrypt(self, stored: str | None) -> str | None:
        """A value encrypted with another key counts as missing, which leads to a new sign-in."""
        with contextlib.suppress(WrongKey):
            return stored and self._cipher.decrypt(stored)
        return None

    def _register_secrets(self, key: StoreKey, value: str | None) -> None:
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
        while len(self._known) > KEPT_SECRETS:
            self._secrets.discard(self._known.pop(0))


def account(
    name: str,
    url: str,
    folder: Path,
    secrets: Secrets,
    cipher: Cipher,
    *,
    scopes: Sequence[str] | None,
    issuer: str | None,
    client_id: str | None,
    client_secret: str | None,
    client_metadata_url: str | None,
    redirect_uri: str | None,
) -> UserAuth:
    """Return the auth for the gateway's one account at a server. It has no token until sign-in."""
    client = None
    if issuer and client_id:
        client = RegisteredClient(issuer=issuer, client_id=client_id, client_secret=client_secret)
    settings = ServerSettings(
        client=client,
        issuer=issuer,
        scopes=scopes,
        redirect_uri=redirect_uri,
        allow_fixed_redirect_uri=bool(redirect_uri),
    )
    store = _EncryptedStore(folder, secrets, cipher)
    app = OAuthApp(
        "Sayso",
        store=store,
        client_metadata_url=client_metadata_url,
        server_settings={url: settings},
    )
    return app.auth(url, user_id=name)
