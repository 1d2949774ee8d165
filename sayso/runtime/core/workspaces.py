"""Locates each session's working folder, and keeps copies of files that no tool can change.

A run's attachments come either with its own message or with a later steering instruction.
"""

import hashlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sayso.runtime.core.records import Run, Session
from sayso.runtime.core.values import DEFAULT_TENANT, File, Json

STEERED = "steered"  # The key that marks an attachment that came with a steering instruction.
KEPT = ".kept"  # A folder's kept copies are in a sibling folder whose name has this suffix.
# Follows a person's folder prefix in the name for the files that they uploaded over HTTP.
UPLOADS = "uploads"

FileKind = Literal["attachment", "copy", "folder"]
Discarded = Literal["expired", "erased"]


@dataclass(slots=True, kw_only=True)
class SavedFile:
    """A stored row that tracks an attachment, or a kept copy or folder that is to be deleted."""

    id: str
    tenant: str
    session_id: str
    person_id: str  # The sender. Empty if no person sent it.
    kind: FileKind
    folder: str  # The session's own folder.
    workspace: str | None = None
    path: str  # Relative to the named workspace, or else to the root of the `Workspaces`.
    digest: str = ""  # The SHA-256 of an attachment as it arrived. Empty before migration 0006.
    size: int = 0
    discarded: Discarded | None = None  # Set once the file is due for deletion.


@dataclass(frozen=True, slots=True)
class Workspaces:
    """The folders in which tools work."""

    root: Path  # Holds the sessions' own folders.
    named: Mapping[str, Path] = field(default_factory=dict)  # The workspaces in the settings.
    # The tenants that may use each named workspace.
    tenants: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def for_tenant(self, tenant: str) -> list[str]:
        """Return the names of the workspaces that this tenant may use."""
        return [name for name in self.named if tenant in self.tenants.get(name, [DEFAULT_TENANT])]

    def path(self, session: Session) -> Path:
        return self.named[session.workspace] if session.workspace else self.root / session.folder

    def keep(self, folder: str, name: str, data: bytes, media_type: str) -> File:
        """Store bytes durably beside a session's or a person's `folder`.

        They are erased with it.
        """
        key = f"{folder}{KEPT}/{hashlib.sha256(data).hexdigest()[:32]}"
        try:
            # If the copy exists, refresh its time, so that retention does not delete it as a
            # leftover.
            os.utime(path := self.root / key)
        except FileNotFoundError:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            descriptor, temporary = tempfile.mkstemp(dir=path.parent)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(descriptor)
                Path(temporary).replace(path)
            finally:
                Path(temporary).unlink(missing_ok=True)
        return File(name, media_type, len(data), key)


def own_files(run: Run) -> list[Json]:
    return [file for file in run.attachments if STEERED not in file]


def steered_files(run: Run) -> list[Json]:
    return [file for file in run.attachments if STEERED in file]
