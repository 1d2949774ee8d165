"""The data folder, with its lock, its database, the admin token and the encryption key."""

import contextlib
import os
import socket
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from sayso.adapters import backup_files, stored_secrets
from sayso.adapters.store import database
from sayso.config import Settings
from sayso.runtime.core.encryption import Cipher, new_key

KEY_FILE = "secret_key"
# The files that Sayso creates. The folder itself may be the operator's, and hold other files.
_OWN_FILES = (
    "sayso.db*",
    "sayso.lock",
    "admin_token.lock",
    "admin_token",
    KEY_FILE,
    "claim_code.*",
    "terminal_session",
    "mcp",
    "backups",
    "workspaces",
)


class CannotStart(Exception):
    """Public. The gateway cannot start. The message is one line that says why."""


class InUse(CannotStart):
    """Another process holds the data folder's lock."""


def create(settings: Settings) -> None:
    """Create the data folder if needed, and make Sayso's files in it private."""
    with _explain_os_errors(settings):
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        settings.data_dir.joinpath("workspaces").mkdir(mode=0o700, exist_ok=True)
        for pattern in _OWN_FILES:
            for path in settings.data_dir.glob(pattern):
                _make_private(path)


def _make_private(path: Path) -> None:
    """Remove the access of other users, which an older installation's umask may have allowed.

    Errors are ignored, because some file systems have no modes.
    """
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
            path.chmod(mode & ~0o077)


@contextlib.contextmanager
def _explain_os_errors(settings: Settings) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        why = f"The data_dir {settings.data_dir} cannot be used: {error.strerror}."
        raise CannotStart(why) from None


@contextlib.contextmanager
def lock(settings: Settings) -> Iterator[None]:
    """Lock the data folder against other processes. The lock is released if the process dies."""
    folder = settings.data_dir
    file_lock = FileLock(folder / "sayso.lock", blocking=False, mode=0o600)
    create(settings)
    with _explain_os_errors(settings):
        try:
            file_lock.acquire()
        except Timeout:
            why = f"Another Sayso is using {folder}. Stop it, or choose another data_dir."
            raise InUse(why) from None
    try:
        yield
    finally:
        file_lock.release()


def in_use(settings: Settings) -> bool:
    """Whether a gateway with these settings is running on this machine."""
    if settings.postgres:
        from sayso.adapters.store.postgres import database as postgres

        return node_name(settings.server.port) in postgres.nodes(settings.postgres)
    return locked(settings)


def locked(settings: Settings) -> bool:
    try:
        with lock(settings):
            return False
    except InUse:
        return True


def node_name(port: int) -> str:
    return f"{socket.gethostname()}:{port}"


def require_moved(settings: Settings) -> None:
    """Refuse to start on an empty PostgreSQL database while the data is still in SQLite.

    Such a start would look as if everything was lost, and `sayso move` would no longer work.
    """
    if settings.postgres and settings.database.exists():
        from sayso.adapters import database_copy
        from sayso.adapters.store.postgres import database as postgres

        if found := postgres.stored_format(settings.postgres):
            if found != database.REVISIONS[-1]:
                return
            with postgres.transaction(settings.postgres, write=False) as tx:
                if not database_copy.is_empty(tx):
                    return
        raise CannotStart(
            f"{postgres.label(settings.postgres)} is empty, and the data is in "
            f"{settings.database}. Run `sayso move`, or take that file away to start afresh."
        )


@contextlib.contextmanager
def occupy(settings: Settings, say: Callable[[str], None]) -> Iterator[None]:
    """Lock the data folder, and create or upgrade its SQLite database."""
    with lock(settings):
        if database.revision(settings.database) and backup_files.held_in(settings.database):
            raise CannotStart(
                f"{settings.database} is a backup. Move it out of the data folder, "
                "and give it to `sayso restore`."
            )
        if saved := database.prepare(settings.database):
            say(f"The database was upgraded. Its earlier form is in {saved}.")
        yield


def admin_token(settings: Settings) -> str:
    """The admin token from the settings, or else a generated one that is kept in a private file."""
    if settings.server.admin_token:
        return settings.server.admin_token.get_secret_value()
    return _stored_secret(settings, "admin_token")


def cipher(settings: Settings) -> Cipher:
    """The cipher for stored secrets. Its key is in the data folder, and is created on first use."""
    create(settings)
    folder_cipher = Cipher(_stored_secret(settings, KEY_FILE))
    stored_secrets.encrypt_sign_ins(settings.data_dir / "mcp", folder_cipher.encrypt)
    return folder_cipher


def _stored_secret(settings: Settings, name: str) -> str:
    """Read the random secret in a file, creating it if needed.

    A lock makes sure that nodes that start together get the same secret.
    """
    path = settings.data_dir / name
    with _explain_os_errors(settings), FileLock(f"{path}.lock", mode=0o600):
        if not path.exists():
            path.touch(mode=0o600)
        if not (secret := path.read_text(encoding="utf-8-sig", errors="replace").strip()):
            with path.open("w") as file:
                file.write(secret := new_key())
                file.flush()
                os.fsync(file.fileno())
    return secret
