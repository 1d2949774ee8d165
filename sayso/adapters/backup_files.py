"""The sessions' folders inside a backup, which stays one SQLite file.

A row is a folder, a symbolic link or a piece of a file. A link is stored as a link and is never
followed, so a backup holds nothing from outside the workspaces, and a restore writes nothing there.
"""

import contextlib
import errno
import os
import sqlite3
import stat
from pathlib import Path

from sayso.adapters.store.database import UnusableDatabase, read_only
from sayso.runtime.core import folders

TABLE = "backup_files"
PIECE_BYTES = 4 * 2**20
_MISPLACED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EEXIST)
# Names are bytes, since they need not be UTF-8.
_CREATE = f"CREATE TABLE {TABLE} (path BLOB, mode INTEGER, modified INTEGER, data BLOB)"
_INSERT = f"INSERT INTO {TABLE} VALUES (?, ?, ?, ?)"


def held_in(backup: Path) -> bool:
    """False for a backup from an earlier version, which holds the database alone."""
    with contextlib.closing(read_only(backup)) as file:
        return bool(file.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (TABLE,)).fetchone())


def pack(backup: Path, root: Path) -> tuple[int, list[str]]:
    """Add all that is in `root`. Returns the number of files, and the paths that cannot be read."""
    count, unreadable = 0, list[folders.Parts]()
    with contextlib.closing(sqlite3.connect(backup)) as file, file:
        file.execute("PRAGMA journal_mode = DELETE")  # So that the backup is a single file.
        file.execute(_CREATE)
        for parts, status in folders.walk(root, (), unreadable.append):
            try:
                with folders.if_present():
                    count += _add(file, root, parts, status)
            except PermissionError:
                unreadable.append(parts)
    return count, ["/".join(parts) for parts in unreadable]


def _add(
    file: sqlite3.Connection, root: Path, parts: folders.Parts, status: os.stat_result
) -> bool:
    """Returns whether it is a regular file. Pipes and sockets hold no data, and are left out."""
    modified = max(0, min(status.st_mtime_ns, 2**63 - 1))
    about = (os.fsencode("/".join(parts)), status.st_mode, modified)
    if stat.S_ISDIR(status.st_mode):
        file.execute(_INSERT, (*about, b""))
    elif stat.S_ISLNK(status.st_mode):
        with folders.opened(root, parts[:-1]) as folder:
            file.execute(_INSERT, (*about, os.fsencode(os.readlink(parts[-1], dir_fd=folder))))
    elif stat.S_ISREG(status.st_mode):
        with folders.reading(root, parts) as source:
            left = os.fstat(source.fileno()).st_size  # A command may be adding to it for ever.
            while True:
                file.execute(_INSERT, (*about, piece := source.read(min(left, PIECE_BYTES))))
                if not piece or not (left := left - len(piece)):
                    return True
    return False


def unpack(backup: Path, root: Path) -> None:
    """Into a new folder, where everything is for its owner alone."""
    root.mkdir(mode=0o700)
    try:
        with contextlib.closing(read_only(backup)) as file:
            for path, mode, modified, data in file.execute(f"SELECT * FROM {TABLE} ORDER BY rowid"):
                _write(root, folders.parts_of(os.fsdecode(path)), mode, modified, data)
    except (sqlite3.Error, ValueError, TypeError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _MISPLACED:
            raise
        raise UnusableDatabase(f"The files in {backup} are damaged: {error}.") from error


def _write(root: Path, parts: folders.Parts, mode: int, modified: int, data: bytes) -> None:
    with folders.opened(root, parts[:-1]) as folder:
        if stat.S_ISDIR(mode):
            os.mkdir(parts[-1], 0o700, dir_fd=folder)
        elif stat.S_ISLNK(mode):
            os.symlink(os.fsdecode(data), parts[-1], dir_fd=folder)
        else:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
            with os.fdopen(
                os.open(parts[-1], flags, mode & 0o100 | 0o600, dir_fd=folder), "ab"
            ) as file:
                file.write(data)
                file.flush()
                os.utime(file.fileno(), ns=(modified, modified))


def drop(backup: Path) -> None:
    with contextlib.closing(sqlite3.connect(backup)) as file, file:
        file.execute(f"DROP TABLE IF EXISTS {TABLE}")
