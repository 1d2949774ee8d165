"""Finds the snapshot stores and copies on the disk, and deletes what is no longer needed."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sayso.adapters.workspaces import snapshots
from sayso.adapters.workspaces.copies import PrivateCopy
from sayso.adapters.workspaces.store import KEPT_SECONDS, SnapshotStore, State, read_state
from sayso.runtime.core import clock
from sayso.runtime.core.workspaces import (
    SHARED,
    SNAPSHOTS,
    STATE,
    NamedWorkspace,
    WorkArea,
    Workspaces,
)
from sayso.runtime.ports.snapshots import StoredCopy

IDLE_SECONDS = 600  # A store that was used this recently is swept later.


def interrupted(workspaces: Workspaces) -> list[WorkArea]:
    """Return the real folders in which a write or a call may have been cut off by a crash."""
    shared = {name: replace(named, mode="shared") for name, named in workspaces.named.items()}
    areas = (replace(workspaces, named=shared).area("", name) for name in shared)
    return [
        area
        for area in areas
        if (area.snapshots / "journal.json").exists() or read_state(area.snapshots).author
    ]


def sweep(workspaces: Workspaces) -> None:
    """Delete the contents that no snapshot needs, and the snapshots of folders long unused."""
    root = workspaces.root
    for folder, state in _stores(root, f"{SHARED}/*", f"*{STATE}/{SNAPSHOTS}/*"):
        idle = clock.now() - state.used_at
        has_expired = idle > KEPT_SECONDS and state.latest and not state.copy
        has_old_runs = any(r.at < clock.now() - KEPT_SECONDS for r in state.history)
        if idle > IDLE_SECONDS and (state.unswept_bytes or has_expired or has_old_runs):
            with SnapshotStore.open(folder) as store:
                if has_expired and store.state.used_at == state.used_at:
                    store.state = State()
                store.sweep()


def stored_copies(workspaces: Workspaces) -> list[StoredCopy]:
    """List every copy, also those of workspaces that the settings no longer have."""
    found = []
    for folder, state in _stores(workspaces.root, f"*{STATE}/{SNAPSHOTS}/*"):
        if copy := state.copy:
            named = workspaces.named.get(copy.workspace)
            if not (named and named.mode == "copy" and str(named.path) == copy.source):
                named = NamedWorkspace(name=copy.workspace, path=Path(copy.source), mode="copy")
            conversation = folder.parents[1].name.removesuffix(STATE)
            area = replace(workspaces, named={named.name: named}).area(conversation, named.name)
            found.append(StoredCopy(area, state.used_at, copy.warned_at))
    return found


def delete_copy(copy: PrivateCopy, used_at: float) -> None:
    """Delete a copy, unless it has been used since `used_at`."""
    if copy.store.state.used_at == used_at and not snapshots.has_running_call(copy.store):
        copy.discard()


def _stores(root: Path, *patterns: str) -> Iterator[tuple[Path, State]]:
    for pattern in patterns:
        for folder in root.glob(pattern):
            yield folder, read_state(folder)
