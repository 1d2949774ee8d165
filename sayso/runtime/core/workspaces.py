"""Locates each session's working folder, and keeps copies of files that no tool can change.

A run's attachments come either with its own message or with a later steering instruction.
"""

import hashlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Run
from sayso.runtime.core.values import DEFAULT_TENANT, File, Json, digest, fix_surrogates

STEERED = "steered"  # The key that marks an attachment that came with a steering instruction.
KEPT = ".kept"  # A folder's kept copies are in a sibling folder whose name has this suffix.
STATE = ".state"  # The suffix of the sibling folder with its snapshots and logs.
COPIES = ".copies"  # The suffix of the sibling folder with its private copies of workspaces.
SNAPSHOTS = "snapshots"  # The folder, in a conversation's state, with its snapshot stores.
CODING_AGENTS = "agents"  # The folder, in that state, with coding agents' homes for each session.
SHARED = ".shared"  # The folder, in the root, with a snapshot store for each real folder.
OBJECTS = "objects"  # The folder, in a snapshot store, whose files are named by their SHA-256.
ATTACHMENTS = "attachments"  # The folder, in a work area, for the files that people send.
# Follows a person's folder prefix in the name for the files that they uploaded over HTTP.
UPLOADS = "uploads"

OWN_FOLDER = "own"  # The name by which `/workspace` offers the conversation's own folder.
DEFAULT_MAX_BYTES = 5000 * 2**20
DEFAULT_KEEP_IDLE = 7 * 86_400

FileKind = Literal["attachment", "copy", "folder", "home"]
# Why a file goes: retention, the deletion of its session, or the erasure of a person.
Discarded = Literal["expired", "deleted", "erased"]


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


@dataclass(frozen=True, slots=True, kw_only=True)
class NamedWorkspace:
    """A workspace from the settings."""

    name: str
    path: Path  # The real folder.
    mode: Literal["shared", "copy"] = "shared"
    tenants: Sequence[str] = (DEFAULT_TENANT,)
    setup: str | None = None  # The command that prepares each new copy.
    toolchains: Sequence[Path] = ()  # Read-only folders whose programs are put on PATH.
    cache: Path | None = None  # The package cache that lasts between copies.
    env: Mapping[str, str] = field(default_factory=dict)  # Variables that hold no secret.
    max_bytes: int = DEFAULT_MAX_BYTES
    keep_idle: float = DEFAULT_KEEP_IDLE  # How many seconds an unused copy is kept.


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkArea:
    """The folders that one conversation uses in one workspace. None of them need exist yet."""

    # "own" is the conversation's own folder, "shared" is a named workspace's real folder, and
    # "copy" is the conversation's private copy of a named workspace.
    kind: Literal["own", "shared", "copy"]
    path: Path  # The folder in which tools work.
    conversation: str  # The conversation's `Session.folder`, which its sub-agents share.
    state: Path  # Holds Sayso's own data about the conversation. It is erased with it.
    named: NamedWorkspace | None = None
    max_bytes: int = DEFAULT_MAX_BYTES  # The limit on the size of `path`.

    @property
    def key(self) -> str:
        """Identifies the folder. Two workspaces with the same path have the same key."""
        own = (self.conversation, self.snapshots.name)
        return self.snapshots.name if self.kind == "shared" else digest(*own)[:16]

    @property
    def name(self) -> str:
        """The workspace's name in the settings. It is empty for a conversation's own folder."""
        return self.named.name if self.named else ""

    @property
    def snapshots(self) -> Path:
        """The store of this folder's snapshots."""
        if self.kind == "shared":
            return self.real_snapshots
        return self.state / SNAPSHOTS / (self.path.name if self.named else "own")

    @property
    def real_snapshots(self) -> Path:
        """The store of a named workspace's real folder, which all conversations share."""
        assert self.named
        return self.state.parent / SHARED / digest(str(self.named.path))[:16]

    def attachment_mark(self, path: str) -> Path:
        """The empty file which shows that a path in a copy is an attachment, and not work."""
        return self.snapshots / f"attachment-{digest(fix_surrogates(path))}"

    @property
    def logs(self) -> Path:
        """The folder that holds the whole output of long and background commands."""
        return self.state / "logs"


@dataclass(frozen=True, slots=True)
class Workspaces:
    """The folders in which tools work."""

    root: Path  # Holds the sessions' own folders.
    named: Mapping[str, NamedWorkspace] = field(default_factory=dict)
    max_bytes: int = DEFAULT_MAX_BYTES  # The limit on a conversation's own folder.

    def for_tenant(self, tenant: str) -> list[str]:
        """Return the names of the workspaces that this tenant may use."""
        return [name for name, named in self.named.items() if tenant in named.tenants]

    def area(self, folder: str, workspace: str | None) -> WorkArea:
        """Locate the folders for a session's `folder` and `workspace`."""
        area = partial(WorkArea, conversation=folder, state=self.root / f"{folder}{STATE}")
        if workspace is None:
            return area(kind="own", path=self.root / folder, max_bytes=self.max_bytes)
        named = self.named[workspace]
        path = named.path
        if named.mode == "copy":
            # If the settings give the name another path, the old copy must not be applied there.
            path = self.root / f"{folder}{COPIES}" / digest(workspace, str(named.path))[:16]
        return area(kind=named.mode, path=path, named=named, max_bytes=named.max_bytes)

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


def count_files(count: int) -> Text:
    return Text("1 file") if count == 1 else Text("{count} files", count=f"{count:,}")


def own_files(run: Run) -> list[Json]:
    return [file for file in run.attachments if STEERED not in file]


def steered_files(run: Run) -> list[Json]:
    return [file for file in run.attachments if STEERED in file]
