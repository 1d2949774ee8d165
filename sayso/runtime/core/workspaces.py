"""Where each session's files are, and the copies that no tool can change."""

import hashlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sayso.runtime.core.records import Session
from sayso.runtime.core.values import DEFAULT_TENANT, File

KEPT = ".kept"  # After a folder's name, it names the folder of that folder's kept copies.
UPLOADS = "uploads"  # After a person's prefix, it stands for the files that they sent over HTTP.

FileKind = Literal["attachment", "copy", "folder"]
Discarded = Literal["expired", "erased"]


@dataclass(slots=True, kw_only=True)
class SavedFile:
    """A stored row: an attachment in a workspace, or a kept copy or folder to be deleted."""

    id: str
    tenant: str
    session_id: str
    person_id: str  # Who sent it. Empty if no person did.
    kind: FileKind
    folder: str  # The session's own.
    workspace: str | None = None
    path: str  # In the named workspace, or else under the root of the `Workspaces`.
    digest: str = ""  # The SHA-256 of an attachment as it arrived. Empty before database 0006.
    size: int = 0
    discarded: Discarded | None = None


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
        key = f"{folder}{KEPT}/{hashlib.sha256(data).hexdigest()[:32]}"
        try:
            os.utime(path := self.root / key)  # So that retention does not take it for a leftover.
        except FileNotFoundError:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            number, draft = tempfile.mkstemp(dir=path.parent)
            try:
                with os.fdopen(number, "wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(number)
                Path(draft).replace(path)
            finally:
                Path(draft).unlink(missing_ok=True)
        return File(name, media_type, len(data), key)
