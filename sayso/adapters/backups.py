"""Applies erasure, encryption and expiry to the copies of the database in the data folder."""

import contextlib
import errno
import fnmatch
import math
import mmap
import re
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from sayso.adapters import backup_files, stored_secrets
from sayso.adapters.knowledge import indexer
from sayso.adapters.store import database
from sayso.adapters.store.database import UnusableDatabase
from sayso.runtime.admin import erasure
from sayso.runtime.core import folders
from sayso.runtime.core.encryption import Cipher
from sayso.runtime.core.values import Person

# The names of the copies that Sayso makes in `backups/` before an upgrade, a restore or a move.
_AUTOMATIC = ("sayso-????-????????-??????.db", "replaced-????????-*", "moved-????????-*")
_SCRATCH = ".scratch-"


class LocalBackups:
    def __init__(self, data_dir: Path) -> None:
        self._data_dir, self._folder = data_dir, data_dir / "backups"

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """Provide a private temporary folder. A file lock admits one process at a time."""
        with FileLock(self._data_dir / "backups.lock", mode=0o600):
            # A killed process may have left one behind.
            for leftover in self._data_dir.glob(f"{_SCRATCH}*"):
                folders.remove(self._data_dir, (leftover.name,))
            with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=self._data_dir) as folder:
                yield Path(folder)

    def encrypt(self, cipher: Cipher) -> None:
        """Encrypt the secrets that an earlier version stored as plain text."""
        if not self._copies():
            return
        with self.scratch():
            for copy in self._copies():
                # Skip a damaged copy.
                with contextlib.suppress(UnusableDatabase, sqlite3.DatabaseError):
                    if database.revision(copy) != database.REVISIONS[-1] or _contains(
                        copy, "whsec_"
                    ):
                        stored_secrets.encrypt_copy(copy, cipher)

    def erase(self, by: Person, person_id: str) -> int:
        """Erase a person from each copy that mentions them. Return the number of such copies."""
        with self.scratch() as scratch:
            copies = [copy for copy in self._copies() if _contains(copy, person_id)]
            for number, copy in enumerate(copies):
                try:
                    database.revision(copy, thorough=True)
                except UnusableDatabase:  # A damaged copy cannot be edited, so delete it.
                    self._delete(copy)
                    continue
                try:
                    _erase(copy, scratch / str(number), by, person_id)
                except (UnusableDatabase, sqlite3.Error, ValueError) as error:
                    why = f"it could not be changed ({str(error)[:200].rstrip('.')})"
                    raise OSError(errno.EIO, why, str(copy)) from error
        return len(copies)

    def expire(self, before: float) -> None:
        for path in self._folder.glob("*"):
            if _is_automatic(path.name) and self._created_at(path) < before:
                folders.remove(self._folder, (path.name,))

    @staticmethod
    def _created_at(path: Path) -> float:
        """Return the end of the day in the copy's name. An erasure changes the file's own time."""
        day = re.findall(r"-(\d{8})-", path.name)
        return time.mktime(time.strptime(day[0], "%Y%m%d")) + 86_400 if day else math.inf

    def _copies(self) -> list[Path]:
        """List the automatic copies, and any backups that an operator has put beside them."""
        found = [
            *(path for path in self._data_dir.glob("*") if not path.name.startswith("sayso.db")),
            *self._folder.glob("*"),
            *self._folder.glob("*/sayso.db"),
        ]
        files = [path for path in found if path.is_file() and not path.is_symlink()]
        return [path for path in files if self._automatic_entry(path) or _is_backup(path)]

    def _automatic_entry(self, copy: Path) -> Path | None:
        """Return the entry of `backups/` that holds this copy, if the copy is an automatic one."""
        entries = [path for path in (copy, copy.parent) if path.parent == self._folder]
        return next((path for path in entries if _is_automatic(path.name)), None)

    def _delete(self, copy: Path) -> None:
        if (entry := self._automatic_entry(copy)) is None:
            raise OSError(errno.EIO, "it is damaged, so only deleting it can erase them", str(copy))
        for suffix in ("", "-wal", "-shm"):
            folders.remove(self._folder, (entry.name + suffix,))


def _erase(copy: Path, scratch: Path, by: Person, person_id: str) -> None:
    """Erase a person from one copy, which is upgraded to the current format.

    The work is done on a duplicate, so that a failure leaves the copy intact.
    """
    scratch.mkdir()
    packed = backup_files.held_in(copy)
    root = copy.with_name("workspaces") if copy.name == "sayso.db" else scratch / "workspaces"
    if packed:
        backup_files.unpack(copy, root := scratch / "workspaces")
    working_copy(copy, changed := scratch / "sayso.db")
    with database.transaction(changed, write=True) as tx:
        erasure.erase_from_copy(tx, root, by.tenant, person_id, by.id)
        indexer.clear_stale(tx)
    database.purge(changed)
    if packed:
        backup_files.pack(changed, root)
    for suffix in ("-wal", "-shm"):
        Path(f"{copy}{suffix}").unlink(missing_ok=True)
    shutil.move(changed, copy)
    shutil.rmtree(scratch)


def working_copy(source: Path, target: Path) -> None:
    """Copy a database, or a backup without its files, and migrate it to the current format."""
    database.backup(source, target)
    backup_files.drop(target)
    database.migrate(target)


def _is_automatic(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in _AUTOMATIC)


def _is_backup(path: Path) -> bool:
    with contextlib.suppress(OSError, UnusableDatabase), path.open("rb") as file:
        return file.read(15) == b"SQLite format 3" and database.revision(path) is not None
    return False


def _contains(copy: Path, text: str) -> bool:
    for path in (copy, Path(f"{copy}-wal")):
        if path.exists() and path.stat().st_size:
            with (
                path.open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
            ):
                if data.find(text.encode()) >= 0:
                    return True
    return False
