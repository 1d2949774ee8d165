"""Plans changes against a folder as it is now, merging with whatever has changed there since."""

import os
import stat
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from sayso.adapters.workspaces import git, listing
from sayso.adapters.workspaces.listing import Change, Entry
from sayso.adapters.workspaces.objects import Objects

NEW_FOLDER = Entry(stat.S_IFDIR | 0o755)
MAX_MERGED_BYTES = 20 * 2**20


@dataclass(frozen=True, slots=True)
class Plan:
    changes: list[Change]  # Each begins at the path's present state.
    conflicts: list[str]  # The paths that cannot be changed without losing someone else's work.


def plan(
    root: Path,
    wanted: Iterable[Change],
    objects: Objects,
    *,
    optional: Callable[[str], bool] = lambda path: False,
    mark_conflicts: bool = False,
) -> Plan:
    """Work out what to write so that the wanted changes are made, one after another.

    A conflict in an `optional` path only leaves that path as it is. With `mark_conflicts`, a text
    file with a conflict gets git's conflict markers.
    """
    wanted = list(wanted)
    present = listing.present(root, wanted, objects)
    planned: dict[str, Entry | None] = {}
    conflicts: set[str] = set()
    for change in wanted:
        now = planned.get(change.path, present.get(change.path))
        merged, is_clean = _merge(change, now, objects)
        if is_clean or mark_conflicts:
            planned[change.path] = merged
        if not is_clean:
            conflicts.add(change.path)

    for path, entry in list(planned.items()):
        if entry is None or entry == present.get(path):
            continue
        if _makes_room(root, path, present, planned):
            for parent in listing.parents(path):
                if planned.get(parent, present.get(parent)) is None:
                    planned[parent] = present[parent] if _is_folder(present, parent) else NEW_FOLDER
        else:
            conflicts.add(path)
            del planned[path]
    changes = (Change(path, present.get(path), planned[path]) for path in sorted(planned))
    return Plan(
        [change for change in changes if change.before != change.after],
        sorted(path for path in conflicts if not optional(path)),
    )


def _merge(change: Change, now: Entry | None, objects: Objects) -> tuple[Entry | None, bool]:
    """Return a path's new state, and whether there was no conflict."""
    _, base, wanted = change
    if wanted and not wanted.is_restorable:
        return now, not wanted.is_file  # A pipe or a socket is simply not made again.
    if now in (base, wanted):
        return wanted, True
    if now is None or not _same_type(now, base or wanted):
        return now, False
    if base is None:
        return now, now.is_folder
    if wanted is None or not _same_type(now, wanted):
        return (wanted, True) if now.content == base.content else (now, False)
    mode = now.mode if wanted.mode == base.mode else wanted.mode
    if now.content == base.content:
        return Entry(mode, wanted.content), True
    if wanted.content in (base.content, now.content):
        return Entry(mode, now.content), True
    if not (now.is_file and now.is_restorable and base.is_restorable):
        return now, False
    content, is_clean = _merge_text(now.content, base.content, wanted.content, objects)
    return Entry(mode, content), is_clean


def _merge_text(now: str, base: str, wanted: str, objects: Objects) -> tuple[str, bool]:
    files = [objects.path(digest) for digest in (now, base, wanted)]
    if not git.is_installed() or max(file.stat().st_size for file in files) > MAX_MERGED_BYTES:
        return now, False
    labels = ("-L", "this copy", "-L", "earlier", "-L", "the real folder")
    result = git.run(
        objects.folder, "merge-file", "--stdout", *labels, *files, env={"GIT_DIR": os.devnull}
    )
    if not 0 <= result.returncode < 128:  # Otherwise the status is the number of conflicts.
        return now, False
    return objects.add_bytes(result.stdout), result.returncode == 0


def _makes_room(
    root: Path, path: str, present: dict[str, Entry], planned: dict[str, Entry | None]
) -> bool:
    """Whether nothing will be in the way of a path: a file above it, or files below it."""
    for parent in listing.parents(path):
        if (entry := planned.get(parent, present.get(parent))) and not entry.is_folder:
            return False
    entry = planned[path]
    if entry is None or entry.is_folder or not _is_folder(present, path):
        return True
    inside = (f"{path}/{inner}" for inner, _ in listing.walk(root / path, lambda _: False))
    return all(inner in planned and planned[inner] is None for inner in inside)


def _is_folder(entries: dict[str, Entry], path: str) -> bool:
    return path in entries and entries[path].is_folder


def _same_type(first: Entry, second: Entry | None) -> bool:
    return second is not None and stat.S_IFMT(first.mode) == stat.S_IFMT(second.mode)
