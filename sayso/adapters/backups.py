"""The copies of the database in the data folder, which must forget what the database forgets."""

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

# In `backups/`: from before an upgrade, a restore and a move.
_AUTOMATIC = ("sayso-????-????????-??????.db", "replaced-????????-*", "moved-????????-*")
_SCRATCH = ".scratch-"


class LocalBackups:
    def __init__(self, data_dir: Path) -> None:
        self._data_dir, self._folder = data_dir, data_dir / "backups"

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A private folder to work in, for one process at a time."""
        with FileLock(self._data_dir / "backups.lock", mode=0o600):
            for left in self._data_dir.glob(f"{_SCRATCH}*"):  # By a process that was killed.
                folders.remove(self._data_dir, (left.name,))
            with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=self._data_dir) as folder:
                yield Path(folder)

    def encrypt(self, cipher: Cipher) -> None:
        """Encrypt the secrets that an earlier version left in clear."""
        if not self._copies():
            return
        with self.scratch():
            for copy in self._copies():
                with contextlib.suppress(UnusableDatabase, sqlite3.DatabaseError):  # It is damaged.
                    if database.revision(copy) != database.REVISIONS[-1] or _holds(copy, "whsec_"):
                        stored_secrets.encrypt_copy(copy, cipher)

    def erase(self, by: Person, person_id: str) -> int:
        with self.scratch() as scratch:
            copies = [copy for copy in self._copies() if _holds(copy, person_id)]
            for number, copy in enumerate(copies):
                try:
                    database.revision(copy, thorough=True)
                except UnusableDatabase:  # Nothing can be picked out of it.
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
            if _is_automatic(path.name) and self._made_at(path) < before:
                folders.remove(self._folder, (path.name,))

    @staticmethod
    def _made_at(path: Path) -> float:
        """The end of the day in its name. Erasing a person from it changes the file's own time."""
        day = re.findall(r"-(\d{8})-", path.name)
        return time.mktime(time.strptime(day[0], "%Y%m%d")) + 86_400 if day else math.inf

    def _copies(self) -> list[Path]:
        """The automatic copies, and the backups that an operator has written beside them."""
        found = [
            *(path for path in self._data_dir.glob("*") if not path.name.startswith("sayso.db")),
            *self._folder.glob("*"),
            *self._folder.glob("*/sayso.db"),
        ]
        files = [path for path in found if path.is_file() and not path.is_symlink()]
        return [path for path in files if self._automatic(path) or _is_backup(path)]

    def _automatic(self, copy: Path) -> Path | None:
        """The entry of `backups/` that holds this copy, if Sayso made it by itself."""
        entries = [path for path in (copy, copy.parent) if path.parent == self._folder]
        return next((path for path in entries if _is_automatic(path.name)), None)

    def _delete(self, copy: Path) -> None:
        if (entry := self._automatic(copy)) is None:
            raise OSError(errno.EIO, "it is damaged, so only deleting it can erase them", str(copy))
        for ending in ("", "-wal", "-shm"):
            folders.remove(self._folder, (entry.name + ending,))


def _erase(copy: Path, scratch: Path, by: Person, person_id: str) -> None:
    """Work on a duplicate, so that a failure leaves the copy whole. It ends in today's format."""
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
    for ending in ("-wal", "-shm"):
        Path(f"{copy}{ending}").unlink(missing_ok=True)
    shutil.move(changed, copy)
    shutil.rmtree(scratch)


def working_copy(source: Path, target: Path) -> None:
    """Copy a database or a backup, without the backup's files, and bring it to today's format."""
    database.backup(source, target)
    backup_files.drop(target)
    database.migrate(target)


def _is_automatic(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in _AUTOMATIC)


def _is_backup(path: Path) -> bool:
    with contextlib.suppress(OSError, UnusableDatabase), path.open("rb") as file:
        return file.read(15) == b"SQLite format 3" and database.revision(path) is not None
    return False


def _holds(copy: Path, text: str) -> bool:
    for path in (copy, Path(f"{copy}-wal")):
        if path.exists() and path.stat().st_size:
            with (
                path.open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
            ):
                if data.find(text.encode()) >= 0:
                    return True
    return False
