"""Read-only and unreadable folders, for a gateway that does not run as root."""

import os
import tempfile
from pathlib import Path

import pytest

from sayso.adapters.tools.confinement import Protected
from sayso.adapters.workspaces import merge, snapshots
from sayso.adapters.workspaces.store import SnapshotStore
from sayso.runtime.core import folders
from sayso.runtime.core.workspaces import NamedWorkspace, Workspaces
from sayso.runtime.ports.snapshots import Author
from tests.support.projects import tree, write

UNUSED_USER = 54_321


@pytest.fixture
def home():
    """A temporary folder of an ordinary user. A test that root runs becomes such a user."""
    folder, user = Path(tempfile.mkdtemp()), os.geteuid()
    os.chown(folder, user or UNUSED_USER, -1)
    os.seteuid(user or UNUSED_USER)
    try:
        yield folder
    finally:
        os.seteuid(user)
        folders.remove(folder.parent, (folder.name,))


class Folder:
    """A shared workspace with its store."""

    def __init__(self, area, store):
        self.area, self.store, self.path = area, store, area.path

    def call(self, change):
        """Make a change as a call does, and return the problem of the snapshot after it."""
        assert snapshots.take(self.store, self.area, Protected()) is None
        os.close(snapshots.begin_call(self.store, Author("run", "chat", "ada"), None))
        change()
        return snapshots.take(self.store, self.area, Protected(), after_call=True)

    def undoing(self):
        changes = self.store.changes(self.store.last_record("chat").lists["area"])
        plan = merge.plan(self.path, [c.inverse() for c in changes], self.store.objects)
        assert plan.conflicts == []
        return self.store.writing(self.path, plan.changes, self.store)

    def undo(self):
        with self.undoing():
            pass

    def state(self):
        return self.path.stat().st_mode, tree(self.path)


@pytest.fixture
def folder(home):
    named = NamedWorkspace(name="shop", path=home / "shop")
    write(named.path, {"menu": "soup", "vendor/lib/a": "one", "vendor/lib/b": "two"})
    area = Workspaces(home / "data", {"shop": named}).area("chat", "shop")
    with SnapshotStore.open(area.snapshots) as store:
        yield Folder(area, store)


def set_modes(root, mode, *names):
    for name in names:
        (root / name).chmod(mode)


def change_read_only_folders(root):
    set_modes(root, 0o755, ".", "vendor", "vendor/lib")
    write(root, {"vendor/lib/a": "changed", "modules/go/c": "new"})
    (root / "vendor/lib/b").unlink()
    set_modes(root, 0o555, ".", "vendor", "vendor/lib", "modules", "modules/go")


def test_changes_in_read_only_folders_are_undone_and_the_folders_stay_read_only(folder):
    set_modes(folder.path, 0o555, ".", "vendor", "vendor/lib")
    before = folder.state()
    assert folder.call(lambda: change_read_only_folders(folder.path)) is None
    folder.undo()
    assert folder.state() == before


def test_a_write_that_made_read_only_folders_is_rolled_back(folder):
    set_modes(folder.path, 0o555, "vendor", "vendor/lib")
    folder.call(lambda: folders.remove(folder.path, ("vendor",)))
    before = folder.state()
    with pytest.raises(OSError, match="the branch"), folder.undoing():
        raise OSError("No space for the branch")
    assert folder.state() == before


@pytest.mark.parametrize("hidden", ["vendor", ".", "vendor/lib/b"])
@pytest.mark.parametrize("mode", [0o000, 0o200, 0o400])
def test_a_call_that_makes_something_unreadable_is_undone(folder, hidden, mode):
    def change():
        write(folder.path, {"menu": "burnt", "vendor/lib/a": "changed"})
        set_modes(folder.path, mode, hidden)

    before = folder.state()[1]
    folder.call(change)
    folder.undo()
    assert folder.state()[1] == before
    write(folder.path, {"later": "The owner can still write here."})


def test_a_call_that_nests_folders_too_deeply_does_not_keep_its_other_changes(folder):
    def change():
        (folder.path / "menu").unlink()
        folder.path.joinpath(*["deep"] * 110).mkdir(parents=True)

    assert "deep has too many levels" in folder.call(change)
    folder.undo()
    assert (folder.path / "menu").read_text() == "soup"
