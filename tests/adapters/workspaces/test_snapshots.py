"""Scanning a folder, and writing changes to it all or nothing. None of this needs git."""

import errno
import os
import random
import shutil

import pytest

from sayso.adapters.workspaces import listing, merge
from sayso.adapters.workspaces.store import SnapshotStore
from sayso.runtime.core import folders
from sayso.runtime.core.errors import Conflict
from sayso.runtime.ports.snapshots import Author
from tests.support.projects import tree, write

NAMES = ["a", "b", "git~1", "-x", os.fsdecode(b"odd\n\xff")]


@pytest.fixture
def root(tmp_path):
    (folder := tmp_path / "root").mkdir()
    return folder


@pytest.fixture
def store(tmp_path):
    with SnapshotStore.open(tmp_path / "store") as opened:
        yield opened


def scan(root, store, previous=None, **options):
    found, options = listing.walk(root, lambda _: False), {"max_bytes": 2**30} | options
    return listing.scan(root, found, previous or {}, store.objects, **options)


def scramble(root, outside, chance):
    """Make random files, folders and links, in place of whatever is there."""
    for _ in range(chance.randint(1, 12)):
        parts = chance.choices(NAMES, k=chance.randint(1, 3))
        for depth in range(1, len(parts)):
            if (folder := root.joinpath(*parts[:depth])).is_symlink() or not folder.is_dir():
                folder.unlink(missing_ok=True)
                folder.mkdir(mode=chance.choice([0o700, 0o755]))
        folders.remove(root, tuple(parts))
        path, kind = root.joinpath(*parts), chance.choice(["file", "file", "link", "folder", ""])
        if kind == "file":
            path.write_bytes(chance.randbytes(chance.randint(0, 9)))
            path.chmod(chance.choice([0o600, 0o644, 0o755, 0o444]))
        elif kind == "link":
            path.symlink_to(outside)
        elif kind == "folder":
            path.mkdir()


def scrambled_and_its_undo(root, store, seed):
    chance, outside = random.Random(seed), root.parent / "outside"
    outside.mkdir(exist_ok=True)
    scramble(root, outside, chance)
    original, first = tree(root), scan(root, store).listing
    scramble(root, outside, chance)
    changes = listing.compare(first, scan(root, store, first).listing)
    plan = merge.plan(root, [change.inverse() for change in changes], store.objects)
    assert plan.conflicts == []
    return original, plan.changes


def test_any_change_can_be_undone_and_nothing_is_written_outside(root, store):
    for seed in range(60):
        original, undo = scrambled_and_its_undo(root, store, seed)
        with store.writing(root, undo, store):
            pass
        assert tree(root) == original and tree(root.parent / "outside") == {}, seed


def test_a_failure_at_any_rename_leaves_the_folder_as_it_was(root, store, monkeypatch):
    rename, failures = os.rename, 0
    for seed in range(12):
        _, undo = scrambled_and_its_undo(root, store, seed)
        before = tree(root)
        for failing in range(2 * len(undo) + 1):
            calls = iter(range(1000))

            def flaky(*paths, calls=calls, failing=failing, **options):
                if next(calls) == failing:
                    raise OSError(errno.ENOSPC, "No space left on device")
                rename(*paths, **options)

            monkeypatch.setattr(os, "rename", flaky)
            with pytest.raises(OSError, match="No space"), store.writing(root, undo, store):
                monkeypatch.setattr(os, "rename", rename)
                raise OSError(errno.ENOSPC, "No space for the branch")
            monkeypatch.setattr(os, "rename", rename)
            assert tree(root) == before, (seed, failing)
            failures += 1
    assert failures > 50


def test_a_file_rewritten_with_the_same_size_and_time_is_noticed(root, store):
    write(root, {"a": "one"})
    times, first = (root / "a").stat(), scan(root, store).listing
    write(root, {"a": "two"})
    os.utime(root / "a", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert [c.path for c in listing.compare(first, scan(root, store, first).listing)] == ["a"]


def test_an_unreadable_file_is_named(root, store, monkeypatch):
    def refuse(root, parts):
        raise PermissionError(errno.EACCES, "Permission denied")

    write(root, {"docs/locked": "x"})
    monkeypatch.setattr(folders, "open_file", refuse)  # Root could read any real file.
    with pytest.raises(Conflict, match="no permission to read docs/locked"):
        scan(root, store)
    lenient = scan(root, store, lenient=True)
    assert "docs/locked" in lenient.problem and "docs/locked" in lenient.listing


def test_a_folder_over_a_limit_is_refused_before_anything_is_stored(root, store, monkeypatch):
    write(root, {"small": "x", "media/film": bytes(3 * 2**20)})
    with pytest.raises(Conflict, match=r"limit is 2 MB\. The largest part is media"):
        scan(root, store, max_bytes=2 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 2**20}))
    with pytest.raises(Conflict, match="too full"):
        scan(root, store)
    root.joinpath(*["deep"] * 102).mkdir(parents=True)
    with pytest.raises(Conflict, match="deep has too many levels"):
        scan(root, store)
    assert store.objects.added_bytes == 0


def test_a_sweep_keeps_what_the_last_runs_need_and_nothing_else(root, store):
    previous = {}
    for number in range(9):
        write(root, {"a": f"version {number}"})
        latest = scan(root, store, previous).listing
        store.record(
            Author(f"run{number}", "chat", "ada"), "area", listing.compare(previous, latest)
        )
        store.state.latest, previous = store.put(latest), latest
        store.save()
    store.sweep()
    kept = sorted(path.read_text() for path in store.objects.folder.iterdir())
    assert kept == [f"version {number}" for number in range(3, 9)]
