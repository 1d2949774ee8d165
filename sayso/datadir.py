"""The data folder: its lock, its database and the admin's token."""

import contextlib
import secrets
import socket
from collections.abc import Callable, Iterator

from filelock import FileLock, Timeout

from sayso.adapters.store import database
from sayso.config import Settings


class CannotStart(Exception):
    """Public. The text is one line that says why."""


class InUse(CannotStart):
    pass


def create(settings: Settings) -> None:
    with _usable(settings):
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)


@contextlib.contextmanager
def _usable(settings: Settings) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        why = f"The data_dir {settings.data_dir} cannot be used: {error.strerror}."
        raise CannotStart(why) from None


@contextlib.contextmanager
def lock(settings: Settings) -> Iterator[None]:
    """Be the only process that works on this data. The lock dies with the process."""
    folder = settings.data_dir
    file_lock = FileLock(folder / "sayso.lock", blocking=False)
    create(settings)
    with _usable(settings):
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
    """Whether the gateway that these settings start on this machine is running."""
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
    """A start on an empty PostgreSQL would look as if all was lost, and would bar the move."""
    if settings.postgres and settings.database.exists():
        from sayso.adapters import copying
        from sayso.adapters.store.postgres import database as postgres

        if found := postgres.revision(settings.postgres):
            if found != database.REVISIONS[-1]:
                return
            with postgres.transaction(settings.postgres, write=False) as tx:
                if not copying.empty(tx):
                    return
        raise CannotStart(
            f"{postgres.label(settings.postgres)} is empty, and the data is in "
            f"{settings.database}. Run `sayso move`, or take that file away to start afresh."
        )


@contextlib.contextmanager
def occupy(settings: Settings, say: Callable[[str], None]) -> Iterator[None]:
    """Take the lock, and make the database ready."""
    with lock(settings):
        if saved := database.prepare(settings.database):
            say(f"The database was upgraded. Its earlier form is in {saved}.")
        yield


def admin_token(settings: Settings) -> str:
    """From the settings, or else made once and kept where only this user can read it."""
    if settings.server.admin_token:
        return settings.server.admin_token.get_secret_value()
    path = settings.data_dir / "admin_token"
    with FileLock(settings.data_dir / "admin_token.lock"):  # Nodes may start together.
        path.touch(mode=0o600)
        if not (token := path.read_text(encoding="utf-8-sig").strip()):
            path.write_text(token := secrets.token_urlsafe(32))
    return token
