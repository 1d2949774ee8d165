"""Reads, walks and deletes files without following symbolic links.

Use these functions in any folder that an agent's commands can write to, because a link there could
point outside the folder.
"""

import contextlib
import errno
import hashlib
import io
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

Parts = tuple[str, ...]  # A path below a root folder, split into its names.
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def parts_of(path: str) -> Parts:
    """Split a relative path into names. Raises `ValueError` if it could lead outside its root."""
    parts = tuple(path.split("/"))
    if {"", ".", ".."}.intersection(parts) or "\0" in path:
        raise ValueError(f"{path!r} is not a path inside a folder")
    return parts


@contextlib.contextmanager
def open_folder(root: Path, parts: Parts) -> Iterator[int]:
    """Open a folder below `root`, and yield its file descriptor."""
    folder = os.open(root, os.O_DIRECTORY)
    try:
        for name in parts:
            parent, folder = folder, os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)


@contextlib.contextmanager
def ignore_missing() -> Iterator[None]:
    """Suppress the error for a file that is missing, or whose path now contains a link."""
    try:
        yield
    except OSError as error:
        if error.errno not in _ABSENT:
            raise


@contextlib.contextmanager
def open_file(root: Path, parts: Parts) -> Iterator[io.BufferedReader]:
    """Open a regular file for reading. Without O_NONBLOCK, a named pipe would block forever."""
    with open_folder(root, parts[:-1]) as folder:
        descriptor = os.open(parts[-1], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise FileNotFoundError(errno.ENOENT, "Not a regular file", "/".join(parts))
        with open(descriptor, "rb", closefd=False) as file:
            yield file
    finally:
        os.close(descriptor)


def digest(root: Path, parts: Parts) -> str | None:
    """Return the SHA-256 of a file, or None if there is no such file."""
    with ignore_missing(), open_file(root, parts) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def walk(
    root: Path, top: Parts, unreadable: Callable[[Parts], object]
) -> Iterator[tuple[Parts, os.stat_result]]:
    """Yield every entry below `top`, each folder before its contents.

    `unreadable` is called with each folder that may not be read.
    """
    pending = [top]
    while pending:
        parts, found = pending.pop(), []
        try:
            with ignore_missing(), open_folder(root, parts) as folder:
                for name in sorted(os.listdir(folder)):  # noqa: PTH208
                    with ignore_missing():
                        found.append(((*parts, name), os.lstat(name, dir_fd=folder)))
        except PermissionError:
            unreadable(parts)
        yield from found
        pending += [path for path, status in found if stat.S_ISDIR(status.st_mode)]


def remove(root: Path, parts: Parts) -> bool:
    """Delete a file, a link or a whole folder. Returns whether it existed."""
    with ignore_missing(), open_folder(root, parts[:-1]) as folder:
        if not stat.S_ISDIR(os.lstat(parts[-1], dir_fd=folder).st_mode):
            os.unlink(parts[-1], dir_fd=folder)
            return True
        try:
            shutil.rmtree(parts[-1], dir_fd=folder)
        except PermissionError:  # Some tools, such as Go, make their folders read-only.
            set_mode(root, parts, stat.S_IRWXU)
            for path, status in walk(root, parts, lambda _: None):
                if stat.S_ISDIR(status.st_mode):
                    set_mode(root, path, stat.S_IRWXU)
            shutil.rmtree(parts[-1], dir_fd=folder)
        return True
    return False


def allow_owner(root: Path, parts: Parts, permissions: int) -> bool:
    """Add permissions to a folder of this user's. Returns whether that changed anything."""
    with contextlib.suppress(PermissionError), ignore_missing():
        with open_folder(root, parts[:-1]) if parts else contextlib.nullcontext() as folder:
            mode = os.lstat(parts[-1], dir_fd=folder).st_mode if parts else root.stat().st_mode
        if stat.S_ISDIR(mode) and permissions & ~mode:
            set_mode(root, parts, stat.S_IMODE(mode) | permissions)
            return True
    return False


def set_mode(root: Path, parts: Parts, mode: int) -> None:
    """Set the permissions of a folder, even of one that cannot be opened."""
    if not parts:
        root.chmod(mode)
        return
    with open_folder(root, parts[:-1]) as folder:
        os.chmod(parts[-1], mode, dir_fd=folder, follow_symlinks=False)
