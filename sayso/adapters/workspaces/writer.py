"""Writes a list of changes to a folder, so that all of them or none of them happen.

The new files are first written into a staging folder inside the workspace. Then each old file is
renamed into that folder, and each new file out of it. Until the staging folder is deleted, every
step can be reversed by renames alone, which works after a crash and on a full disk.

Every path is opened one name at a time without following links, so nothing is written outside.
A read-only folder is made writable for the duration of the write, if Sayso's user owns it.
"""

import contextlib
import errno
import hashlib
import os
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from sayso.adapters.workspace import copy_attributes
from sayso.adapters.workspaces import listing
from sayso.adapters.workspaces.listing import Change, Entry
from sayso.adapters.workspaces.objects import MANY_FILES, Objects
from sayso.runtime.core import folders


def read_only_folders(root: Path, changes: Sequence[Change]) -> dict[str, int]:
    """Return the mode of each read-only folder that these changes are in. `root` is named ""."""
    found = listing.look_up(root, listing.with_parents(change.path for change in changes))
    return {
        path: status.st_mode
        for path, status in (("", root.stat()), *found)
        if stat.S_ISDIR(status.st_mode)
        and stat.S_IRWXU & ~status.st_mode
        and status.st_uid == os.geteuid()
    }


class Writer:
    def __init__(
        self, root: Path, staging: str, changes: Sequence[Change], read_only: Mapping[str, int]
    ) -> None:
        """`staging` is the staging folder's name, and `changes` must be sorted by path.

        `read_only` is what `read_only_folders` returned before anything was written.
        """
        self._root, self._staging, self._changes = root, staging, changes
        self._read_only = read_only
        self._is_large = len(changes) >= MANY_FILES

    def write(self, objects: Objects) -> None:
        """Make the changes. Afterwards call `finish`, or `roll_back` if anything has failed."""
        self._make_writable()
        with _naming("./"):
            (self._root / self._staging).mkdir(mode=0o700)
        with folders.open_folder(self._root, (self._staging,)) as staging:
            for number, (path, _, after) in enumerate(self._changes):
                if after and not after.is_folder:
                    with _naming(path):
                        self._stage(staging, f"new-{number}", path, after, objects)
            if self._is_large:
                os.sync()
            for number, change in reversed(list(enumerate(self._changes))):
                self._take_out(staging, f"old-{number}", change)
            for number, change in enumerate(self._changes):
                self._put_in(staging, f"new-{number}", change)
        self._sync_folders()
        self._set_folder_modes({change.path: change.after for change in self._changes})

    def finish(self) -> None:
        """Delete the staging folder, after which the changes can no longer be rolled back."""
        if "" in self._read_only:
            folders.allow_owner(self._root, (), stat.S_IRWXU)
        folders.remove(self._root, (self._staging,))
        if "" in self._read_only:
            self._set_folder_mode("", self._read_only[""])

    def roll_back(self) -> None:
        """Reverse whichever steps were made. A file that someone has edited since is kept."""
        self._make_writable()
        with folders.ignore_missing(), folders.open_folder(self._root, (self._staging,)) as staging:
            staged = set(os.listdir(staging))  # noqa: PTH208
            for number, (path, before, after) in reversed(list(enumerate(self._changes))):
                if before and not before.is_folder:  # Remove nothing that cannot be replaced.
                    was_replaced = f"old-{number}" in staged
                else:
                    was_replaced = not _both_folders(before, after)
                if after and was_replaced and f"new-{number}" not in staged:
                    self._remove_if_unchanged(path, after)
            for number, (path, before, _) in enumerate(self._changes):
                with folders.ignore_missing(), self._parent_of(path) as (folder, name):
                    if before and before.is_folder:
                        with contextlib.suppress(FileExistsError):
                            os.mkdir(name, 0o700, dir_fd=folder)
                    elif f"old-{number}" in staged and not _exists(folder, name):
                        os.rename(f"old-{number}", name, src_dir_fd=staging, dst_dir_fd=folder)
            self._sync_folders()
        self._set_folder_modes({change.path: change.before for change in self._changes})
        self.finish()

    def _stage(self, staging: int, name: str, path: str, entry: Entry, objects: Objects) -> None:
        if entry.is_link:
            os.symlink(os.fsdecode(objects.read(entry.content)), name, dir_fd=staging)
            return
        descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=staging)
        with os.fdopen(descriptor, "wb") as file, objects.path(entry.content).open("rb") as source:
            shutil.copyfileobj(source, file)
            file.flush()
            with (
                contextlib.suppress(PermissionError),
                folders.ignore_missing(),
                folders.open_file(self._root, folders.parts_of(path)) as old,
            ):
                copy_attributes(old.fileno(), descriptor)
            os.fchmod(descriptor, entry.mode & 0o777)
            if not self._is_large:
                os.fsync(descriptor)

    def _take_out(self, staging: int, staged_name: str, change: Change) -> None:
        path, before, after = change
        if before is None or _both_folders(before, after):
            return
        with self._parent_of(path) as (folder, name):
            if not before.is_folder:
                os.rename(name, staged_name, src_dir_fd=folder, dst_dir_fd=staging)
            elif after:
                os.rmdir(name, dir_fd=folder)
            else:
                _remove_if_empty(folder, name)

    def _put_in(self, staging: int, staged_name: str, change: Change) -> None:
        path, before, after = change
        if after is None or _both_folders(before, after):
            return
        with self._parent_of(path) as (folder, name):
            if after.is_folder:
                os.mkdir(name, 0o700, dir_fd=folder)
            elif _exists(folder, name):  # It is new, or its name differs only in letter case.
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
            else:
                os.rename(staged_name, name, src_dir_fd=staging, dst_dir_fd=folder)

    def _remove_if_unchanged(self, path: str, entry: Entry) -> None:
        with folders.ignore_missing(), self._parent_of(path) as (folder, name):
            is_link = stat.S_ISLNK(os.lstat(name, dir_fd=folder).st_mode)
            if entry.is_folder:
                _remove_if_empty(folder, name)
            elif is_link:
                target = os.fsencode(os.readlink(name, dir_fd=folder))
                if hashlib.sha256(target).hexdigest() == entry.content:
                    os.unlink(name, dir_fd=folder)
            elif folders.digest(self._root, folders.parts_of(path)) == entry.content:
                os.unlink(name, dir_fd=folder)

    def _make_writable(self) -> None:
        """Make writable each folder that was read-only, or that the changes make so."""
        changed = (path for path, _, after in self._changes if after and after.is_folder)
        for path in sorted({*self._read_only, *changed}):
            folders.allow_owner(self._root, _parts_of(path), stat.S_IRWXU)

    def _set_folder_modes(self, changed: Mapping[str, Entry | None]) -> None:
        """Give the changed folders their modes, and make the others read-only again."""
        entries = {path: Entry(mode) for path, mode in self._read_only.items()} | dict(changed)
        for path, entry in sorted(entries.items(), reverse=True):
            # A folder that was to be deleted stays if it holds files that the changes do not cover.
            if mode := entry.mode if entry and entry.is_folder else self._read_only.get(path):
                self._set_folder_mode(path, mode)

    def _set_folder_mode(self, path: str, mode: int) -> None:
        with (
            _naming(path),
            folders.ignore_missing(),
            folders.open_folder(self._root, _parts_of(path)) as folder,
        ):
            present = stat.S_IMODE(os.fstat(folder).st_mode)
            # Another user's folder refuses even the mode that it already has.
            if (mode := stat.S_IMODE(mode) | present & stat.S_ISGID) != present:
                os.fchmod(folder, mode)

    def _sync_folders(self) -> None:
        if self._is_large:
            os.sync()
            return
        for parent in {change.path.rpartition("/")[0] for change in self._changes}:
            parts = _parts_of(parent)
            with folders.ignore_missing(), folders.open_folder(self._root, parts) as folder:
                os.fsync(folder)

    @contextlib.contextmanager
    def _parent_of(self, path: str) -> Iterator[tuple[int, str]]:
        parts = folders.parts_of(path)
        with _naming(path), folders.open_folder(self._root, parts[:-1]) as folder:
            yield folder, parts[-1]


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """Make an error name the workspace's path, and not a staged file."""
    try:
        yield
    except OSError as error:
        error.filename = listing.shown(path)
        raise


def _parts_of(path: str) -> folders.Parts:
    return folders.parts_of(path) if path else ()


def _both_folders(before: Entry | None, after: Entry | None) -> bool:
    return bool(before and after and before.is_folder and after.is_folder)


def _exists(folder: int, name: str) -> bool:
    try:
        os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return False
    return True


def _remove_if_empty(folder: int, name: str) -> None:
    """Remove a folder, unless it holds files that the changes do not cover."""
    try:
        os.rmdir(name, dir_fd=folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
