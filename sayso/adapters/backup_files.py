"""Stores the sessions' folders inside a backup, so that the backup stays one SQLite file.

Each row is a folder, a symbolic link or a piece of a file. Links are never followed, so a backup
contains nothing from outside the workspaces, and a restore writes nothing outside them.
"""

import contextlib
import errno
import os
import sqlite3
import stat
from pathlib import Path

from sayso.adapters.store.database import UnusableDatabase, read_only
from sayso.runtime.core import folders
from sayso.runtime.core.workspaces import COPIES, SHARED

TABLE = "backup_files"
PIECE_BYTES = 4 * 2**20
_MISPLACED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EEXIST)
# Paths are stored as bytes, because they need not be valid UTF-8.
_CREATE = f"CREATE TABLE {TABLE} (path BLOB, mode INTEGER, modified INTEGER, data BLOB)"
_INSERT = f"INSERT INTO {TABLE} VALUES (?, ?, ?, ?)"


def held_in(backup: Path) -> bool:
    """Whether the backup contains files. A backup from an earlier version has only the database."""
    with contextlib.closing(read_only(backup)) as file:
        return bool(file.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (TABLE,)).fetchone())


def pack(backup: Path, root: Path) -> tuple[int, list[str]]:
    """Add everything under `root`. Return the number of files, and the unreadable paths."""
    count, unreadable = 0, list[folders.Parts]()
    with contextlib.closing(sqlite3.connect(backup)) as file, file:
        file.execute("PRAGMA journal_mode = DELETE")  # So that the backup is a single file.
        file.execute(_CREATE)
        for parts, status in folders.walk(root, (), unreadable.append):
            if parts[0] == SHARED:  # These are snapshots of real folders, which no backup has.
                continue
            try:
                with folders.ignore_missing():
                    count += _add(file, root, parts, status)
            except PermissionError:
                unreadable.append(parts)
    return count, ["/".join(parts) for parts in unreadable]


def _add(
    file: sqlite3.Connection, root: Path, parts: folders.Parts, status: os.stat_result
) -> bool:
    """Add one entry, and return whether it is a regular file. Pipes and sockets are skipped."""
    modified = max(0, min(status.st_mtime_ns, 2**63 - 1))
    metadata = (os.fsencode("/".join(parts)), status.st_mode, modified)
    if stat.S_ISDIR(status.st_mode):
        file.execute(_INSERT, (*metadata, b""))
    elif stat.S_ISLNK(status.st_mode):
        with folders.open_folder(root, parts[:-1]) as folder:
            file.execute(_INSERT, (*metadata, os.fsencode(os.readlink(parts[-1], dir_fd=folder))))
    elif stat.S_ISREG(status.st_mode):
        with folders.open_file(root, parts) as source:
            # Stop at the present size, because a command may keep appending to the file.
            remaining = os.fstat(source.fileno()).st_size
            while True:
                file.execute(
                    _INSERT, (*metadata, piece := source.read(min(remaining, PIECE_BYTES)))
                )
                if not piece or not (remaining := remaining - len(piece)):
                    return True
    return False


def unpack(backup: Path, root: Path) -> None:
    """Extract the files into the new folder `root`, with permissions for the owner only.

    The files inside a private copy keep their permissions, or applying it would change them all.
    """
    root.mkdir(mode=0o700)
    try:
        with contextlib.closing(read_only(backup)) as file:
            for path, mode, modified, data in file.execute(f"SELECT * FROM {TABLE} ORDER BY rowid"):
                _write(root, folders.parts_of(os.fsdecode(path)), mode, modified, data)
            for path, mode in file.execute(f"SELECT path, mode FROM {TABLE} ORDER BY rowid DESC"):
                parts = folders.parts_of(os.fsdecode(path))
                if parts[0].endswith(COPIES) and stat.S_ISREG(mode):
                    with folders.open_file(root, parts) as restored:
                        os.fchmod(restored.fileno(), mode & 0o777 | 0o400)
    except (sqlite3.Error, ValueError, TypeError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _MISPLACED:
            raise
        raise UnusableDatabase(f"The files in {backup} are damaged: {error}.") from error


def _write(root: Path, parts: folders.Parts, mode: int, modified: int, data: bytes) -> None:
    with folders.open_folder(root, parts[:-1]) as folder:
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
