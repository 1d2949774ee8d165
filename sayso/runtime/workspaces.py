"""Where each session's files are, and the copies that no tool can change."""

import hashlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sayso.runtime.records import Session
from sayso.runtime.values import DEFAULT_TENANT, File


@dataclass(frozen=True, slots=True)
class Workspaces:
    root: Path  # Holds the sessions' own folders.
    named: Mapping[str, Path] = field(default_factory=dict)
    tenants: Mapping[str, Sequence[str]] = field(default_factory=dict)  # Whom each of those serves.

    def serving(self, tenant: str) -> list[str]:
        return [name for name in self.named if tenant in self.tenants.get(name, [DEFAULT_TENANT])]

    def path(self, session: Session) -> Path:
        return self.named[session.workspace] if session.workspace else self.root / session.folder

    def keep(self, folder: str, name: str, data: bytes, media_type: str) -> File:
        """Store bytes durably, beside a session's or a person's `folder` and erased with it."""
        key = f"{folder}.kept/{hashlib.sha256(data).hexdigest()[:32]}"
        if not (path := self.root / key).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            Path(file.name).replace(path)
        return File(name, media_type, len(data), key)
