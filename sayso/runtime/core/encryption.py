"""Encryption of the secrets that Sayso has to store and use again later."""

import base64
import hashlib
import secrets
from functools import cached_property
from typing import TYPE_CHECKING

from sayso.runtime.core.records import OutboxMessage

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

PREFIX = "encrypted:"  # Marks a stored value as encrypted. Earlier versions stored them in clear.
SECRET_SLOT = "secret-"  # The text of an outbox message in such a slot is encrypted.


class WrongKey(Exception):
    """The value was encrypted under another key, or has been damaged."""


def new_key() -> str:
    return secrets.token_urlsafe(32)


class Cipher:
    """Encrypts and decrypts under one key. Without a key, it makes one that is not kept."""

    def __init__(self, key: str | None = None) -> None:
        self._key = (key or new_key()).encode()

    @property
    def fingerprint(self) -> str:
        """Identifies the key, and is safe to store beside the encrypted values."""
        return hashlib.sha256(b"sayso fingerprint " + self._key).hexdigest()[:16]

    def encrypt(self, text: str) -> str:
        return PREFIX + self._fernet.encrypt(text.encode()).decode()

    def decrypt(self, stored: str) -> str:
        from cryptography.fernet import InvalidToken

        try:
            return self._fernet.decrypt(stored.removeprefix(PREFIX).encode()).decode()
        except InvalidToken:
            raise WrongKey("A stored secret was encrypted under another key.") from None

    def can_decrypt(self, stored: str) -> bool:
        try:
            self.decrypt(stored)
        except WrongKey:
            return False
        return True

    def text_of(self, post: OutboxMessage) -> str:
        """The text to send. Only the slot says whether to decrypt, since no model can choose it."""
        return self.decrypt(post.text) if post.slot.startswith(SECRET_SLOT) else post.text

    @cached_property
    def _fernet(self) -> "Fernet":
        from cryptography.fernet import Fernet  # Many gateways never store a secret.

        derived = hashlib.sha256(b"sayso encryption " + self._key).digest()
        return Fernet(base64.urlsafe_b64encode(derived))
