"""Masks credentials in a server's answer, before any of it reaches a sandbox."""

from collections.abc import Iterable

from sayso.runtime.core.secrets import spellings


class ByteMask:
    """Replaces each secret with as many asterisks, so that the answer keeps its length."""

    def __init__(self, secrets: Iterable[str]) -> None:
        found = {spelling.encode() for secret in secrets for spelling in spellings(secret)}
        self._secrets, self.held = sorted(found, key=len, reverse=True), b""

    @property
    def is_needed(self) -> bool:
        return bool(self._secrets)

    def mask(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret, b"*" * len(secret))
        return data

    def feed(self, chunk: bytes) -> bytes:
        """Mask the next part of a stream. An end that may start a secret stays in `held`."""
        data = self.mask(self.held + chunk)
        cut = len(data)
        for secret in self._secrets:
            start = data.find(secret[0], max(0, len(data) - len(secret)))
            while start >= 0 and not secret.startswith(data[start:]):
                start = data.find(secret[0], start + 1)
            cut = min(cut, start) if start >= 0 else cut
        self.held = data[cut:]
        return data[:cut]
