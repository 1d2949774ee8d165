"""Opening and adding files in a workspace, where a command may be changing things meanwhile."""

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
def descriptor(workspace: Path, path: Path, flags: int) -> Iterator[int]:
    """Open a confined path one step at a time, following no link.

    A command running meanwhile may have swapped a folder for a link since the path was resolved.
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
        # Without O_NONBLOCK a named pipe would hang the opening thread for ever.
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK
        number = os.open(path.name or ".", flags, 0o666, dir_fd=folder)
        stack.callback(os.close, number)
        yield number


@contextlib.contextmanager
def opened(workspace: Path, path: Path, flags: int) -> Iterator[BinaryIO]:
    with descriptor(workspace, path, flags) as number:
        if not stat.S_ISREG(os.fstat(number).st_mode):
            raise ToolError(f"{path} is not a regular file.")
        with open(number, "rb" if flags == os.O_RDONLY else "r+b", closefd=False) as file:
            yield file


def overwrite(file: BinaryIO, data: bytes) -> None:
    """Fill a new file, and wait for the disk."""
    file.write(data)
    file.flush()
    os.fsync(file.fileno())  # The store is about to say that this is done.


def put(workspace: Path, path: Path, data: bytes) -> None:
    """Create or replace a file in one step, so that a failure leaves the old file whole."""
    draft = path.with_name(f".{new_id()}")
    with (
        opened(workspace, draft, os.O_RDWR | os.O_CREAT) as file,
        descriptor(workspace, path.parent, os.O_DIRECTORY) as folder,
    ):
        try:
            # Opened for writing, so that a file which may not be written is not replaced either.
            with contextlib.suppress(FileNotFoundError), opened(workspace, path, os.O_RDWR) as old:
                if os.fstat(old.fileno()).st_nlink > 1:
                    raise ToolError(f"{path} has hard links, which replacing it would break.")
                _copy_attributes(old.fileno(), file.fileno())
            overwrite(file, data)
            os.replace(draft.name, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            os.unlink(draft.name, dir_fd=folder)
            raise
        os.fsync(folder)


def _copy_attributes(source: int, target: int) -> None:
    """The mode; and the owner, the group and extended attributes as far as we may set them."""
    old = os.fstat(source)
    for user, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(PermissionError):
            os.fchown(target, user, group)
    if sys.platform == "linux":  # Access control lists are among them.
        with contextlib.suppress(OSError):
            for name in os.listxattr(source):
                os.setxattr(target, name, os.getxattr(source, name))
    os.fchmod(target, stat.S_IMODE(old.st_mode))


def pin(context: ToolContext, path: Path, *, script: bool) -> Pin:
    """A confined path's file as it is now. Call it in a thread."""
    try:
        with opened(context.workspace, path, os.O_RDONLY) as file:
            start = file.read(PINNED_TEXT_BYTES + 1)
            digest, changed_at = hashlib.sha256(start), os.fstat(file.fileno()).st_ctime
            while piece := file.read(2**20):
                digest.update(piece)
    except (OSError, ToolError):
        return Pin(str(path), None, script)
    text = documents.decoded(start) if len(start) <= PINNED_TEXT_BYTES else "\0"
    shown = None if "\0" in text else context.mask(text)
    return Pin(str(path), digest.hexdigest(), script, shown, changed_at)


def add(workspace: Path, wanted: Path, data: bytes) -> Path:
    """Add a file whole, as `a.txt`, else `a-2.txt` and so on. The same bytes again add nothing."""
    draft = wanted.with_name(f".{new_id()}")
    with (
        opened(workspace, draft, os.O_RDWR | os.O_CREAT) as file,
        descriptor(workspace, wanted.parent, os.O_DIRECTORY) as folder,
    ):
        try:
            overwrite(file, data)
            path, numbers = wanted, itertools.count(2)
            while not _holds(workspace, path, data):
                try:
                    os.link(draft.name, path.name, src_dir_fd=folder, dst_dir_fd=folder)
                    break
                except FileExistsError:
                    path = wanted.with_stem(f"{wanted.stem}-{next(numbers)}")
            return path
        finally:
            os.unlink(draft.name, dir_fd=folder)


def _holds(workspace: Path, path: Path, data: bytes) -> bool:
    with contextlib.suppress(OSError, ToolError), opened(workspace, path, os.O_RDONLY) as file:
        return os.fstat(file.fileno()).st_size == len(data) and file.read() == data
    return False
