"""Opens and writes workspace files safely, even while a command is changing the workspace."""

import contextlib
import hashlib
import itertools
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from sayso.adapters import documents
from sayso.runtime.core.values import Pin, new_id
from sayso.runtime.ports.tool import ToolContext, ToolError

PINNED_TEXT_BYTES = 256 * 1024


@contextlib.contextmanager
def open_descriptor(workspace: Path, path: Path, flags: int) -> Iterator[int]:
    """Open a confined path one component at a time, without following symbolic links.

    A running command may have replaced a folder with a link since the path was resolved.
    """
    workspace.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        folder = os.open(workspace, os.O_DIRECTORY)
        stack.callback(os.close, folder)
        for name in path.parts[:-1]:
            if flags & os.O_CREAT:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            folder = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            stack.callback(os.close, folder)
        # Without O_NONBLOCK, opening a named pipe would block the thread for ever.
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK
        fd = os.open(path.name or ".", flags, 0o666, dir_fd=folder)
        stack.callback(os.close, fd)
        yield fd


@contextlib.contextmanager
def open_file(workspace: Path, path: Path, flags: int) -> Iterator[BinaryIO]:
    with open_descriptor(workspace, path, flags) as fd:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise ToolError(f"{path} is not a regular file.")
        with open(fd, "rb" if flags == os.O_RDONLY else "r+b", closefd=False) as file:
            yield file


def write_and_sync(file: BinaryIO, data: bytes) -> None:
    """Write a new file's content, and wait until it is on disk."""
    file.write(data)
    file.flush()
    os.fsync(file.fileno())  # The store is about to record the write as done.


def put(workspace: Path, path: Path, data: bytes) -> None:
    """Create or replace a file atomically, so that a failure leaves the old file intact."""
    draft = path.with_name(f".{new_id()}")
    with (
        open_file(workspace, draft, os.O_RDWR | os.O_CREAT) as file,
        open_descriptor(workspace, path.parent, os.O_DIRECTORY) as folder,
    ):
        try:
            # Open the old file for writing, so that a read-only file is not replaced.
            with (
                contextlib.suppress(FileNotFoundError),
                open_file(workspace, path, os.O_RDWR) as old,
            ):
                if os.fstat(old.fileno()).st_nlink > 1:
                    raise ToolError(f"{path} has hard links, which replacing it would break.")
                copy_attributes(old.fileno(), file.fileno())
            write_and_sync(file, data)
            os.replace(draft.name, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            os.unlink(draft.name, dir_fd=folder)
            raise
        os.fsync(folder)


def copy_attributes(source: int, target: int) -> None:
    """Copy the mode, and where permitted the owner, the group and the extended attributes."""
    old = os.fstat(source)
    for user, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(PermissionError):
            os.fchown(target, user, group)
    if sys.platform == "linux":  # Access control lists are stored as extended attributes.
        with contextlib.suppress(OSError):
            for name in os.listxattr(source):
                os.setxattr(target, name, os.getxattr(source, name))
    os.fchmod(target, stat.S_IMODE(old.st_mode))


def pin(context: ToolContext, path: Path, *, script: bool) -> Pin:
    """Return a file's current digest, and its text if it is short. Call this in a thread."""
    try:
        with open_file(context.workspace, path, os.O_RDONLY) as file:
            start = file.read(PINNED_TEXT_BYTES + 1)
            digest, changed_at = hashlib.sha256(start), os.fstat(file.fileno()).st_ctime
            while piece := file.read(2**20):
                digest.update(piece)
    except (OSError, ToolError):
        return Pin(str(path), None, script)
    text = documents.decode(start) if len(start) <= PINNED_TEXT_BYTES else "\0"
    shown = None if "\0" in text else context.mask(text)
    return Pin(str(path), digest.hexdigest(), script, shown, changed_at)


def add(workspace: Path, wanted: Path, data: bytes) -> Path:
    """Add a file atomically as `a.txt`, or as `a-2.txt` and so on if that name is taken.

    Returns the path. If one of those names already has the same content, that file is reused.
    """
    draft = wanted.with_name(f".{new_id()}")
    with (
        open_file(workspace, draft, os.O_RDWR | os.O_CREAT) as file,
        open_descriptor(workspace, wanted.parent, os.O_DIRECTORY) as folder,
    ):
        try:
            write_and_sync(file, data)
            path, numbers = wanted, itertools.count(2)
            while not _has_content(workspace, path, data):
                try:
                    os.link(draft.name, path.name, src_dir_fd=folder, dst_dir_fd=folder)
                    break
                except FileExistsError:
                    path = wanted.with_stem(f"{wanted.stem}-{next(numbers)}")
            return path
        finally:
            os.unlink(draft.name, dir_fd=folder)


def _has_content(workspace: Path, path: Path, data: bytes) -> bool:
    with contextlib.suppress(OSError, ToolError), open_file(workspace, path, os.O_RDONLY) as file:
        return os.fstat(file.fileno()).st_size == len(data) and file.read() == data
    return False
