"""Makes a conversation's private copy of a workspace, updates it, and finds its unapplied work.

A copy's *base* is the listing of the real folder as the copy last saw it. The copy's work is the
difference between its base and its latest snapshot.
"""

import contextlib
import stat
from collections.abc import Sequence
from dataclasses import dataclass

from sayso.adapters.tools.confinement import Protected
from sayso.adapters.workspaces import commits, git, listing, merge, snapshots
from sayso.adapters.workspaces.listing import Change, Entry, Listing
from sayso.adapters.workspaces.repository import Repository
from sayso.adapters.workspaces.store import CopyState, SnapshotStore, is_incidental
from sayso.runtime.core import folders
from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.workspaces import ATTACHMENTS, WorkArea
from sayso.runtime.ports.snapshots import Author

_SPECIAL_BITS = stat.S_ISUID | stat.S_ISGID | stat.S_ISVTX


@dataclass(frozen=True, slots=True)
class Work:
    changes: Sequence[Change]  # From the base to the copy.
    left_behind: int  # How many other files differ, such as ignored files and attachments.


class PrivateCopy:
    """A work area of the kind "copy", with its open store."""

    def __init__(self, store: SnapshotStore, area: WorkArea, protected: Protected) -> None:
        assert area.named
        self.store, self.area, self.protected = store, area, protected
        self.name, self.real = area.named.name, area.named.path

    @property
    def state(self) -> CopyState:
        if self.store.state.copy is None:
            raise Conflict("This conversation has no private copy yet.")
        return self.store.state.copy

    def create(self) -> None:
        """Copy the real folder. An interrupted attempt is simply repeated."""
        base, repository = self._read_real_folder({})
        self.area.path.parent.mkdir(mode=0o700, exist_ok=True)
        self.area.path.mkdir(mode=0o700, exist_ok=True)
        wanted = listing.compare({}, base)
        present = listing.present(self.area.path, wanted, self.store.objects)
        changes = [change._replace(before=present.get(change.path)) for change in wanted]
        self._clone(repository, base)
        with self.store.writing(self.area.path, changes, self.store):
            head = repository.head if repository else None
            self.store.state.copy = CopyState(self.name, str(self.real), self.store.put(base), head)

    def update(self, author: Author | None) -> merge.Plan:
        """Merge in what has changed in the real folder, and return what was written.

        Without an `author`, nobody asked for this, so a copy that holds any work is left alone.
        """
        store, old_base = self.store, self.store.listing(self.state.base)
        base, repository = self._read_real_folder(old_base)
        incoming = listing.compare(old_base, base)
        has_moved = repository is not None and repository.head != self.state.head
        if not (incoming or has_moved):
            self.state.base = store.put(base)
            return merge.Plan([], [])
        self.snapshot()
        if author is None and (snapshots.has_running_call(store) or self.has_work()):
            return merge.Plan([], [])
        latest, by_setup = store.listing(store.state.latest), self._by_setup()
        wanted = [  # A file that only `setup` has changed is replaced, not merged.
            c._replace(before=by_setup[c.path])
            if c.path in by_setup and by_setup[c.path] == listing.entry_in(latest, c.path)
            else c
            for c in incoming
        ]
        plan = merge.plan(self.area.path, wanted, store.objects, mark_conflicts=True)
        with store.writing(self.area.path, plan.changes, store):
            self.state.base = store.put(base)
            store.state.latest = store.put(listing.updated(latest, plan.changes))
            if author:
                store.record(author, "area", plan.changes)
                store.record(author, "base", incoming)
        if repository and has_moved and not self._has_own_commits(repository):
            self._clone(repository, base)
            self.state.head = repository.head
            self.snapshot()
        store.save()
        return plan

    def snapshot(self) -> None:
        """Take a snapshot, or raise `Conflict`. Background commands stay attributed as they are."""
        problem = snapshots.take(self.store, self.area, self.protected, is_busy=True)
        if problem:
            raise Conflict(problem)

    def note_setup(self, *, has_run: bool) -> None:
        """Record that `setup` is over. What it has changed is not the conversation's work."""
        changes: Sequence[Change] = ()
        if has_run:
            with contextlib.suppress(Conflict):  # The next snapshot reports this.
                self.snapshot()
                changes = self.work().changes
        self.state.set_up = self.store.put(changes)
        self.store.save()

    def work(self) -> Work:
        """Return the changes that applying would make, as of the latest snapshot."""
        store, by_setup = self.store, self._by_setup()
        base, latest = store.listing(self.state.base), store.listing(store.state.latest)
        changes = [
            change
            for change in map(_with_safe_modes, listing.compare(base, latest))
            if change.before != change.after and change.path.partition("/")[0] != ".git"
        ]
        files = [change for change in changes if not change.is_of_folder]

        def is_work(change: Change) -> bool:
            path, before, after = change
            if path in by_setup and by_setup[path] == after:
                return False
            if after and not after.is_restorable:
                return False
            is_attached = path.startswith(f"{ATTACHMENTS}/") and (
                ATTACHMENTS not in base or self.area.attachment_mark(path).exists()
            )
            is_foreign = is_attached or is_incidental(path) or snapshots.is_in_git_folder(path)
            return before is not None or not is_foreign

        kept = {change.path for change in files if is_work(change)}
        kept -= snapshots.ignored(store, self.area, kept)
        left_behind, needed = len(files) - len(kept), listing.with_parents(kept)
        # A folder is added or removed only for the sake of the files in it.
        kept |= {c.path for c in changes if c.is_of_folder and not (c.before and c.after)} & needed
        return Work([change for change in changes if change.path in kept], left_behind)

    def has_work(self) -> bool:
        """Whether the latest snapshot has files or commits that the real folder never got."""
        if self.state.set_up is None:  # No call has changed the copy yet.
            return False
        if self.work().changes:
            return True
        repository = Repository.at(self.real)
        return repository is not None and self._has_own_commits(repository)

    def discard(self) -> None:
        """Delete the copy, apart from its attachments. The next use makes a new one."""
        state = self.store.state
        state.copy, state.latest, state.author, state.proposals = None, None, None, []
        state.history, state.earlier_paths = [], {}
        self.store.sweep()
        for path in list(self.area.path.iterdir()):
            if path.name != ATTACHMENTS:
                folders.remove(self.area.path, (path.name,))

    def _read_real_folder(self, previous: Listing) -> tuple[Listing, Repository | None]:
        private = snapshots.relative_to(self.real, self.protected.private)
        # The real folder's lock keeps another conversation's apply from being seen half done.
        with SnapshotStore.open(self.area.real_snapshots):
            paths = [
                path
                for path in git.unignored_paths(self.real)
                if not (private and private & {path, *listing.parents(path)})
            ]
            found = listing.look_up(self.real, paths)
            objects, max_bytes = self.store.objects, self.area.max_bytes
            rows = listing.scan(self.real, found, previous, objects, max_bytes=max_bytes).listing
            base = {path: row for path, row in rows.items() if Entry(*row[:2]).is_restorable}
            return base, Repository.at(self.real)

    def _clone(self, repository: Repository | None, base: Listing) -> None:
        if repository is None:
            return
        also_ignored = "" if ATTACHMENTS in base else f"/{ATTACHMENTS}/\n"
        with repository.clone(self.store.folder, also_ignored) as clone:
            folders.remove(self.area.path, (".git",))
            clone.rename(self.area.path / ".git")

    def _has_own_commits(self, repository: Repository) -> bool:
        latest, known = self.store.listing(self.store.state.latest), self.state.delivered
        objects = self.store.objects
        return commits.has_other_commits(repository, latest, objects, [self.state.head, *known])

    def _by_setup(self) -> dict[str, Entry | None]:
        return {change.path: change.after for change in self.store.changes(self.state.set_up)}


def _with_safe_modes(change: Change) -> Change:
    """Drop the permissions that a diff would not show: special bits, and a folder's odd ones."""
    path, *entries = change
    before, after = (e and e._replace(mode=e.mode & ~_SPECIAL_BITS) for e in entries)
    if after and after.is_folder:
        after = after._replace(mode=after.mode & ~stat.S_IWOTH | stat.S_IRWXU)
    return Change(path, before, after)
