"""`sayso move`, which copies the SQLite database to PostgreSQL and verifies the copy."""

import contextlib
from collections.abc import Iterator

from sayso import datadir
from sayso.adapters import database_copy, stored_secrets
from sayso.adapters.backups import LocalBackups
from sayso.adapters.store import database
from sayso.adapters.store.database import UnusableDatabase
from sayso.adapters.store.postgres import database as postgres
from sayso.cli.output import say
from sayso.config import Settings
from sayso.runtime.core.errors import Conflict, Invalid, NotFound


def move(settings: Settings) -> None:
    if not (url := settings.postgres):
        raise Invalid("Set database_url to an empty PostgreSQL database, then run this again.")
    path, label = settings.database, postgres.label(url)
    if database.revision(path) is None:
        raise NotFound(f"There is nothing to move: {settings.data_dir} holds no SQLite database.")
    if datadir.locked(settings):
        raise Conflict(f"Sayso is running on {path}. Stop it, then run this again.")
    with datadir.occupy(settings, say):
        # Secrets that an earlier version stored unencrypted must not reach the server that way.
        stored_secrets.encrypt_copy(path, cipher := datadir.cipher(settings))
        with (
            _add_advice(f"{path} is still the database. Run this again when that is put right."),
            database.transaction(path, write=True) as source,  # Lock out other writers.
            postgres.exclusive_transaction(url) as target,
        ):
            if database_copy.is_empty(target):
                say(f"Copying {path} to {label}.")
                database_copy.copy_and_verify(source, target)
            # An identical copy means that an earlier move was interrupted after its commit.
            elif database_copy.difference(source, target):
                raise Conflict(f"{label} already holds data. Give it an empty database.")
            lines = database_copy.summary(target)
        aside = database.put_aside(path, "moved")
    LocalBackups(settings.data_dir).encrypt(cipher)
    say("\n".join(lines))
    say(f"Moved. The SQLite database is no longer used, and is kept in {aside}.")


@contextlib.contextmanager
def _add_advice(advice: str) -> Iterator[None]:
    """Append advice to the message of a database error."""
    try:
        yield
    except UnusableDatabase as error:
        raise UnusableDatabase(f"{error} {advice}") from None
