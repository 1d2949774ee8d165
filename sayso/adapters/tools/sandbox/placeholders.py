"""Keeps a command from creating a protected path, such as a `.env` that does not exist yet.

Only an existing path can be mounted over, so a placeholder is created while commands run. Removing
it would undo the mount in every sandbox. So each command holds a shared lock on it, and the last
command to end removes it. A modification time of 1970 marks it as a placeholder.
"""

import contextlib
import errno
import fcntl
import os
import re
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from sayso.adapters.tools.sandbox import usage

_EXIT_SECONDS = 5


def hold(path: Path, content: bytes | None, cleanup: ExitStack, info: IO[bytes]) -> None:
    """Make sure that `path` exists until the sandbox that `info` describes has ended.

    A missing path becomes a file with this content or, if that is None, an empty folder.
    """
    while True:
        try:
            if not os.path.lexists(path):
                with _keeping_mark(path.parent):
                    _create(path, content)
            status = path.lstat()
            is_folder = stat.S_ISDIR(status.st_mode)
            if not is_folder and status.st_size != len(content or b""):
                return
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except (FileExistsError, FileNotFoundError):  # Another command has made or removed it.
            if path.parent.is_dir():
                continue
            raise
        except OSError as error:
            not_ours = error.errno == errno.EACCES and (
                path.exists() or path.parent.stat().st_uid != os.getuid()
            )
            if not_ours or error.errno == errno.EROFS:
                return  # The command cannot create the path either.
            raise
        cleanup.callback(os.close, descriptor)
        if not _lock(descriptor):
            return
        if os.fstat(descriptor).st_nlink:
            cleanup.callback(_release, path, descriptor, info)
            return


def _lock(descriptor: int) -> bool:
    """Take the shared lock, unless a command has locked a real file. That could last for ever."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            if os.fstat(descriptor).st_mtime:
                return False
            if time.monotonic() > deadline:
                raise
            time.sleep(0.002)
        else:
            return True


@contextlib.contextmanager
def _keeping_mark(folder: Path) -> Iterator[None]:
    """Keep a placeholder folder marked while another placeholder is added to it or removed."""
    is_marked = folder.stat().st_mtime == 0
    yield
    if is_marked:
        os.utime(folder, (0, 0))


def _create(path: Path, content: bytes | None) -> None:
    if content is None:
        path.mkdir()
    elif content:  # No other program may see the file before it has its content.
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
            draft.write(content)
            os.fchmod(draft.fileno(), 0o644)
            os.link(draft.name, path)
    else:
        path.touch(0o644, exist_ok=False)
    os.utime(path, (0, 0), follow_symlinks=False)


def _release(path: Path, descriptor: int, info: IO[bytes]) -> None:
    if os.fstat(descriptor).st_mtime or not _has_ended(info):
        return  # It is a real file, or a later command removes it.
    with contextlib.suppress(OSError):  # Another command holds it, or someone has put it to use.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        found = path.lstat()
        if os.path.samestat(found, os.fstat(descriptor)) and found.st_mtime == 0:
            with _keeping_mark(path.parent):
                (path.rmdir if stat.S_ISDIR(found.st_mode) else path.unlink)()


def _has_ended(info: IO[bytes]) -> bool:
    """Wait for the sandbox's first process, which ends last, a moment after bubblewrap itself."""
    if not (first := re.search(rb'"child-pid": *(\d+)', os.pread(info.fileno(), 4096, 0))):
        return False
    deadline = time.monotonic() + _EXIT_SECONDS
    while usage.is_running(int(first[1])):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True
