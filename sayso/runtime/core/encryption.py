"""Encryption of the secrets that Sayso has to store and use again later."""

import base64
import hashlib
import hmac
import secrets
from functools import cached_property
from typing import TYPE_CHECKING

from sayso.runtime.core.records import OutboxMessage

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

PREFIX = "encrypted:"  # Marks a stored value as encrypted. Earlier versions stored plain text.
SECRET_SLOT = "secret-"  # An outbox message whose slot has this prefix has encrypted text.


class WrongKey(Exception):
    """The value was encrypted under another key, or has been damaged."""


def new_key() -> str:
    return secrets.token_urlsafe(32)


class Cipher:
    """Encrypts and decrypts with one key. If no key is given, a temporary one is generated."""

    def __init__(self, key: str | None = None) -> None:
        self._key = (key or new_key()).encode()

    @property
    def fingerprint(self) -> str:
        """A hash that identifies the key, and is safe to store beside the encrypted values."""
        return hashlib.sha256(b"sayso fingerprint " + self._key).hexdigest()[:16]

    def sign(self, text: str) -> str:
        """Return a signature of the text, which only a holder of the key can compute."""
        return hmac.new(b"sayso signature " + self._key, text.encode(), "sha256").hexdigest()[:40]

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

    def text_of(self, message: OutboxMessage) -> str:
        """Return an outbox message's text, decrypted if its slot is a secret one.

        The slot decides this rather than the text's prefix, because a model cannot choose the slot.
        """
        return self.decrypt(message.text) if message.slot.startswith(SECRET_SLOT) else message.text

    @cached_property
    def _fernet(self) -> "Fernet":
        from cryptography.fernet import Fernet  # Imported late: many gateways store no secrets.

        derived = hashlib.sha256(b"sayso encryption " + self._key).digest()
        return Fernet(base64.urlsafe_b64encode(derived))
