"""Tracks where each person's attachments are, and deletes files along with their sessions.

The transaction that deletes a session or a run only marks its files as discarded. The files are
then deleted from the disk, and their rows last, so a crash in between only delays the deletion.
"""

import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sayso.runtime.core import folders
from sayso.runtime.core.records import Session
from sayso.runtime.core.values import Json, Person, digest
from sayso.runtime.core.workspaces import (
    CODING_AGENTS,
    COPIES,
    KEPT,
    OBJECTS,
    SHARED,
    SNAPSHOTS,
    STATE,
    UPLOADS,
    Discarded,
    FileKind,
    SavedFile,
    WorkArea,
    Workspaces,
)
from sayso.runtime.ports.store import Containing, Tx

_MENTIONS_KEPT_COPY = Containing(f"{KEPT}/")
_SESSION_FOLDER = re.compile(
    rf"(?P<folder>.*-[0-9a-f]{{12}}-([0-9a-f]{{12}}|{UPLOADS}))(?P<kept>\{KEPT})?"
)


def record_attachment(
    tx: Tx, session_id: str, sender: Person, area: WorkArea, path: str, sha256: str, size: int
) -> bool:
    """Record an attachment at `path` in the session's work area.

    Returns False if the sender has been erased meanwhile.
    """
    session = tx.sessions.lock(id=session_id)
    if not (session and tx.runs.pluck("id", limit=1, session_id=session_id, sender_id=sender.id)):
        return False
    is_shared = area.kind == "shared"
    path = path if is_shared else f"{area.path.relative_to(area.state.parent)}/{path}"
    file = SavedFile(
        id=digest(session_id, sender.id, path, sha256),
        tenant=session.tenant,
        session_id=session_id,
        person_id=sender.id,
        kind="attachment",
        folder=session.folder,
        workspace=session.workspace if is_shared else None,
        path=path,
        digest=sha256,
        size=size,
    )
    tx.files.put(file)
    return True


def discard_copies(tx: Tx, session: Session, why: Discarded, run_id: str | None = None) -> None:
    """Mark as discarded the uploads, images and sent files of a session, or of one of its runs."""
    of_run: Json = {"id": run_id} if run_id else {}
    of_entry: Json = {"run_id": run_id} if run_id else {}
    runs, keys = tx.runs, dict[str, str]()  # Maps each copy's key to its sender, for an upload.
    for run in runs.find(session_id=session.id, attachments=_MENTIONS_KEPT_COPY, **of_run):
        keys |= {file["key"]: run.sender_id for file in run.attachments if "key" in file}
    for run in runs.find(session_id=session.id, files=_MENTIONS_KEPT_COPY, **of_run):
        keys |= {file.key: "" for file in run.files}
    for entry in tx.entries.find(session_id=session.id, message=_MENTIONS_KEPT_COPY, **of_entry):
        keys |= {image.key: "" for image in entry.message.images}
    for key, person_id in keys.items():
        # Imported keys are untrusted.
        if key.count("/") == 1 and key.partition("/")[0].endswith(KEPT):
            _discard(tx, session, why, "copy", key, person_id)


def discard_session(tx: Tx, session: Session, why: Discarded) -> None:
    discard_copies(tx, session, why)
    discard_homes(tx, session, why)
    tx.files.update({"session_id": session.id, "discarded": None}, discarded=why)
    _discard(tx, session, why, "folder", session.folder, "")


def discard_homes(tx: Tx, session: Session, why: Discarded) -> None:
    """Mark as discarded the home folders in which coding agents keep their own transcripts."""
    _discard(tx, session, why, "home", f"{session.folder}{STATE}/{CODING_AGENTS}/{session.id}", "")


def _discard(
    tx: Tx, session: Session, why: Discarded, kind: FileKind, path: str, person_id: str
) -> None:
    file = SavedFile(
        id=digest(kind, path),
        tenant=session.tenant,
        session_id=session.id,
        person_id=person_id,
        kind=kind,
        folder=session.folder,
        path=path,
        discarded=why,
    )
    tx.files.put(file)


def leftovers(root: Path, cutoff: float, tx: Tx) -> list[folders.Parts]:
    """Find the attachments and kept copies older than `cutoff` that nothing stored refers to.

    They come from refused messages, from restores, and from the retention of earlier versions.
    """
    used = {*tx.sessions.distinct("folder"), *tx.schedules.distinct("folder")}
    sent = "".join(tx.runs.distinct("attachments", attachments=Containing(f"{UPLOADS}{KEPT}/")))
    keys, found = set(re.findall(r'"key":"([^"]*)"', sent)), []
    for path in root.glob("*"):
        if (match := _SESSION_FOLDER.fullmatch(path.name)) and match["folder"] not in used:
            top = (path.name,) if match["kept"] else (path.name, "attachments")
            for parts, status in folders.walk(root, top, lambda _: None):
                old = stat.S_ISREG(status.st_mode) and status.st_mtime < cutoff
                found += [parts] if old and "/".join(parts) not in keys else []
    return found


@dataclass(frozen=True, slots=True)
class Removal:
    """A discarded file, with any reasons for keeping it on the disk."""

    file: SavedFile
    in_use: bool = False
    claimed: frozenset[str] = frozenset()  # The digests of live attachments at the same path.


def removal(tx: Tx, file: SavedFile) -> Removal:
    """Look up whether anything else still uses a discarded file."""
    if file.kind == "attachment":
        same = {"workspace": file.workspace, "path": file.path, "discarded": None}
        return Removal(file, claimed=frozenset(tx.files.distinct("digest", **same)))
    if file.kind == "home":
        return Removal(file)
    if file.kind == "folder":
        users = tx.sessions.count(folder=file.path) + tx.schedules.count(folder=file.path)
        return Removal(file, bool(users))
    key, folder = Containing(file.path), file.path.partition("/")[0].removesuffix(KEPT)
    if folder.endswith(UPLOADS):
        sent = tx.runs.count(tenant=file.tenant, sender_id=file.person_id, attachments=key)
        return Removal(file, bool(sent))
    shown = (
        tx.runs.count(session_id=session_id, files=key)
        or tx.entries.count(session_id=session_id, message=key)
        for session_id in tx.sessions.pluck("id", folder=folder)
    )
    return Removal(file, any(shown))


def remove(workspaces: Workspaces, removal: Removal) -> int:
    """Delete a discarded file from the disk. Returns how many files and folders were deleted."""
    return sum(folders.remove(root, parts) for root, parts in [*_targets(workspaces, removal)])


def _targets(workspaces: Workspaces, removal: Removal) -> Iterator[tuple[Path, folders.Parts]]:
    file, root = removal.file, workspaces.root
    if removal.in_use:
        return
    if file.kind == "attachment":
        yield from _attachment_targets(workspaces, removal)
    else:  # A folder's siblings are deleted with it, as is an image's scaled-down copy.
        for suffix in ("", KEPT, STATE, COPIES) if file.kind == "folder" else ("", ".fit"):
            yield root, folders.parts_of(file.path + suffix)


def _attachment_targets(
    workspaces: Workspaces, removal: Removal
) -> Iterator[tuple[Path, folders.Parts]]:
    file, parts = removal.file, folders.parts_of(removal.file.path)
    root = workspaces.named[file.workspace].path if file.workspace else workspaces.root
    present = folders.digest(root, parts)
    original = file.digest or present
    # In a named workspace, a changed file is someone's work. Only erasing its sender deletes it.
    was_edited = file.workspace and file.discarded != "erased" and present != original
    if present and not (was_edited or {present, ""} & removal.claimed):
        yield root, parts
    if file.discarded == "expired" or not original or {original, ""} & removal.claimed:
        return
    for suffix in ("", ".fit"):
        yield workspaces.root, (file.folder + KEPT, original[:32] + suffix)
    for stores in (f"{SHARED}/*", f"{file.folder}{STATE}/{SNAPSHOTS}/*"):
        for stored in workspaces.root.glob(f"{stores}/{OBJECTS}/{original}"):
            yield workspaces.root, stored.relative_to(workspaces.root).parts
    if not file.workspace:  # A command may have copied or moved it.
        for path, status in folders.walk(root, parts[:1], lambda _: None):
            same_size = stat.S_ISREG(status.st_mode) and 0 < file.size == status.st_size
            if same_size and path != parts and folders.digest(root, path) == original:
                yield root, path
