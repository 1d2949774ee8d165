"""Reports what a run changed, for its progress message, for `/diff` and for cards."""

from collections.abc import Callable, Iterable

from sayso.adapters.workspaces import listing, patch, proposals, snapshots
from sayso.adapters.workspaces.listing import Change
from sayso.adapters.workspaces.store import UNRECORDED, Record, SnapshotStore, fingerprint
from sayso.runtime.core.values import ChangedFiles, digest
from sayso.runtime.core.workspaces import WorkArea
from sayso.runtime.ports.snapshots import AllChanges, LastChanges

MAX_NAMED = 20


def changed_files(store: SnapshotStore, area: WorkArea, run_id: str) -> ChangedFiles | None:
    if (record := store.record_of(run_id)) is None:
        return None
    in_area, applied = _changes(store, area, record)
    paths = _paths([*in_area, *applied])
    named = tuple(paths[:MAX_NAMED])
    return ChangedFiles(named, len(paths), len(_paths(applied)), in_copy=area.kind == "copy")


def last_changes(
    store: SnapshotStore,
    area: WorkArea,
    mask: Callable[[str], str],
    may_show: Callable[[str], bool],
) -> LastChanges:
    """Describe the conversation's last changes. An applied file is shown as it was applied."""
    if store.last_record(area.conversation) is None:
        return LastChanges()
    record = proposals.last_record(store, area)
    in_area, applied = _changes(store, area, record)
    applied_paths = {change.path for change in applied}
    changes = [*applied, *(change for change in in_area if change.path not in applied_paths)]
    changes.sort(key=lambda change: change.path)
    everything = store.changes(record.lists.get("area"))
    others = {change.path for change in everything if not change.is_of_folder}
    others -= {change.path for change in changes}
    return LastChanges(
        record.author.run_id,
        tuple(map(mask, _paths(changes))),
        applied=len(applied_paths),
        hidden=len(others),
        diff=patch.render(changes, store.objects, mask, may_show).text,
    )


def all_changes(store: SnapshotStore, area: WorkArea) -> AllChanges:
    """Find the files that a conversation has changed, and that still differ from before."""
    before, latest = store.changed_paths(area.conversation), store.listing(store.state.latest)
    is_complete = before.pop(UNRECORDED, None) is None
    now = {path: fingerprint(listing.entry_in(latest, path)) for path in sorted(before)}
    now = {path: state for path, state in now.items() if state != before[path]}
    shown = {path for path in now if not snapshots.is_in_git_folder(path)}
    shown -= snapshots.ignored(store, area, shown)
    hidden = [(listing.shown(path), state) for path, state in now.items() if path not in shown]
    files = {listing.shown(path): now[path] for path in sorted(shown)}
    return AllChanges(files, len(hidden), digest(hidden) if hidden else "", is_complete)


def _changes(
    store: SnapshotStore, area: WorkArea, record: Record
) -> tuple[list[Change], list[Change]]:
    """Return the run's changes to files in its work area, and those in a copy's real folder."""
    in_area = snapshots.worth_showing(store, area, store.changes(record.lists.get("area")))
    return in_area, [c for c in store.changes(record.lists.get("real")) if not c.is_of_folder]


def _paths(changes: Iterable[Change]) -> list[str]:
    return sorted({listing.shown(change.path) for change in changes})
