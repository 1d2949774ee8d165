"""One folder's snapshot store: its latest listing, and what each recent run changed in it.

A store is a folder in Sayso's data folder, which no tool can reach:

    state.json     a `State`, which is replaced atomically, and refers to everything else
    lists/         listings, lists of changes and proposals, as JSON
    objects/       the contents of files
    journal.json   the changes that are being written, for rolling them back after a crash

Everything here blocks. A file lock keeps threads, processes and nodes apart.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from sayso.adapters.workspaces import git, listing
from sayso.adapters.workspaces.listing import Change, Entry, Listing
from sayso.adapters.workspaces.objects import Objects, replace_file
from sayso.adapters.workspaces.writer import Writer, read_only_folders
from sayso.runtime.core import clock, folders
from sayso.runtime.core.values import digest, new_id
from sayso.runtime.core.workspaces import OBJECTS
from sayso.runtime.ports.snapshots import Author

RUNS_KEPT = 5  # For each conversation.
KEPT_SECONDS = 30 * 86_400
SWEEP_AFTER_BYTES = 512 * 2**20
UNRECORDED = "/"  # Among changed paths, it stands for changes that have no record.
# Running a test or `git status` changes these, which is no reason to count that run as a change.
_CACHES = {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".cache", ".vite"}

# What a run can change: its own work area, a copy's real folder, and the base of that copy.
Target = Literal["area", "real", "base"]


@dataclass(slots=True)
class Record:
    """What one run changed."""

    author: Author
    at: float
    lists: dict[Target, str] = field(default_factory=dict)
    problem: str | None = None  # Why its changes could not be recorded.


@dataclass(slots=True)
class CopyState:
    """What Sayso knows about a private copy."""

    workspace: str
    source: str  # The real folder.
    base: str  # The real folder's listing, as the copy last saw it.
    head: str | None = None  # The real folder's commit, when the copy's `.git` was made.
    delivered: list[str] = field(default_factory=list)  # The commits that became branches.
    set_up: str | None = None  # The changes that `setup` made. None until it has run.
    warned_at: float | None = None  # When its owner was told that it would be deleted.


@dataclass(slots=True)
class State:
    format: Literal[1] = 1
    latest: str | None = None  # The listing of the latest snapshot.
    # The run that is responsible for whatever differs at the next snapshot.
    author: Author | None = None
    skips_git: bool = False  # Whether the latest snapshot left out the top-level `.git`.
    history: list[Record] = field(default_factory=list)  # The latest change comes last.
    # For each conversation, the list of paths that were changed by runs no longer in `history`.
    earlier_paths: dict[str, str] = field(default_factory=dict)
    proposals: list[str] = field(default_factory=list)
    written: list[str] = field(default_factory=list)  # The keys of the latest completed writes.
    copy: CopyState | None = None
    used_at: float = 0
    unswept_bytes: int = 0


_STATE = TypeAdapter(State)


class SnapshotStore:
    """An open, locked store. Changes to `state` last only after `save`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.state = folder, read_state(folder)
        self.objects, self._lists = Objects(folder / OBJECTS), Objects(folder / "lists")
        self._saved = _STATE.dump_json(self.state)

    @classmethod
    @contextlib.contextmanager
    def open(cls, folder: Path) -> Iterator["SnapshotStore"]:
        """Lock a store, and first roll back any write that a crash interrupted."""
        with lock(folder / "lock", fcntl.LOCK_EX):
            store = cls(folder)
            store._recover()
            try:
                yield store
            finally:
                store.objects.discard_drafts()
                store._lists.discard_drafts()

    def put(self, value: object) -> str:
        """Store a listing, a list of changes or a proposal, and return its id."""
        # orjson would refuse a file name that is not valid UTF-8.
        return self._lists.add_bytes(json.dumps(value, separators=(",", ":")).encode())

    def get(self, list_id: str) -> Any:
        return json.loads(self._lists.read(list_id))

    def listing(self, list_id: str | None) -> Listing:
        return self.get(list_id) if list_id else {}

    def changes(self, list_id: str | None) -> list[Change]:
        return parse_changes(self.get(list_id)) if list_id else []

    def last_record(self, conversation: str) -> Record | None:
        history = reversed(self.state.history)
        return next((r for r in history if r.author.conversation == conversation), None)

    def record_of(self, run_id: str) -> Record | None:
        return next((r for r in self.state.history if r.author.run_id == run_id), None)

    def record(self, author: Author, target: Target, changes: Sequence[Change]) -> None:
        """Add changes to a run's record. Changes to caches alone join the previous record."""
        if not changes:
            return
        record = self.record_of(author.run_id)
        if all(is_incidental(change.path) for change in changes):
            last = self.last_record(author.conversation)
            record = last if last and not last.problem else record
        record = record or Record(author, 0)
        combined = listing.combine(self.changes(record.lists.get(target)), changes)
        record.at, record.lists[target], record.problem = clock.now(), self.put(combined), None
        if not combined:
            del record.lists[target]
        self.add_record(record)

    def add_record(self, record: Record) -> None:
        """Make a record its conversation's last one. An empty record is dropped instead."""
        history = [other for other in self.state.history if other is not record]
        history += [record] if record.lists or record.problem else []
        own = [r for r in history if r.author.conversation == record.author.conversation]
        self.state.history = history
        self._forget(own[:-RUNS_KEPT])

    def changed_paths(self, conversation: str) -> dict[str, str]:
        """Return each path that a conversation has changed, with its `fingerprint` before that."""
        return self._paths_with(conversation, self.state.history)

    def _paths_with(self, conversation: str, records: Iterable[Record]) -> dict[str, str]:
        earlier = self.state.earlier_paths.get(conversation)
        paths: dict[str, str] = self.get(earlier) if earlier else {}
        for record in records:
            if record.author.conversation == conversation:
                if record.problem:
                    paths[UNRECORDED] = ""
                for change in self.changes(record.lists.get("area")):
                    if not (change.is_of_folder or is_incidental(change.path)):
                        paths.setdefault(change.path, fingerprint(change.before))
        return paths

    def _forget(self, records: Sequence[Record]) -> None:
        """Drop records, which can then no longer be undone. Only the paths in them are kept."""
        for conversation in {record.author.conversation for record in records}:
            paths = self._paths_with(conversation, records)
            self.state.earlier_paths[conversation] = self.put(paths)
        self.state.history = [record for record in self.state.history if record not in records]

    def save(self) -> None:
        if (data := _STATE.dump_json(self.state)) == self._saved:
            return
        self.state.unswept_bytes += self.objects.added_bytes
        self.objects.added_bytes = 0
        self.objects.flush()
        self._lists.flush()
        replace_file(self.folder / "state.json", data := _STATE.dump_json(self.state))
        self._saved = data
        self._lists.sweep(set(self._list_ids()))

    def sweep(self) -> None:
        """Forget old runs, and delete the contents that nothing refers to."""
        state, used = self.state, set[str]()
        self._forget([r for r in state.history if r.at <= clock.now() - KEPT_SECONDS])
        state.unswept_bytes = self.objects.added_bytes = 0
        self.save()
        for list_id in self._list_ids():
            used.update(_strings_in(self.get(list_id)))
        self.objects.sweep(used)
        for leftover in self.folder.glob("git-*"):
            folders.remove(self.folder, (leftover.name,))

    @contextlib.contextmanager
    def writing(
        self,
        root: Path,
        changes: Sequence[Change],
        owner: "SnapshotStore",
        key: str = "",
        new_branch: tuple[str, str] | None = None,
    ) -> Iterator[None]:
        """Write changes to this store's folder, `root`, and keep them only if the block succeeds.

        `owner` is the store that has the contents. Its state is saved after the block, with `key`
        among its completed writes, and that is the moment at which the changes count as made.
        `new_branch` is a ref and its commit, which the block creates and a rollback deletes.
        """
        key, read_only = key or new_id(), read_only_folders(root, changes)
        journal = {
            "root": str(root),
            "staging": f".sayso-{new_id()}",
            "changes": changes,
            "read_only": read_only,
            "owner": os.path.relpath(owner.folder, self.folder),
            "key": key,
            "branch": new_branch,
        }
        replace_file(self.folder / "journal.json", json.dumps(journal).encode())
        try:
            Writer(root, str(journal["staging"]), changes, read_only).write(owner.objects)
            yield
            owner.state.written = [*owner.state.written[-50:], key]
            owner.save()
        finally:
            self._recover()

    def _recover(self) -> None:
        """Finish the journal's write if its owner has recorded it, or else roll it back."""
        file = self.folder / "journal.json"
        if not file.exists():
            return
        journal = json.loads(file.read_bytes())
        root, changes = Path(journal["root"]), parse_changes(journal["changes"])
        writer = Writer(root, journal["staging"], changes, journal["read_only"])
        if journal["key"] in read_state(self.folder / journal["owner"]).written:
            writer.finish()
        else:
            if journal["branch"]:  # This fails harmlessly if the branch was not made.
                git.run(root, "update-ref", "-d", *journal["branch"])
            writer.roll_back()
        file.unlink()

    def _list_ids(self) -> Iterator[str]:
        state = self.state
        copy = (state.copy.base, state.copy.set_up) if state.copy else ()
        yield from filter(None, (state.latest, *copy, *state.proposals))
        yield from state.earlier_paths.values()
        for record in state.history:
            yield from record.lists.values()


def read_state(folder: Path) -> State:
    """Read a store's state. This needs no lock."""
    try:
        return _STATE.validate_json((folder / "state.json").read_bytes())
    except FileNotFoundError:
        return State()


def open_lock(file: Path) -> int:
    """Open a lock file. Its folders are made as needed, and only Sayso's user can enter them."""
    for folder in reversed([parent for parent in file.parents if not parent.exists()]):
        folder.mkdir(mode=0o700, exist_ok=True)
    return os.open(file, os.O_RDWR | os.O_CREAT, 0o600)


@contextlib.contextmanager
def lock(file: Path, operation: int) -> Iterator[None]:
    descriptor = open_lock(file)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


def is_locked(file: Path) -> bool:
    try:
        with lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
    except BlockingIOError:
        return True


def is_incidental(path: str) -> bool:
    return path.endswith(".git/index") or not _CACHES.isdisjoint(path.split("/"))


def fingerprint(entry: Entry | None) -> str:
    """Identify a file's state, without referring to its stored content."""
    return digest(*entry)[:32] if entry and not entry.is_folder else ""


def parse_changes(rows: Iterable[Any]) -> list[Change]:
    return [Change(path, old and Entry(*old), new and Entry(*new)) for path, old, new in rows]


def _strings_in(value: object) -> Iterator[str]:
    """Yield every text in a stored list. The digests of its contents are among them."""
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), str):
            yield item
        elif isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
