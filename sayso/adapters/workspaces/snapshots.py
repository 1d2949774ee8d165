"""Takes a work area's snapshots, and attributes the differences between them to runs.

A snapshot is taken before and after each call that may change the area. Differences that the first
one finds belong to someone else, such as a person with an editor, so undo leaves them alone.
"""

import fcntl
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from sayso.adapters.tools.confinement import Protected
from sayso.adapters.workspaces import git, listing
from sayso.adapters.workspaces.listing import Change
from sayso.adapters.workspaces.store import (
    SWEEP_AFTER_BYTES,
    Record,
    SnapshotStore,
    is_incidental,
    is_locked,
    open_lock,
)
from sayso.runtime.core import clock
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.workspaces import ATTACHMENTS, WorkArea
from sayso.runtime.ports.snapshots import Author

_CALLS = "calls"  # Each running call holds a shared lock on this file, on whichever node.


def take(
    store: SnapshotStore,
    area: WorkArea,
    protected: Protected,
    *,
    after_call: bool = False,
    is_busy: bool = False,
) -> str | None:
    """Take a snapshot. Raises `Conflict` if the area is too large, or cannot be read.

    If a run has made it so, its changes are recorded all the same, and the reason is returned.
    `is_busy` says that background commands are running, and may keep changing the area.
    """
    state, author = store.state, store.state.author
    if author is None:  # A repository that a call creates is one of that call's changes.
        state.skips_git = area.kind == "shared" and os.path.lexists(area.path / ".git")
    skipped = relative_to(area.path, [*protected.private, *protected.read_only])
    skipped |= {".git"} if state.skips_git else set()
    previous, problems = store.listing(state.latest), list[Text]()
    found = listing.walk(area.path, skipped.__contains__, problems if author else None)
    scan = listing.scan(
        area.path, found, previous, store.objects, max_bytes=area.max_bytes, lenient=bool(author)
    )
    if scan.listing != previous or state.latest is None:
        state.latest = store.put(scan.listing)
    if author:
        changes = listing.compare(previous, scan.listing)
        store.record(author, "area", [c for c in changes if after_call or not _is_attachment(c)])
        if not (has_running_call(store) or (is_busy and area.kind != "shared")):
            state.author = None
    store.save()
    if state.unswept_bytes > SWEEP_AFTER_BYTES:
        store.sweep()
    return problems[0] if problems else scan.problem


def begin_call(store: SnapshotStore, author: Author, problem: str | None) -> int | None:
    """Attribute further changes to a run. Returns a descriptor to close when the call ends.

    With a `problem` there is no snapshot, so only note that the run cannot be undone.
    """
    store.state.used_at = clock.now()
    if problem:
        if store.record_of(author.run_id) is None:
            store.add_record(Record(author, clock.now(), problem=problem))
        store.save()
        return None
    store.state.author = author
    store.save()
    descriptor = open_lock(store.folder / _CALLS)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def has_running_call(store: SnapshotStore) -> bool:
    return is_locked(store.folder / _CALLS)


def worth_showing(store: SnapshotStore, area: WorkArea, changes: Sequence[Change]) -> list[Change]:
    """Leave out folders, git's own files, caches and ignored files."""
    files = [change for change in changes if not change.is_of_folder]
    paths = {c.path for c in files if not (is_in_git_folder(c.path) or is_incidental(c.path))}
    paths -= ignored(store, area, paths)
    return [change for change in files if change.path in paths]


def ignored(store: SnapshotStore, area: WorkArea, paths: set[str]) -> set[str]:
    """Return the ignored paths. In a copy, the real folder's rules apply as well as its own."""
    if not (paths and store.state.copy):
        return git.ignored(area.path, paths, trusted=area.kind == "shared")
    paths = paths - store.listing(store.state.copy.base).keys()
    found = git.ignored(Path(store.state.copy.source), paths, trusted=True)
    return found | git.ignored(area.path, paths - found, trusted=False)


def is_in_git_folder(path: str) -> bool:
    """Whether some file system would take one of the path's names for `.git`."""
    plain = path if path.isascii() else "".join(filter(str.isprintable, path))
    return any(name.rstrip(". ") in (".git", "git~1") for name in plain.casefold().split("/"))


def relative_to(root: Path, paths: Iterable[Path]) -> set[str]:
    root = root.resolve()
    return {str(path.relative_to(root)) for path in paths if path.is_relative_to(root)}


def _is_attachment(change: Change) -> bool:
    return change.before is None and Path(change.path).is_relative_to(ATTACHMENTS)
