"""Remembers how requests must be adapted to a model's server, such as its real context window.

Adaptations are learned from the server's errors. They are stored, and each one expires.
"""

import json
from typing import Any

from sayso.runtime.core import clock

DAY = 86_400
WEEK = 7 * DAY
MAX_ADAPTATIONS = 2000


class Adaptations:
    """Named values with expiry times, for one model in the settings."""

    def __init__(self, fingerprint: str = "") -> None:
        # Of the model's settings. If those change, stored values are ignored.
        self._fingerprint = fingerprint
        self._known: dict[str, tuple[Any, float]] = {}
        self.unsaved = False

    def get(self, name: str) -> Any:
        value, expires_at = self._known.get(name, (None, 0))
        return value if expires_at > clock.now() else None

    def put(self, name: str, value: object, seconds: float = WEEK) -> None:
        """Set a value. Setting it again renews it only once it is half expired, to save writes."""
        now, (known, expires_at) = clock.now(), self._known.get(name, (None, 0))
        if known == value and expires_at > now + seconds / 2:
            return
        self._known.pop(name, None)
        self._known[name] = (value, now + seconds)
        if len(self._known) > MAX_ADAPTATIONS:
            del self._known[next(iter(self._known))]
        self.unsaved = True

    def forget(self, name: str) -> None:
        if self._known.pop(name, None):
            self.unsaved = True

    def group(self, prefix: str) -> set[str]:
        """Return the names of the unexpired values that have this prefix, without the prefix."""
        names = (name for name in self._known if name.startswith(prefix) and self.get(name))
        return {name.removeprefix(prefix) for name in names}

    def dump(self) -> str:
        live = {name: entry for name, entry in self._known.items() if entry[1] > clock.now()}
        return json.dumps({"settings": self._fingerprint, "lessons": live})

    def load(self, dumped: str | None) -> None:
        stored = json.loads(dumped or "{}")
        if stored.get("settings") == self._fingerprint:
            self._known = {name: (value, at) for name, (value, at) in stored["lessons"].items()}
